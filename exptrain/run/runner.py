"""Runs one run: starts the host, writes down what the workers report, and ends whatever happens."""

import contextlib
import os
import signal
import time
import uuid
from pathlib import Path
from typing import Any

from exptrain.config.resolved import Config, without_login
from exptrain.errors import ConfigError, ExptrainError, Interrupted, TrainingError
from exptrain.events import Checkpoint, Ended, File, Metrics, Prepared, Standing, Tick
from exptrain.failure import Failure
from exptrain.folder import FORMAT, RunFolder, Summary
from exptrain.process import Channel, Child, Done, redirect_output
from exptrain.run.curves import draw_curves
from exptrain.run.environment import describe_environment
from exptrain.run.signals import Signals
from exptrain.run.terminal import Terminal
from exptrain.tracking.address import tracking_uri
from exptrain.tracking.tracker import Tracker

_LOOK_SECONDS = 0.1


def start_run(config: Config, path: Path, *, renumber: bool, given: dict[str, Any], quiet: bool) -> Summary:
    """Trains into a new folder. A run that is refused leaves nothing behind."""
    uri = tracking_uri(config.settings.tracking)
    folder = RunFolder.create(path, renumber=renumber)
    folder.refuse_if_used()
    with Signals() as signals, folder.locked():
        folder.refuse_if_used()
        folder.write_config(config.stored)
        return Runner(config, folder, _first_summary(config, uri), uri, given, signals, quiet=quiet).run()


class Runner:
    def __init__(
        self,
        config: Config,
        folder: RunFolder,
        summary: Summary,
        uri: str | None,
        given: dict[str, Any],
        signals: Signals,
        *,
        quiet: bool,
    ) -> None:
        self._settings, self._folder, self._summary, self._uri = config.settings, folder, summary, uri
        self._given, self._signals = given, signals
        self._terminal = Terminal(config.settings, quiet=quiet)
        self._began = time.monotonic() - summary["seconds"]
        self._has_begun = False

    def run(self) -> Summary:
        """Returns the summary of a finished run, and raises for any other end."""
        self._folder.logs.mkdir(exist_ok=True)
        self._update()
        with Tracker(self._folder, self._uri, self._signals.stop) as self._tracker:
            error = self._train()
            if isinstance(error, ConfigError):
                self._tracker.close()
                self._folder.discard()
                raise error
            self._conclude(error)
        if error:
            raise error
        return self._folder.summary() | {"dir": str(self._folder.path)}

    def _train(self) -> ExptrainError | None:
        host = Child("the process that holds the data", self._host, sign_errors=False)
        try:
            self._folder.write("environment.json", describe_environment())
            return self._follow(host)
        except OSError as error:
            return TrainingError(f"cannot write to {self._folder.path}: {error.strerror}")
        finally:
            host.kill()
            self._terminal.close()

    def _host(self, channel: Channel) -> None:
        self._signals.stop.catch_signals()
        redirect_output(self._folder.logs / "setup.log")
        # Numerical libraries size their pools as they load. Each worker sets its own threads later.
        os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
        from exptrain.launch.host import Host

        Host(self._settings, self._given, self._folder.path, self._signals.stop).run(channel)

    def _follow(self, host: Child) -> ExptrainError | None:
        finished = prepared = announced = False
        while True:
            if self._signals.stop.signal and (self._signals.insisted or not prepared):
                return self._interruption()
            if self._signals.stop.signal and not announced:
                announced = True
                self._terminal.note("Stopping at a checkpoint. Another Ctrl-C stops at once.")
            if (run_id := self._tracker.run_id()) and run_id != self._summary["mlflow"]["run_id"]:
                self._update(mlflow=self._summary["mlflow"] | {"run_id": run_id})
            if not host.channel.connection.poll(_LOOK_SECONDS):
                continue
            match event := host.receive():
                case Prepared():
                    prepared = True
                    self._begin(event)
                    host.send("train")
                case Ended():
                    finished = event.finished
                case Done():
                    return None if finished else self._interruption()
                case Failure(death=False) if not self._has_begun:
                    return ConfigError(event.cause)
                case Failure():
                    return TrainingError(event.cause, event.details)
                case _:
                    self._record(event)

    def _begin(self, plan: Prepared) -> None:
        self._has_begun = True
        self._folder.write("preprocessing.json", {"format": FORMAT} | plan.preprocessing)
        told = (
            "samples",
            "task",
            "split",
            "parameters",
            "workers",
            "threads",
            "transport",
            "steps_per_epoch",
        )
        self._update(**{name: getattr(plan, name) for name in told}, baselines=plan.baselines, notes=plan.notes)
        self._terminal.prepared(plan)
        self._tracker.begin()

    def _record(self, event: Any) -> None:
        match event:
            case Tick():
                self._terminal.tick(event.step)
            case Metrics():
                seconds = round(time.monotonic() - self._began, 4)
                self._folder.append_metrics({"step": event.step, "epoch": event.epoch, "time": seconds} | event.values)
                self._terminal.metrics(event)
            case Standing():
                self._update(**event.values)
            case File():
                self._folder.write_file(event.name, event.content)
            case Checkpoint():
                self._folder.write_checkpoint(event.step, event.content)

    def _conclude(self, error: ExptrainError | None) -> None:
        status = "finished" if error is None else "interrupted" if isinstance(error, Interrupted) else "failed"
        # On a full disk these fail too, and must not hide the cause.
        with contextlib.suppress(OSError) if error else contextlib.nullcontext():
            self._update(status=status, error=str(error) if status == "failed" else None)
            if self._summary["steps"] and not self._signals.insisted:
                draw_curves(self._folder, self._summary)
            if error is None:
                self._terminal.result(self._summary)
            seconds = self._settings.tracking.wait
            told = self._tracker.finish(seconds, hurry=error is not None, give_up=lambda: self._signals.insisted)
            self._summary["mlflow"]["run_id"] = self._tracker.run_id() or self._summary["mlflow"]["run_id"]
            self._folder.write("summary.json", self._summary)
            self._terminal.files(self._folder.path, told)

    def _interruption(self) -> Interrupted:
        number = self._signals.stop.signal
        return Interrupted(f"Stopped by {signal.Signals(number).name} at step {self._summary['steps']}.", number)

    def _update(self, **values: Any) -> None:
        self._summary |= values | {"seconds": round(time.monotonic() - self._began, 3)}
        self._folder.write("summary.json", self._summary)


def _first_summary(config: Config, uri: str | None) -> Summary:
    settings = config.settings
    return {
        "format": FORMAT,
        "id": uuid.uuid4().hex,
        "status": "running",
        "error": None,
        "started": round(time.time(), 3),
        "seconds": 0.0,
        "directory": str(Path.cwd()),
        "strategy": settings.choices["strategy"],
        "workers": None,
        "precision": settings.trainer.precision,
        "epochs": 0,
        "steps": 0,
        "samples": {},
        "best": None,
        "val": {},
        "test": {},
        "samples_per_s": None,
        "ranks": [],
        "mlflow": {"tracking_uri": uri and without_login(uri), "run_id": None},
    }

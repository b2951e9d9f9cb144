"""The runner forks the supervisor, writes what it reports into the folder, and records how the run ended."""

import contextlib
import dataclasses
import os
import shlex
import signal
import sys
from collections.abc import Callable
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from exptrain.cluster.hosts import End, Hosts
from exptrain.config.hydra_job import HydraJob, enter_working_directory, set_up_logging
from exptrain.config.resolved import Config
from exptrain.config.secrets import without_login
from exptrain.errors import ConfigError, ExptrainError, Interrupted, TrainingError
from exptrain.run.baselines import scored_part
from exptrain.run.curves import draw_curves
from exptrain.run.echo import Echo
from exptrain.run.predictions import draw_predictions, remove_predictions
from exptrain.run.prompt import Prompt
from exptrain.run.record import Recorder
from exptrain.run.signals import Signals
from exptrain.run.terminal import Terminal, short_path
from exptrain.storage.events import (
    Checkpoint,
    Ended,
    File,
    KeptWeights,
    LogGrew,
    Metrics,
    Note,
    Predictions,
    Prepared,
    Printed,
    Standing,
    Tick,
)
from exptrain.storage.folder import RunFolder, Summary
from exptrain.system import debugger
from exptrain.system.failure import Failure
from exptrain.system.process import Channel, Child, Done, FailedPastBreakpoint, redirect_output
from exptrain.tracking.tracker import Tracker

_POLL_SECONDS = 0.1
_TRAINS_HERE = (
    "This program has {}, so its forked workers could not train. The run trains in this process, as one worker. "
    "For several workers, restart the program or kernel and call exptrain.train first, or use the command line."
)


class Runner:
    """The caller holds the folder's lock."""

    def __init__(
        self,
        config: Config,
        folder: RunFolder,
        uri: str | None,
        given: dict[str, Any],
        signals: Signals,
        *,
        quiet: bool,
        hosts: Hosts | None = None,
    ) -> None:
        self._hosts = hosts or Hosts()
        self._places = folder.places()
        config = config.placed(self._places)
        self._config, self._folder, self._uri, self._given, self._signals = config, folder, uri, given, signals
        self._recorder, self._terminal = Recorder(folder), Terminal(config.settings, quiet=quiet)
        self._redact = config.redactor(uri)
        self._echo = Echo(folder.logs / "rank0.log", self._terminal, self._redact)
        self._has_begun = False
        self._sketch: dict[str, Any] | None = None

    def run(self) -> Summary:
        """Returns the summary of a finished run, and raises for any other end."""
        summary = self._recorder.summary
        return HydraJob(self._config, self._places, summary.get("hydra", {}), summary.get("links")).run(self._run)

    def _run(self) -> Summary:
        with contextlib.closing(self._start_tracker()):
            obstacle = self._obstacle_to_forks()
            error = self._train_here(obstacle) if obstacle else self._train()
            self._hosts.tell_end(error)
            if isinstance(error, ConfigError):
                raise error
            # On a full disk these fail too, and must not hide the cause.
            with contextlib.suppress(OSError):
                if self._has_begun or self._recorder.summary["status"] == "running":
                    error = self._conclude(error)
                self._finish_tracking(hurry=error is not None)
        if error:
            raise error
        return self._summary()

    def report_finished(self) -> Summary:
        """For a run that is finished already: shows its result, and uploads what MLflow lacks."""
        self._hosts.tell_end(None)
        with contextlib.closing(self._start_tracker()):
            length = "max_steps" if self._config.settings.trainer.max_steps else "epochs"
            self._terminal.note(f"This run is finished. A larger trainer.{length} would train it further.")
            self._terminal.result(self._recorder.summary, self._how_to_resume())
            self._finish_tracking(hurry=False)
        return self._summary()

    def _start_tracker(self) -> Tracker:
        self._tracker = Tracker(self._folder, self._uri, self._signals.stop, self._redact)
        return self._tracker

    def _train(self) -> ExptrainError | None:
        restarts, allowed = 0, self._config.settings.trainer.max_restarts if self._hosts.count == 1 else 0
        log = self._folder.logs / "setup.log"
        printed_before = log.stat().st_size if log.exists() else 0
        while True:
            self._prompt = Prompt(self._signals.stop, self._redact)
            supervisor = Child("the supervisor process", self._supervise, sign_errors=False)
            try:
                outcome = self._handle_events(supervisor)
                self._echo.show_all()
                if not isinstance(outcome, Failure):
                    return outcome
                if outcome.connection_lost and (end := self._hosts.heard_end(suspicious=True)):
                    return self._ended_on_another_host(end)
                cause = self._redact(outcome.cause)
                if not outcome.death and not self._has_begun:
                    printed = log.read_bytes()[printed_before:][-4000:]
                    return ConfigError(cause, printed.decode(errors="replace") + self._redact(outcome.details))
                if not outcome.death or restarts == allowed or self._signals.stop.signal:
                    return TrainingError(cause, self._redact(outcome.details))
                restarts += 1
                self._recorder.update(restarts=self._recorder.summary["restarts"] + 1)
                self._terminal.note(f"{cause}. Going back to the last checkpoint: restart {restarts} of {allowed}.")
            except OSError as error:
                return self._cannot_write(error)
            finally:
                supervisor.kill()
                self._prompt.close()
                self._terminal.close()

    def _obstacle_to_forks(self) -> str | None:
        if "torch" not in sys.modules or self._hosts.count > 1 or self._is_in_sweep():
            return None
        from exptrain.training.device import obstacle_to_forks

        return obstacle_to_forks(self._config.settings)

    def _train_here(self, obstacle: str) -> ExptrainError | None:
        from exptrain.launch.calling_process import train_here

        finished = False

        def handle(event: Any) -> None:
            nonlocal finished
            try:
                if isinstance(event, Prepared):
                    self._begin(dataclasses.replace(event, notes=[_TRAINS_HERE.format(obstacle), *event.notes]))
                elif isinstance(event, Ended):
                    finished = event.finished
                else:
                    self._record(event)
            except OSError as error:
                raise self._cannot_write(error) from None

        self._signals.breaks_in = True
        try:
            train_here(self._config, self._given, self._folder, self._signals.stop, handle)
        except KeyboardInterrupt:
            return self._interruption()
        except (Exception, SystemExit) as error:
            failure, kind = Failure.of_exception("", error), TrainingError if self._has_begun else ConfigError
            return kind(self._redact(failure.cause), self._redact(failure.details))
        finally:
            self._signals.breaks_in = False
            self._terminal.close()
        return None if finished else self._interruption()

    def _supervise(self, channel: Channel) -> None:
        self._signals.stop.catch_signals()
        redirect_output(self._folder.logs / "setup.log", self._redact)
        enter_working_directory(self._config.settings, self._places)
        set_up_logging(self._config.settings)
        # Numerical libraries size their pools as they load. Each worker sets its own threads later.
        os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
        from exptrain.launch.supervisor import Supervisor

        debugger.install(self._prompt.debuggers_end, self._where_no_prompt_is_possible())
        parts = self._config, self._given, self._folder, self._signals.stop, self._hosts
        try:
            Supervisor(*parts, say=lambda text: channel.send(Note(text))).run(channel)
        except FailedPastBreakpoint as failed:
            channel.send(Note("A trial before training failed after a breakpoint. It is repeated, and stops there."))
            failed.repeat_with_prompt()
            raise

    def _is_in_sweep(self) -> bool:
        return bool(self._recorder.summary.get("sweep") and self._terminal.screen.quiet)  # `resume` takes it up alone.

    def _where_no_prompt_is_possible(self) -> str | None:
        if self._is_in_sweep():
            return debugger.IN_A_SWEEP
        return debugger.ON_SEVERAL_HOSTS if self._hosts.count > 1 else None

    def _handle_events(self, supervisor: Child) -> Failure | ExptrainError | None:
        finished = prepared = announced = False
        while True:
            if self._signals.stop.signal and (self._signals.insisted or not prepared):
                return self._interruption()
            if self._signals.stop.signal and not announced:
                announced = True
                self._terminal.note("Stopping at a checkpoint. Another Ctrl-C stops at once.")
            self._recorder.note_run_id(self._tracker.run_id())
            ready = wait([supervisor.channel.connection, self._prompt.connection], _POLL_SECONDS)
            if supervisor.channel.connection not in ready:
                if ready and (error := self._serve_debugger()):
                    return error
                self._echo.show_lines()
                if end := self._hosts.heard_end():
                    return self._ended_on_another_host(end)
                continue
            match event := supervisor.receive():
                case Prepared():
                    prepared = True
                    self._begin(event)
                    supervisor.send("train")
                case Ended():
                    finished = event.finished
                case Done():
                    return None if finished else self._interruption()
                case Failure():
                    return event
                case _:
                    self._record(event)

    def _record(self, event: Any) -> None:
        match event:
            case Tick():
                self._terminal.tick(event.step)
            case LogGrew():
                self._echo.show_lines(event.size)
            case Metrics():
                self._recorder.add_metrics(event)
                self._terminal.metrics(event)
            case Note():
                self._terminal.note(text := self._redact(event.text))
                if self._has_begun:
                    self._recorder.update(notes=list(dict.fromkeys([*self._recorder.summary["notes"], text])))
            case Standing():
                self._recorder.update(**event.values)
            case Predictions():
                self._sketch = event.sketch
            case File():
                self._folder.write_file(event.name, event.content)
            case KeptWeights():
                self._folder.keep_weights(event.names)
            case Printed():
                with (self._folder.logs / Path(event.log).name).open("ab") as log:
                    log.write(event.text)
            case Checkpoint():
                self._folder.write_checkpoint(event.step, event.content)

    def _serve_debugger(self) -> ExptrainError | None:
        self._terminal.hide_bar()
        self._echo.show_all()
        try:
            if self._prompt.serve():
                return None
        except EOFError:
            self._terminal.screen.line()
            return (TrainingError if self._has_begun else ConfigError)(
                "The debugger waits at a breakpoint, but stdin has ended. Run in a terminal, or set PYTHONBREAKPOINT=0."
            )
        return Interrupted(f"Stopped in the debugger. Go on with: {self._how_to_resume()}", signal.SIGINT)

    def _begin(self, plan: Prepared) -> None:
        plan = dataclasses.replace(plan, notes=[self._redact(note) for note in plan.notes])
        self._has_begun = True
        self._recorder.begin(self._config, plan, self._uri and without_login(self._uri))
        remove_predictions(self._folder)
        self._terminal.prepared(plan)
        self._tracker.watch(self._folder)

    def _conclude(self, error: ExptrainError | None) -> ExptrainError | None:
        status = "finished" if error is None else "interrupted" if isinstance(error, Interrupted) else "failed"
        try:
            self._recorder.update(status=status, error=str(error) if status == "failed" else None)
        except OSError as cause:
            return error or self._cannot_write(cause)
        if error is None and self._hosts.leads:
            self._terminal.result(self._recorder.summary, self._how_to_resume())
        if self._recorder.summary["steps"] and not self._signals.insisted:
            self._draw(draw_curves, self._recorder.summary, self._config.settings)
            if self._sketch:
                self._draw(draw_predictions, self._sketch, scored_part(self._recorder.summary))
        return error

    def _draw(self, draw: Callable[..., None], *arguments: Any) -> None:
        try:
            draw(self._folder, *arguments)
        except Exception as error:  # No picture is worth a run.
            self._terminal.note(self._redact(f"A picture could not be drawn: {type(error).__name__}: {error}"))

    def _finish_tracking(self, *, hurry: bool) -> None:
        seconds = self._config.settings.tracking.wait
        self._tracker.watch(self._folder, is_over=True)
        link = self._tracker.finish(seconds, hurry=hurry, give_up=lambda: self._signals.insisted)
        self._terminal.files(self._folder.path, link)
        self._recorder.note_run_id(self._tracker.run_id())

    def _ended_on_another_host(self, end: End) -> ExptrainError | None:
        if end.exit_status > 128:
            return self._interruption()
        is_config_error = end.exit_status == ConfigError.exit_status and not (self._has_begun and self._hosts.leads)
        return (ConfigError if is_config_error else TrainingError)(end.cause, end.details) if end.exit_status else None

    def _interruption(self) -> Interrupted:
        number = self._signals.stop.signal or signal.SIGTERM  # The signal may have come to another host.
        advice = f"Go on with: {self._how_to_resume()}" if self._hosts.leads else f"{self._hosts.names[0]} has the run."
        return Interrupted(f"Stopped by {signal.Signals(number).name}. {advice}", number)

    def _cannot_write(self, error: OSError) -> TrainingError:
        cause = f"cannot write to {self._folder.path}: {error.strerror}"
        return TrainingError(f"{cause}. Fix that, then go on with: {self._how_to_resume()}")

    def _how_to_resume(self) -> str:
        path = short_path(self._folder.path)
        if self._given:
            return f"exptrain.resume({path!r}, {', '.join(f'{name}=…' for name in self._given)})"
        return shlex.join(["exptrain", "resume", path])

    def _summary(self) -> Summary:
        return self._folder.summary() | {"dir": str(self._folder.path)}

"""What a run prints: its settings, its progress and its result."""

import contextlib
import datetime
import math
import time
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
from rich.segment import Segment, Segments
from rich.text import Text

from exptrain.config.settings import Scheduler, Settings, Spec, Trainer
from exptrain.run.baselines import not_beaten, scored_part
from exptrain.run.columns import column_lines
from exptrain.storage.events import Metrics, Prepared
from exptrain.storage.folder import Summary
from exptrain.system.wording import MOST_SHOWN_VALUES, counted

_PLAIN_LINE_SECONDS = 30
_HIGH_LOADING_SHARE = 0.25


class Screen(Console):
    """Prints text as it is, and never lets a closed terminal or pipe end a run."""

    def __init__(self, *, quiet: bool = False) -> None:
        super().__init__(quiet=quiet, markup=False, emoji=False, highlight=False, soft_wrap=True)

    def on_broken_pipe(self) -> None:
        self.quiet = True

    def _write_buffer(self) -> None:
        with contextlib.suppress(OSError):
            super()._write_buffer()

    def row(self, label: str, text: str, style: str = "bold") -> None:
        self.print(Text.assemble((f"{label:<9} ", style), self._printable(text)))

    def verbatim(self, lines: str) -> None:
        self.print(Segments([Segment(self._printable(lines)), Segment.line()]))

    def _printable(self, text: str) -> str:
        return text.encode(self.encoding, "replace").decode(self.encoding)


class Terminal:
    def __init__(self, settings: Settings, *, quiet: bool = False) -> None:
        self._settings, self.screen = settings, Screen(quiet=quiet)
        self._bar: Progress | None = None
        self._cache_would_help = False
        self._latest: dict[str, float] = {}
        self._began = self._printed_at = time.monotonic()
        self._first_step, self._steps_per_epoch, self._steps = 0, 1, 0
        self._counts_steps = counts_steps(settings.trainer)
        self._loss_line_every: int | None = None
        self._loss_line_at = 0

    def note(self, text: str) -> None:
        self.screen.row("note", text, "bold yellow")

    def prepared(self, plan: Prepared) -> None:
        settings, choices, row = self._settings, self._settings.choices, self.screen.row
        sizes = ", ".join(f"{count:,} {name}" for name, count in plan.samples.items())
        row("data", f"{choices['data']}: {sizes} ({plan.split} split)")
        for number, line in enumerate(column_lines(plan.columns)):
            row("" if number else "columns", line)
        model = settings.model["_target_"] if choices["model"] == "custom" else choices["model"]
        row("model", f"{model}: {plan.parameters:,} parameters, {plan.precision}, {plan.task}")
        self._training(plan)
        layout = f"{counted(plan.workers, 'worker')} of {counted(plan.threads, 'thread')}"
        if plan.loaders:
            layout += f" and {counted(plan.loaders, 'loader')}"
        self._layouts(plan.layouts)
        through = plan.transport.replace("shm", "shared memory").replace("+", " and ")
        room = counted(plan.hosts, "host") if plan.hosts > 1 else counted(plan.cores, "core")
        row("strategy", f"{choices['strategy']}: {layout} on {room}" + f", through {through}" * (through != "none"))
        for note in plan.notes:
            self.note(note)
        if plan.first_step:
            row("resumed", f"at step {plan.first_step:,} of {plan.steps:,}")
        self._cache_would_help = plan.cache_would_help
        self._first_step, self._steps_per_epoch, self._steps = plan.first_step, plan.steps_per_epoch, plan.steps
        if not plan.samples.get("val") and not self.screen.is_terminal:  # Nothing else would show the loss.
            trainer, self._loss_line_at = settings.trainer, plan.first_step
            self._loss_line_every = trainer.validate_every_steps or trainer.validate_every_epochs * plan.steps_per_epoch
        self._began = self._printed_at = time.monotonic()
        if self.screen.is_terminal and not self.screen.quiet:
            columns = BarColumn(24), TaskProgressColumn(), TextColumn("{task.description}", markup=False)
            # No refreshing thread, because this process forks.
            self._bar = Progress(*columns, console=self.screen, auto_refresh=False, transient=True)
            self._bar.add_task("", total=plan.steps)
            self._bar.start()

    def tick(self, step: int) -> None:
        if self._bar:
            self._bar.start()
            self._bar.update(self._bar.task_ids[0], completed=step, description=self._status(step), refresh=True)
        elif time.monotonic() - self._printed_at > _PLAIN_LINE_SECONDS:
            self._print_progress(f"step {step}", self._status(step))

    def metrics(self, event: Metrics) -> None:
        self._latest |= event.values
        step, every = event.step, self._loss_line_every
        label = f"step {step}" if self._counts_steps or step % self._steps_per_epoch else f"epoch {event.epoch}"
        if validation := {name[4:]: value for name, value in event.values.items() if name.startswith("val/")}:
            self._print_progress(label, f"{self._few_values(validation, 'val/')}  {self._loss_and_speed(step)}")
        elif every and "train/loss" in event.values:
            if step // every > self._loss_line_at // every or step == self._steps:
                self._print_progress(label, self._loss_and_speed(step))
            self._loss_line_at = step

    def hide_bar(self) -> None:
        """Until the next tick."""
        if self._bar and self._bar.live.is_started:
            self._bar.stop()

    def close(self) -> None:
        self.hide_bar()
        self._bar = None

    def result(self, summary: Summary, how_to_resume: str) -> None:
        row, trainer = self.screen.row, self._settings.trainer
        causes = {
            "max_time": "by trainer.max_time",
            "hook": "by a hook",
            None: "early" * bool(summary.get("stopped_early")),
        }
        cause = causes[summary.get("stopped_by")]
        stopped = f"; stopped {cause} after {position(summary['steps'], summary, trainer)}" if cause else ""
        best = position(best_step(summary), summary, trainer)
        row("best", f"{best}: {self._few_values(summary['val'], 'val/') or 'the last model'}{stopped}")
        if summary["test"]:
            row("test", self._few_values(summary["test"], "test/"), "bold green")
        if (worst := summary.get("worst_client")) is not None:
            tested = {name: client["test"] for name, client in summary["clients"].items() if client["test"]}
            values = self._few_values(tested[worst], "test/")
            row("clients", f"{len(tested):,} tested, and the worst is {worst}: {values}")
        if (loss := summary["test"].get("loss", 0)) is None or not math.isfinite(loss):
            self.note("The test loss is not a number. Check the test data for missing or infinite values.")
        for name, metrics in summary["baselines"].items():
            row("baseline", f"{name}: {_values(metrics, scored_part(summary) + '/')}")
        for verdict in not_beaten(summary):
            self.note(verdict)
        spent = {name: sum(rank[f"{name}_s"] for rank in summary["ranks"]) for name in ("compute", "load", "wait")}
        whole = sum(spent.values()) or 1.0
        shares = ", ".join(f"{name} {seconds / whole:.0%}" for name, seconds in spent.items())
        training = whole / len(summary["ranks"])
        row("speed", f"{summary['samples_per_s'] or 0:,.0f} samples/s")
        row("time", f"{summary['seconds']:.1f} s, of which training {training:.1f} s ({shares})")
        if spent["load"] > _HIGH_LOADING_SHARE * whole and training > 1:
            self._advise_on_loading(summary.get("loaders", 0))
        if not self._settings.loader.collate:
            self._autobatch(summary)
        if summary.get("stopped_by") == "max_time":
            self.note(f"The time is up. Go on with: {how_to_resume}")

    def files(self, folder: Path, tracking: str | None) -> None:
        self.screen.row("files", short_path(folder))
        if tracking:
            self.screen.row("mlflow", tracking)

    def _few_values(self, metrics: dict[str, Any], prefix: str) -> str:
        """Of a metric of many values, only the one that is monitored."""
        hidden: set[str] = set()
        for metric in self._settings.task.metrics or ():
            names = [name for name in metrics if name.startswith(f"{metric}/")]
            hidden.update(names if len(names) > MOST_SHOWN_VALUES else ())
        hidden.discard(self._settings.trainer.monitor.removeprefix("val/"))
        return _values({name: value for name, value in metrics.items() if name not in hidden}, prefix)

    def _training(self, plan: Prepared) -> None:
        settings, trainer = self._settings, self._settings.trainer
        length = counted(trainer.epochs, "epoch")
        if trainer.max_steps:
            length = f"{counted(plan.steps, 'step')} (epochs: {round(plan.steps / plan.steps_per_epoch, 2):,g})"
        length += f" in batches of {trainer.batch_size}"
        if trainer.max_time:
            length += f", for at most {datetime.timedelta(seconds=math.ceil(trainer.max_time))}"
        phases = settings.task.phases or {}
        optimization = (
            counted(len(phases), "phase") if phases else _optimization(settings.optimizer, settings.scheduler)
        )
        self.screen.row("training", f"{length}, {optimization}")
        for name, phase in phases.items():
            optimization = _optimization(phase.optimizer or settings.optimizer, phase.scheduler or settings.scheduler)
            self.screen.row("phase", f"{name}: {optimization}" + f", every {phase.every} steps" * (phase.every > 1))

    def _layouts(self, layouts: list[dict[str, Any]]) -> None:
        if layouts:
            self.screen.row("auto", "workers  threads  loaders  channels-last  samples/s")
        for layout in layouts:
            counts = "".join(f"{layout[name]:>7}  " for name in ("workers", "threads", "loaders"))
            speed = f"{layout['samples_per_s']:,}" if layout["samples_per_s"] else "failed"
            chosen = "  chosen" * (layout is layouts[0])
            self.screen.row("", f"{counts}{'yes' if layout['channels_last'] else 'no':>13}  {speed:>9}{chosen}")

    def _autobatch(self, summary: Summary) -> None:
        if not self._settings.loader.autobatch:
            self.note(
                "The model took one sample at a time. If it makes many small calls of the same modules, "
                "loader.autobatch=true joins them, and may train several times as fast."
            )
        elif found := summary.get("autobatch"):
            self.screen.row("joined", f"{found['joined']:,} of {found['calls']:,} calls, into {found['groups']:,}")
            if found["obstacle"]:
                self.note(
                    f"In the way of loader.autobatch, {counted(found['obstacle_count'], 'time')}: {found['obstacle']}."
                )

    def _advise_on_loading(self, loaders: int) -> None:
        if self._cache_would_help:
            self.note("Loading takes much of the time. data.cache=true reads each sample only once, if memory allows.")
        else:
            self.note(f"Loading takes much time. If cores are free, loader.workers={2 * loaders or 1} overlaps it.")

    def _print_progress(self, label: str, text: str) -> None:
        self._printed_at = time.monotonic()
        self.screen.row(label, text, "dim")

    def _status(self, step: int) -> str:
        if self._settings.trainer.max_steps:
            return f"step {step:,}/{self._steps:,}  {self._loss_and_speed(step)}"
        epoch = max(-(-step // self._steps_per_epoch), 1)
        return f"epoch {epoch}/{self._settings.trainer.epochs}  {self._loss_and_speed(step)}"

    def _loss_and_speed(self, step: int) -> str:
        losses = [f"train/{name}/loss" for name in self._settings.task.phases or ()] or ["train/loss"]
        fields = [f"{name} {self._latest[name]:.4g}" for name in losses if name in self._latest]
        if "perf/samples_per_s" in self._latest:
            fields.append(f"{self._latest['perf/samples_per_s']:,.0f} samples/s")
        if done := step - self._first_step:
            spent = time.monotonic() - self._began
            seconds = min((self._steps - step) * spent / done, (self._settings.trainer.max_time or math.inf) - spent)
            fields.append(f"{datetime.timedelta(seconds=round(max(seconds, 0)))} left")
        return "  ".join(fields)


def counts_steps(trainer: Trainer) -> bool:
    return bool(trainer.max_steps or trainer.validate_every_steps)


def position(step: int, summary: Summary, trainer: Trainer) -> str:
    """As an epoch, if the run is counted in those and one ends there."""
    epoch, further_steps = divmod(step, summary["steps_per_epoch"])
    return f"step {step:,}" if counts_steps(trainer) or further_steps else f"epoch {epoch}"


def best_step(summary: Summary) -> int:
    """Earlier releases stored only the epoch."""
    return int(summary["best"].get("step", summary["best"]["epoch"] * summary["steps_per_epoch"]))


def short_path(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _optimization(optimizer: Spec, scheduler: Scheduler) -> str:
    rate = f" at lr {optimizer['lr']}" if "lr" in optimizer else ""
    schedule = str(scheduler.spec.get("_target_") or "no scheduler").rpartition(".")[2]
    schedule += " after a warm-up" * bool(scheduler.warmup)
    return f"{str(optimizer.get('_target_')).rpartition('.')[2]}{rate}, {schedule}"


def _values(metrics: dict[str, Any], prefix: str = "") -> str:
    return "  ".join(f"{prefix}{name} {math.nan if value is None else value:.4g}" for name, value in metrics.items())

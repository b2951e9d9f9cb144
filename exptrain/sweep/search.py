"""A search with Optuna. The study lies in the sweep's folder, and sees validation metrics only."""

import math
import statistics
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import optuna
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.study import StudyDirection
from optuna.trial import TrialState

from exptrain import seeds
from exptrain.config.compose import Composer
from exptrain.config.resolved import Config
from exptrain.config.secrets import without_login
from exptrain.config.settings import Settings
from exptrain.config.sweeps import Axis, Sweep
from exptrain.errors import ConfigError
from exptrain.storage.folder import RunFolder, Summary, SweepFolder
from exptrain.sweep.plans import Plan, plan_run
from exptrain.tasks.choose import TASKS

# The sweep's own lock keeps other writers out. Optuna's would outlive a launcher that is killed.
_NO_LOCK: Any = SimpleNamespace(acquire=lambda: True, release=lambda: None)


def direction_of(settings: Settings) -> StudyDirection:
    if settings.split.val == 0:
        raise ConfigError("search.trials needs a validation part to choose by. Raise split.val.")
    modes = {f"val/{name}": mode for task in TASKS.values() for name, mode in task.modes.items()}
    if not (mode := settings.trainer.mode or modes.get(monitor := settings.trainer.monitor)):
        raise ConfigError(f"Say whether {monitor} should be low or high, with trainer.mode=min or max.")
    return StudyDirection.MINIMIZE if mode == "min" else StudyDirection.MAXIMIZE


class Study:
    """Runs are numbered trial by trial, with a number for each of `search.seeds`."""

    def __init__(self, folder: SweepFolder, sweep: Sweep, composer: Composer, settings: Settings) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._sweep, self._composer, self._monitor = sweep, composer, settings.trainer.monitor
        self._seeds, self._first_seed = sweep.search.seeds, settings.seed
        self._offsets: dict[int, int] = {}
        self._values: dict[int, dict[int, float | None]] = {}
        every = settings.trainer.validate_every_steps
        self._unit = "step" if every else "epoch"
        # A run that validates by steps may never finish an epoch.
        warm_up = sweep.search.warmup_epochs * (every or 1)
        journal = folder.path / "study.log"
        if journal.exists():  # Drops a line that a crash cut short.
            with journal.open("r+b") as file:
                file.truncate(file.read().rfind(b"\n") + 1)
        self._study = optuna.create_study(
            storage=JournalStorage(JournalFileBackend(str(journal), _NO_LOCK)),
            study_name="search",
            direction=direction_of(settings),
            pruner=optuna.pruners.MedianPruner(sweep.search.startup_trials, warm_up + 1),
            load_if_exists=True,
        )

    def is_open(self, number: int) -> bool:
        """Whether the trial of this run has no value yet."""
        trial = number // self._seeds
        return trial >= len(trials := self._trials()) or trials[trial].state == TrialState.RUNNING

    def runs_to_come(self, states: Mapping[int, str]) -> Iterator[int]:
        """Given the state of each run that is planned. A trial ends with its first run if that is pruned or fails."""
        for first in range(
            0, max(self._seeds * (self._sweep.search.trials or 0), max(states, default=-1) + 1), self._seeds
        ):
            if states.get(first) not in ("pruned", "failed"):
                yield from (number for number in range(first, first + self._seeds) if number not in states)

    def next_run(self, states: Mapping[int, str]) -> int | None:
        """A trial's further seeds wait until the first has finished, so that pruning spares them."""
        ready = (
            n for n in self.runs_to_come(states) if not n % self._seeds or states.get(self._first(n)) == "finished"
        )
        return next(ready, None)

    def plan(self, number: int) -> tuple[Plan, Config]:
        """Draws the trial's values. Its further seeds, and a resumed trial, keep the values that it had."""
        index, repeat = divmod(number, self._seeds)
        seed = seeds.derive("search", self._sweep.search.seed, index)
        self._study.sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=self._sweep.search.startup_trials)
        if index == len(self._trials()):
            self._study.ask()
        trial = self._trial(index)
        values = {axis.key: _suggest(trial, axis) for axis in self._sweep.axes}
        if self._seeds > 1:
            values["seed"] = str((self._first_seed + repeat) % 2**32)
        return plan_run(self._composer, self._sweep.fixed, values, number)

    def should_prune(self, number: int, run: RunFolder) -> bool:
        """Reports the new validation results of a trial's first run to Optuna, and asks whether to stop it."""
        index, repeat = divmod(number, self._seeds)
        trial, has_news = None, False
        for row, offset in () if repeat else run.metrics(self._offsets.get(number, 0)):
            self._offsets[number] = offset
            trial = trial or self._trial(index)
            if self._monitor not in row or row[self._unit] in self._trials()[index].intermediate_values:
                continue
            # An epoch that max_time or max_steps cut short must not be measured against whole ones.
            if self._unit == "step" or row["step"] % run.summary()["steps_per_epoch"] == 0:
                trial.report(math.nan if row[self._monitor] is None else row[self._monitor], row[self._unit])
                has_news = True
        return bool(trial and has_news and self._sweep.search.prune and trial.should_prune())

    def tell(self, number: int, summary: Summary) -> None:
        """A trial's value is the mean over its seeds. It has none if one of them fails."""
        index, repeat = divmod(number, self._seeds)
        if not repeat and summary["status"] != "finished":
            self._study.tell(index, state=TrialState.PRUNED if summary.get("pruned") else TrialState.FAIL)
            return
        values = self._values.setdefault(index, {})
        values[repeat] = (summary["best"] or {}).get("value") if summary["status"] == "finished" else None
        if len(values) == self._seeds:
            known = [value for value in values.values() if value is not None]
            if len(known) == self._seeds:
                self._study.tell(index, statistics.fmean(known))
            else:
                self._study.tell(index, state=TrialState.FAIL)

    def _first(self, number: int) -> int:
        return number - number % self._seeds

    def _trials(self) -> list[optuna.trial.FrozenTrial]:
        return self._study.get_trials(deepcopy=False)

    def _trial(self, number: int) -> optuna.Trial:
        return optuna.Trial(self._study, self._trials()[number]._trial_id)


def _suggest(trial: optuna.Trial, axis: Axis) -> str:
    """As it would be typed. Four digits are finer than any search can tell apart, and keep the runs' names short."""
    if axis.values:
        return _suggest_choice(trial, axis)
    if isinstance(axis.low, int) and isinstance(axis.high, int):
        return str(trial.suggest_int(axis.key, axis.low, axis.high, log=axis.log))
    return repr(float(f"{trial.suggest_float(axis.key, axis.low, axis.high, log=axis.log):.4g}"))


def _suggest_choice(trial: optuna.Trial, axis: Axis) -> str:
    """Optuna stores the choices, so one with a login is known to it by its number."""
    names = [
        value if without_login(value) == value else f"{n}: {without_login(value)}"
        for n, value in enumerate(axis.values)
    ]
    return axis.values[names.index(trial.suggest_categorical(axis.key, names))]

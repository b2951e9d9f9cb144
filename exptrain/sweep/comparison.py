"""Ranks runs by validation, finds the settings in which they differ, and averages over seeds and folds."""

import functools
import math
import os
import statistics
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from exptrain.config.groups import GROUPS
from exptrain.config.packaged import implied_by
from exptrain.config.resolved import flatten
from exptrain.errors import ConfigError
from exptrain.storage.folder import RunFolder, Summary, SweepFolder
from exptrain.sweep.differences import Difference, Repeats, differences_from_first, mean_of
from exptrain.sweep.effects import Effect, effect_of
from exptrain.sweep.plans import name_of

_REPEATS = ("seed", "split.seed", "split.fold")
_DEEPEST, _SHORT_LIST = 6, 12
DIVERGED = 1e150
"""The square of a larger value would overflow."""


@dataclass
class Entry:
    folder: RunFolder
    summary: Summary
    settings: dict[str, Any] = field(default_factory=dict)
    """The settings in which the compared runs differ."""

    @property
    def status(self) -> str:
        return "pruned" if self.summary.get("pruned") else str(self.summary["status"])

    @property
    def name(self) -> str:
        if sweep := self.summary.get("sweep"):
            return str(sweep["run_name"])
        given = {key: value for key, value in self.settings.items() if value is not None}
        return name_of(given) or self.folder.path.name

    def value(self, column: str) -> float | None:
        part, _, name = column.partition("/")
        value: float | None = self.summary[part].get(name) if name else self.summary[part]
        return value if value is not None and abs(value) < DIVERGED else None


@dataclass(frozen=True)
class Group:
    """Runs that differ only in seed or fold, and ended alike. Best first."""

    settings: dict[str, Any]
    status: str
    entries: list[Entry]

    def value_of(self, key: str) -> str:
        return "not set" if self.settings[key] is None else str(self.settings[key])

    def mean_and_deviation(self, column: str) -> tuple[float | None, float | None]:
        values = [value for entry in self.entries if (value := entry.value(column)) is not None]
        return mean_of(self.repeats(column)) if values else None, statistics.stdev(values) if len(values) > 1 else None

    def repeats(self, column: str) -> Repeats:
        """A run that was trained twice with one seed counts once, since its copy says nothing of the noise."""
        found: dict[Hashable, list[float]] = {}
        for entry in self.entries:
            if (value := entry.value(column)) is not None:
                found.setdefault(tuple(str(entry.settings.get(key)) for key in _REPEATS), []).append(value)
        return {repeat: statistics.fmean(values) for repeat, values in found.items()}


class Comparison:
    def __init__(self, folders: list[RunFolder]) -> None:
        entries = [Entry(folder, folder.summary()) for folder in folders]
        sweeps = {entry.summary.get("sweep", {}).get("id") for entry in entries}
        if len(sweeps) == 1 and None not in sweeps:  # What was varied, without all that follows from it.
            for entry in entries:
                entry.settings = entry.summary["sweep"]["varied"]
        else:
            _note_differences(entries)
        self.keys = [key for key in entries[0].settings if key not in _REPEATS] if entries else []
        bests = [best for entry in entries if (best := entry.summary["best"]) and best["metric"]]
        monitored = Counter((best["metric"], best["mode"]) for best in bests).most_common(1)
        metric, mode = monitored[0][0] if monitored else ("val/loss", "min")
        self.metric = str(metric)
        self._sign = 1 if mode == "min" else -1
        self.entries = sorted(entries, key=lambda entry: self._place(entry.status, entry.value(self.metric)))
        members: dict[tuple[str, ...], list[Entry]] = {}
        for entry in self.entries:
            members.setdefault((entry.status, *(str(entry.settings[key]) for key in self.keys)), []).append(entry)
        groups = (
            Group({key: some[0].settings[key] for key in self.keys}, some[0].status, some) for some in members.values()
        )
        self.groups = sorted(
            groups, key=lambda group: self._place(group.status, group.mean_and_deviation(self.metric)[0])
        )

    @property
    def best(self) -> Entry | None:
        """The best run of the best settings, if any run was validated."""
        return next((e for group in self.groups for e in group.entries if e.value(self.metric) is not None), None)

    @functools.cached_property
    def differences(self) -> list[Difference]:
        """For the leading groups: those that finished and were validated, if there are several."""
        rows = [group.repeats(self.metric) for group in self._scored()]
        return differences_from_first(rows) if len(rows) > 1 else []

    def ranks_with_lost_runs(self) -> list[int]:
        """Of the compared groups in which a seed or fold failed, or ended without a number."""
        lost = [
            group.settings
            for group in self.groups
            if group.status == "failed" or any(entry.value(self.metric) is None for entry in group.entries)
        ]
        return [rank for rank, group in zip(self.ranks(), self._scored(), strict=False) if group.settings in lost]

    def ranks(self) -> list[int]:
        """Groups that tie exactly share their rank."""
        firsts: dict[float, int] = {}
        tied = [firsts.setdefault(difference.value, rank) for rank, difference in enumerate(self.differences, 1)]
        return [*tied, *range(len(tied) + 1, len(self.groups) + 1)]

    def effects(self) -> dict[str, Effect]:
        """The keys that mattered most come first."""
        groups = self._scored()
        means = [mean_of(group.repeats(self.metric)) for group in groups]
        is_short_list = len(self.keys) == 1 and len(groups) <= _SHORT_LIST
        how = {"may_be_drawn": not is_short_list, "is_loss": self._sign > 0}
        found = ((key, effect_of([group.value_of(key) for group in groups], means, **how)) for key in self.keys)
        told = ((key, effect) for key, effect in found if effect)
        return dict(sorted(told, key=lambda pair: -(pair[1].share or 0)))

    def values_that_failed(self, key: str) -> list[str]:
        """Those of which no row has a result, and a run failed."""
        failed = dict.fromkeys(group.value_of(key) for group in self.groups if group.status == "failed")
        scored = {group.value_of(key) for group in self._scored()}
        return [value for value in failed if value not in scored]

    def columns(self) -> list[str]:
        names = (f"{part}/{name}" for part in ("val", "test") for entry in self.entries for name in entry.summary[part])
        return [*dict.fromkeys([self.metric, *names]), "seconds", "samples_per_s"]

    def _scored(self) -> list[Group]:
        return [group for group in self.groups if group.status == "finished" and group.repeats(self.metric)]

    def _place(self, status: str, value: float | None) -> tuple[bool, float]:
        return status != "finished", math.inf if value is None else self._sign * value


def find_runs(paths: list[str]) -> list[RunFolder]:
    found: dict[Path, RunFolder] = {}
    for path in paths:
        if not (runs := _runs_under(Path(path).expanduser(), _DEEPEST)):
            raise ConfigError(f"There is no run in {path}.")
        found |= {run.path.resolve(): run for run in runs}
    return list(found.values())


def _runs_under(path: Path, depth: int) -> list[RunFolder]:
    if SweepFolder(path).is_taken:
        return SweepFolder.open(path).runs()
    if RunFolder(path).is_taken and (depth == _DEEPEST or RunFolder(path).is_ours):
        return [RunFolder.open(path)]
    if not depth or not path.is_dir() or not os.access(path, os.R_OK):
        return []
    # MLflow's copies of the summaries are not runs.
    inner = sorted(entry for entry in path.iterdir() if not entry.name.startswith(".") and entry.name != "mlartifacts")
    return [run for entry in inner if entry.is_dir() for run in _runs_under(entry, depth - 1)]


def _note_differences(entries: list[Entry]) -> None:
    """Finds the keys that differ and that some run set itself. An option's own defaults do not count."""
    flat, chosen = [], set(GROUPS)
    for entry in entries:
        config = entry.folder.config_to_compare()
        choices, _ = config.pop("choices"), config.pop("tracking")
        values, implied = dict(flatten(config)), implied_by(choices)
        chosen |= {
            key for key, value in values.items() if value != implied.get(key) and "${" not in str(implied.get(key))
        }
        flat.append({group: choices.get(group) for group in GROUPS} | values)

    options = [str([values[group] for group in GROUPS]) for values in flat]

    def differs(key: str) -> bool:
        """Compares only runs whose options can have the key: `model=mlp` does not differ in a key of `model=cnn`."""
        owners = {option for option, values in zip(options, flat, strict=True) if key in values}
        return len({str(values.get(key)) for option, values in zip(options, flat, strict=True) if option in owners}) > 1

    keys = dict.fromkeys(key for values in flat for key in values)
    differing = [key for key in keys if key in chosen and differs(key)]
    for entry, values in zip(entries, flat, strict=True):
        entry.settings = {key: values.get(key) for key in differing}

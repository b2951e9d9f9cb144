"""How much each varied key mattered, judged by the means of a comparison's rows."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

_RANGES = 3


@dataclass(frozen=True)
class Effect:
    means: dict[str, float]
    """For each of the key's values, over all rows that have it."""
    share: float
    """Of the variance between the rows."""


def effect_of(values: Sequence[Any], results: Sequence[float]) -> Effect | None:
    """None if these rows all have the same value."""
    by_level: dict[str, list[float]] = {}
    for level, result in zip(_levels(values), results, strict=True):
        by_level.setdefault(level, []).append(result)
    if len(by_level) < 2:
        return None
    means, overall = {level: statistics.fmean(some) for level, some in by_level.items()}, statistics.fmean(results)
    with np.errstate(all="ignore"):
        explained = sum(len(some) * np.square(means[level] - overall) for level, some in by_level.items())
        return Effect(means, float(np.nan_to_num(explained / np.square(np.subtract(results, overall)).sum())))


def _levels(values: Sequence[Any]) -> list[str]:
    """A search gives each trial a number of its own, which would explain everything. Those are cut into ranges."""
    texts = list(map(str, values))
    try:
        numbers = np.array(texts, float)
    except ValueError:
        return texts
    if len(set(texts)) <= max(len(texts) / 2, 2 * _RANGES - 1):
        return texts
    ranges = np.quantile(numbers, np.arange(1, _RANGES) / _RANGES).searchsorted(numbers)
    names = {one: f"{numbers[ranges == one].min():.3g} to {numbers[ranges == one].max():.3g}" for one in set(ranges)}
    return [names[one] for one in ranges]

"""How much each varied key mattered, judged by the means of a comparison's rows."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

_RANGES, _FAR_APART = 3, 100


@dataclass(frozen=True)
class Effect:
    means: dict[str, float]
    """For each of the key's values, over all rows that have it."""
    share: float | None
    """Of the variance between the rows. None if each row has a value of its own, which would seem to explain all."""
    is_geometric: bool = False


def effect_of(
    values: Sequence[Any], results: Sequence[float], *, may_be_drawn: bool = True, is_loss: bool = True
) -> Effect | None:
    """None if the rows do not tell. A search draws a number for each trial, so those are taken in ranges."""
    levels = list(map(str, values))
    if may_be_drawn and len(set(levels)) > max(len(levels) / 2, 2 * _RANGES - 1):
        levels = _ranges(levels)
    if len(set(levels)) < 2 or len(set(results)) < 2:
        return None
    if is_geometric := is_loss and are_far_apart(results):
        results = list(map(math.log, results))
    by_level: dict[str, list[float]] = {}
    for level, result in zip(levels, results, strict=True):
        by_level.setdefault(level, []).append(result)
    means, overall = {level: statistics.fmean(some) for level, some in by_level.items()}, statistics.fmean(results)
    explained = sum(len(some) * (means[level] - overall) ** 2 for level, some in by_level.items())
    share = explained / (sum((result - overall) ** 2 for result in results) or 1.0)
    means = {level: math.exp(mean) if is_geometric else mean for level, mean in means.items()}
    return Effect(means, share if len(by_level) < len(levels) else None, is_geometric)


def are_far_apart(results: Sequence[float]) -> bool:
    """Then their logarithms are averaged, or a row that diverged would decide every mean that it is part of."""
    return 0 < _FAR_APART * min(results, default=0) < max(results, default=0)


def _ranges(texts: list[str]) -> list[str]:
    """The name of the range that each lies in. What is no number has no ranges."""
    try:
        numbers = np.array(texts, float)
    except ValueError:
        return texts
    ranges = np.quantile(numbers, np.arange(1, _RANGES) / _RANGES).searchsorted(numbers)
    ends = {one: (numbers[ranges == one].min(), numbers[ranges == one].max()) for one in set(ranges)}
    digits = 3 if len({f"{low:.3g}" for low, _ in ends.values()}) == len(ends) else 8
    return [" to ".join(f"{end:.{digits}g}" for end in ends[one]) for one in ranges]

"""Which differences between a comparison's rows are more than noise: Tukey's test against the best row."""

import functools
import math
import statistics
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

CONFIDENCE = 0.95
Repeats = Mapping[Hashable, float]
"""One row's results, by seed and fold."""

_FALSE_ALARMS = 0.01
"""About how often a comparison whose rows are all equally noisy takes one for erratic."""
_ROUNDING = 1e-11


@dataclass(frozen=True)
class Difference:
    """A row's mean minus that of the best row."""

    value: float
    margin: float | None
    """Half the confidence interval. None if no row has results that differ."""
    is_erratic: bool = False
    """Whether the row's results differ far more than those of the others."""
    is_pooled: bool = True
    """Whether neither this row nor the best is erratic."""

    @property
    def may_be_noise(self) -> bool:
        return not self.value or (self.margin is not None and abs(self.value) <= self.margin)

    @property
    def mark(self) -> str:
        """Empty for a row that is clearly worse."""
        if not self.value:
            return "tie"
        return ("~" if self.is_pooled else "?") * self.may_be_noise


class _Noise(NamedTuple):
    squares: float
    freedom: int

    @property
    def variance(self) -> float:
        return self.squares / max(self.freedom, 1)


def mean_of(row: Repeats) -> float:
    """To 12 digits, so that rounding spoils no tie."""
    return float(f"{statistics.fmean(row.values()):.12g}")


def differences_from_first(rows: Sequence[Repeats]) -> list[Difference]:
    """The intervals hold together, for all pairs of rows, so it does no harm that the best was picked by its result.

    Rows with the very same results, as from a key without effect, count as one.
    """
    distinct = {frozenset(row.items()): row for row in rows}
    own: dict[Hashable, _Noise] = {results: _noise([row]) for results, row in distinct.items()}
    erratic = _erratic(own)
    pooled, best = _noise([row for results, row in distinct.items() if results not in erratic]), rows[0]
    differences = []
    for row in rows:
        pair = [frozenset(one.items()) for one in (row, best)]
        noises = [own[results] if results in erratic else pooled for results in pair]
        error = math.sqrt((noises[0].variance / len(row) + noises[1].variance / len(best)) / 2)
        margin = error * _reach(max(len(distinct), 2), min(noise.freedom for noise in noises)) if error else None
        differences.append(
            Difference(mean_of(row) - mean_of(best), margin, pair[0] in erratic, erratic.isdisjoint(pair))
        )
    return differences


@functools.cache
def _reach(rows: int, freedom: int) -> float:
    from scipy.stats import studentized_range  # Importing scipy is slow, and so is each call.

    return float(studentized_range.ppf(CONFIDENCE, rows, freedom))


def _erratic(noises: Mapping[Hashable, _Noise]) -> set[Hashable]:
    """The rows that an F-test finds noisier than the steady rows above them, and the noisiest other, if it stands out.

    Rows that diverge come last, so the first pass keeps them from hiding each other.
    """
    erratic, above = set[Hashable](), _Noise(0.0, 0)
    if not any(noise.squares for noise in noises.values()):
        return erratic
    from scipy.special import fdtrc

    def stands_out(noise: _Noise, others: _Noise) -> bool:
        if not (noise.squares and others.squares):
            return False
        chance = float(fdtrc(noise.freedom, others.freedom, noise.variance / others.variance))
        return chance < _FALSE_ALARMS / len(noises)

    for row, noise in noises.items():
        if stands_out(noise, above):
            erratic.add(row)
        else:
            above = _pooled([above, noise])
    *quieter, noisiest = sorted((row for row in noises if row not in erratic), key=lambda row: noises[row].variance)
    return erratic | {noisiest} if stands_out(noises[noisiest], _pooled([noises[row] for row in quieter])) else erratic


def _pooled(noises: Sequence[_Noise]) -> _Noise:
    return _Noise(sum(noise.squares for noise in noises), sum(noise.freedom for noise in noises))


def _noise(rows: Sequence[Repeats]) -> _Noise:
    """What a seed does to all rows alike is no noise between them."""
    means = list(map(mean_of, rows))
    residuals = [{repeat: value - mean for repeat, value in row.items()} for row, mean in zip(rows, means, strict=True)]
    rounding = _ROUNDING * max(map(abs, means))
    left = np.array([value for row in residuals for value in row.values()])
    freedom = len(left) - len(rows)
    if all(row.keys() == rows[0].keys() for row in rows):
        blocks = np.array([[row[repeat] for repeat in rows[0]] for row in residuals])
        # Accuracy moves in steps, so it may by chance move exactly alike in all rows. That is no certainty.
        if np.abs(blocks - blocks.mean(0)).max() > rounding:
            left, freedom = blocks - blocks.mean(0), (len(rows) - 1) * (len(rows[0]) - 1)
    return _Noise(float(np.square(left).sum()) if np.abs(left).max() > rounding else 0.0, freedom)

"""Which differences between a comparison's rows are more than noise: Tukey's test against the best row."""

import math
import statistics
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

CONFIDENCE = 0.95
Repeats = Mapping[Hashable, float]
"""One row's results, by seed and fold."""


@dataclass(frozen=True)
class Difference:
    """A row's mean minus that of the best row."""

    value: float
    margin: float | None
    """Half the confidence interval. None if no row has results that differ."""

    @property
    def may_be_noise(self) -> bool:
        return not self.value or (self.margin is not None and abs(self.value) <= self.margin)


def mean_of(row: Repeats) -> float:
    """To 12 digits, so that rounding spoils no tie."""
    return float(f"{statistics.fmean(row.values()):.12g}")


def differences_from_first(rows: Sequence[Repeats]) -> list[Difference]:
    """The intervals hold together, for all pairs of rows, so it does no harm that the best was picked by its result."""
    means = list(map(mean_of, rows))
    variance, freedom = _noise(rows, means)
    if not variance:
        return [Difference(mean - means[0], None) for mean in means]
    from scipy.stats import studentized_range  # Importing scipy is slow.

    reach = float(studentized_range.ppf(CONFIDENCE, len(rows), freedom))
    margins = (reach * math.sqrt(variance / 2 * (1 / len(row) + 1 / len(rows[0]))) for row in rows)
    return [Difference(mean - means[0], margin) for mean, margin in zip(means, margins, strict=True)]


def _noise(rows: Sequence[Repeats], means: Sequence[float]) -> tuple[float, int]:
    """The pooled variance and its degrees of freedom. What a seed does to all rows alike is no noise between them."""
    residuals = [{repeat: value - mean for repeat, value in row.items()} for row, mean in zip(rows, means, strict=True)]
    rounding = 1e-11 * max(map(abs, means))
    left = np.array([value for row in residuals for value in row.values()])
    freedom = len(left) - len(rows)
    if all(row.keys() == rows[0].keys() for row in rows):
        blocks = np.array([[row[repeat] for repeat in rows[0]] for row in residuals])
        # Accuracy moves in steps, so it may by chance move exactly alike in all rows. That is no certainty.
        if np.abs(blocks - blocks.mean(0)).max() > rounding:
            left, freedom = blocks - blocks.mean(0), (len(rows) - 1) * (len(rows[0]) - 1)
    return float(np.square(left).sum() / freedom) if np.abs(left).max() > rounding else 0.0, freedom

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
    """Half the confidence interval. None if nothing was repeated."""

    @property
    def may_be_noise(self) -> bool:
        return not self.value or (self.margin is not None and abs(self.value) <= self.margin)


def differences_from_first(rows: Sequence[Repeats]) -> list[Difference]:
    """The intervals hold together, for all pairs of rows, so it does no harm that the best was picked by its result."""
    means = [statistics.fmean(row.values()) for row in rows]
    variance, freedom = _noise(rows, means)
    if not freedom:
        return [Difference(mean - means[0], None) for mean in means]
    from scipy.stats import studentized_range  # Importing scipy is slow.

    reach = float(studentized_range.ppf(CONFIDENCE, len(rows), freedom))
    margins = (reach * math.sqrt(variance / 2 * (1 / len(row) + 1 / len(rows[0]))) for row in rows)
    return [Difference(mean - means[0], margin) for mean, margin in zip(means, margins, strict=True)]


def _noise(rows: Sequence[Repeats], means: Sequence[float]) -> tuple[float, int]:
    """The pooled variance and its degrees of freedom. What a seed does to all rows alike is no noise between them."""
    residuals = [{repeat: value - mean for repeat, value in row.items()} for row, mean in zip(rows, means, strict=True)]
    if all(row.keys() == rows[0].keys() for row in rows):
        blocks = np.array([[row[repeat] for repeat in rows[0]] for row in residuals])
        left, freedom = blocks - blocks.mean(0), (len(rows) - 1) * (len(rows[0]) - 1)
    else:
        left = np.array([value for row in residuals for value in row.values()])
        freedom = len(left) - len(rows)
    return float(np.square(left).sum() / max(freedom, 1)), freedom

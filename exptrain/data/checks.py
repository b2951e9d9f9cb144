"""What is amiss between the training, validation and test parts. Each finding is a note, and stops no run."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from exptrain.system.wording import counted, listed

ByPart = Mapping[str, np.ndarray]
"""For `train`, `val` and `test`."""

HELD_OUT = {"val": "validation", "test": "test"}
_MANY_REPEATS = 0.05
_ROWS_A_VALUE = 5
_FEWEST_VALUES, _FEWEST_FOR_SPREAD = 4, 20


def unseen_classes(codes: ByPart, classes: Sequence[Any], target: str = "the target") -> Iterator[str]:
    for part, name in HELD_OUT.items():
        own = codes[part][codes[part] >= 0].astype(np.int64)
        if len(unseen := own[~np.isin(own, codes["train"])]):
            yield (
                f"The {name} part has classes of {target} that the training part lacks, so no model can learn them: "
                f"{listed([classes[code] for code in np.unique(unseen)])} ({counted(len(unseen), 'row')})."
            )


def other_scale(training: np.ndarray, values: np.ndarray, *, narrow_too: bool = True) -> str | None:
    """Both ranges in words, if most `values` lie well outside those of training, or all lie in a sliver of them."""
    training, values = training[~np.isnan(training)], values[~np.isnan(values)]
    if len(training) < _FEWEST_FOR_SPREAD // 2 or len(values) < _FEWEST_VALUES:
        return None
    lowest, highest, spread = training.min(), training.max(), np.ptp(values)
    margin = (highest - lowest) / 4
    is_outside = ((values < lowest - margin) | (values > highest + margin)).mean() > 0.5
    may_be_narrow = narrow_too and len(values) >= _FEWEST_FOR_SPREAD and 0 < 4 * spread < highest - lowest
    if is_outside or (may_be_narrow and 2 * spread < np.ptp(np.quantile(training, [0.25, 0.75]))):
        return f"{values.min():.4g} to {values.max():.4g}, against {lowest:.4g} to {highest:.4g} in training"
    return None


def is_copy(values: np.ndarray, target: np.ndarray) -> bool:
    """Whether they are the same amounts in any unit, or the same classes under any names."""
    values, target = values.astype(np.float64), target.astype(np.float64)
    if len(values) < 2 * _ROWS_A_VALUE or not np.ptp(values) or not np.ptp(target):
        return False
    with np.errstate(all="ignore"):
        if abs(np.corrcoef(values, target)[0, 1]) > 1 - 1e-6:
            return True
    count = len(np.unique(values))
    return count * _ROWS_A_VALUE <= len(values) and count == len(np.unique(target)) == len(
        np.unique(values + 1j * target)
    )


def repeated_rows(hashes: ByPart) -> Iterator[str]:
    """`hashes` are equal where rows have the same inputs and targets."""
    training = np.sort(hashes["train"])
    if len(training) > _ROWS_A_VALUE * (np.count_nonzero(np.diff(training)) + 1):
        return  # Few rows are possible, so they repeat by chance.
    for part, name in HELD_OUT.items():
        own = np.sort(hashes[part])
        count = int((training.take(training.searchsorted(own), mode="clip") == own).sum())
        if count > max(_MANY_REPEATS * len(own), 1):
            yield (
                f"{count:,} of the {len(own):,} {name} rows also stand in the training part, with the same inputs and "
                f"targets. If they are duplicates, the {name} metrics are too good."
            )


def mixed_in(hashes: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Each row's hash, with one more of its values."""
    mixed = (hashes ^ (values.astype(np.float64) + 0.0).view(np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
    return mixed ^ (mixed >> np.uint64(32))  # type: ignore[no-any-return]

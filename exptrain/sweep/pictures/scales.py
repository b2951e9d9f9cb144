"""Chooses the axes: linear, logarithmic, or a place for each value."""

import math
from typing import Any

import numpy as np

from exptrain.run.drawing import literal

_FEW, _MOST_LABELS = 8, 20
_LEAST_GAP = 0.1
"""Of an axis, between two values that are both to be labelled."""


class KeyAxis:
    """Where each row's value of one key lies."""

    def __init__(self, key: str, values: list[Any]) -> None:
        self.key, texts = key, list(map(str, values))
        numbers = {text: _number(text) for text in texts}
        self.is_numeric = len(set(numbers.values())) > 1 and not any(map(math.isnan, numbers.values()))
        self.levels = sorted(numbers, key=lambda text: (math.isnan(numbers[text]), np.nan_to_num(numbers[text])))
        """Numbers in order, then texts with the best first."""
        place_of = {text: place for place, text in enumerate(self.levels)}
        self.level_of_row = np.array([place_of[text] for text in texts], int)
        self.is_drawn = self.is_numeric and len(self.levels) > max(len(values) / 2, 5)
        """Whether most rows have a number of their own, as in a search."""
        self.places, self.is_log = np.arange(len(self.levels), dtype=float), False
        if self.is_numeric:
            self._place(np.array([numbers[text] for text in self.levels]))

    def _place(self, numbers: np.ndarray) -> None:
        is_log = numbers[0] > 0 and numbers[-1] >= 4 * numbers[0] and _bunching(np.log(numbers)) < _bunching(numbers)
        spread = np.log(numbers) if is_log else numbers
        if len(numbers) > _FEW or self.is_drawn or np.diff(spread).min() >= _LEAST_GAP * np.ptp(spread):
            self.places, self.is_log = numbers, bool(is_log)

    def mark(self, axis: Any) -> None:
        """Sets up one of Matplotlib's for `places`."""
        if self.is_log:
            _set_log(axis, self.places[-1] / self.places[0])
        if self.is_numeric and (self.is_drawn or len(self.levels) > _FEW):
            axis.set_label_text(literal(self.key))
        else:
            self.name_levels(axis, self.places)

    def name_levels(self, axis: Any, places: np.ndarray) -> None:
        every = -(-len(places) // _MOST_LABELS)
        names = [literal(text, 22) for text in self.levels[::every]]
        is_crowded = axis.axis_name == "x" and len(names) * max(map(len, names)) > 36
        axis.set_ticks(places[::every], names, **({"rotation": 40, "ha": "right"} if is_crowded else {}))
        axis.set_label_text(literal(self.key))


def is_wide(values: np.ndarray) -> bool:
    """Whether a metric's values call for a logarithmic scale."""
    return bool(len(values) and 0 < 5 * values.min() < values.max())


def scale_metric(axis: Any, values: np.ndarray) -> None:
    values = values[~np.isnan(values)]
    if is_wide(values):
        _set_log(axis, values.max() / values.min())
    elif len(values) and 0 < 20 * (usual := np.median(np.abs(values))) < np.abs(values).max():
        axis.axes.set_yscale("symlog", linthresh=10 ** math.ceil(math.log10(usual)), linscale=3)


def _set_log(axis: Any, ratio: float) -> None:
    axis.axes.set(**{f"{axis.axis_name}scale": "log"})
    label_plainly(axis, ratio)


def label_plainly(axis: Any, ratio: float) -> None:
    """For a logarithmic axis. Matplotlib's own labels are formulas, which take long to set, as do its minor ticks."""
    from matplotlib.ticker import LogLocator, NullLocator

    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if ratio < 200 else (1,), numticks=8))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_locator(NullLocator())


def _bunching(ordered: np.ndarray) -> float:
    """How far the values lie from an even spread. Rounding must not decide for two values."""
    return round(float(np.abs((ordered - ordered[0]) / np.ptp(ordered) - np.linspace(0, 1, len(ordered))).mean()), 9)


def _number(text: str) -> float:
    try:
        return number if abs(number := float(text)) < 1e150 else math.nan
    except ValueError:
        return math.nan

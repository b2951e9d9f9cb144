"""A comparison as its pictures see it."""

import math
from typing import Any

import numpy as np

from exptrain.run.drawing import literal
from exptrain.sweep.comparison import DIVERGED, Comparison, Group
from exptrain.sweep.pictures.scales import KeyAxis

_OFF_THE_SCALE = 1e4
"""Times the median. One run that diverged would flatten all the others."""


class Results:
    def __init__(self, comparison: Comparison) -> None:
        self.groups, self.metric, self.label = comparison.groups, comparison.metric, literal(comparison.metric)
        bests = (entry.summary["best"] or {} for entry in comparison.entries)
        self.is_loss = next((best["mode"] for best in bests if best.get("metric") == self.metric), "min") == "min"
        """Whether lower is better."""
        self.means = np.array([group.mean_and_deviation(self.metric)[0] for group in self.groups], float)
        """Of each row, or NaN."""
        self.is_finished = np.array([group.status == "finished" for group in self.groups], bool)
        known = np.sort(np.abs(self.means[~np.isnan(self.means)]))
        self.limit = (_OFF_THE_SCALE * known[(len(known) - 1) // 2] if len(known) else 0) or math.inf
        keys = dict.fromkeys([*comparison.effects(), *comparison.keys]) if len(known) else {}
        axes = (KeyAxis(key, [group.value_of(key) for group in self.groups]) for key in keys)
        self.keys = [axis for axis in axes if len(axis.levels) > 1]
        """Those that mattered most come first."""

    def of_runs(self, group: Group) -> np.ndarray:
        return self.on_scale([entry.value(self.metric) for entry in group.entries])

    def on_scale(self, values: Any) -> np.ndarray:
        """With NaN for what is missing or off the scale."""
        values = np.array(values, float)
        return np.where(np.abs(values) < min(self.limit, DIVERGED), values, np.nan)

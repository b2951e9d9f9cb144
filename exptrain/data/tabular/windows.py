"""Windows over a series: which exist, which part each belongs to, and how well repeating the last value does."""

import functools

import numpy as np
import torch
from torch import Tensor

from exptrain.data.base import Batched, Groups
from exptrain.data.split import Splitter
from exptrain.data.tabular.inputs import Inputs, carried_forward
from exptrain.data.tabular.predictions import UNUSED
from exptrain.data.tabular.series import Series
from exptrain.data.tabular.targets import TargetEncoder
from exptrain.errors import ConfigError

_HELD_OUT = 0.2


class Windows(Batched):
    """Each sample is known by its last input row, and is cut when it is asked for."""

    fingerprinted = ("inputs", "targets", "last", "back", "ahead")

    def __init__(self, inputs: Inputs, targets: Tensor, last: Tensor, window: int, horizon: int) -> None:
        self.inputs, self.targets, self.last = inputs, targets, last
        self.back, self.ahead = torch.arange(1 - window, 1), torch.arange(1, horizon + 1)

    def __len__(self) -> int:
        return len(self.last)

    def batch(self, rows: Tensor) -> tuple[Tensor, ...]:
        last = self.last[rows, None]
        targets = self.targets[last + self.ahead]
        # One label is a plain class, as in any classification.
        return self.inputs.take(last + self.back), targets.squeeze(1) if targets.ndim == 2 else targets


def parts_of_rows(series: Series, split: Splitter, least: int) -> np.ndarray:
    """Each row's place in PARTS. A series of fewer than `least` rows holds no window, and is not used."""
    parts = np.full(len(series), UNUSED, np.uint8)
    if split.settings.kind == "group":
        groups = Groups(series.names, torch.from_numpy(series.of_row))
        for part, rows in enumerate(split.cut(len(series), groups=groups, held_out=_HELD_OUT)):
            parts[rows.numpy()] = part
        return parts
    if split.settings.kind not in ("auto", "chronological"):
        raise ConfigError(
            f"split={split.settings.kind} would put windows that overlap into different parts, and test on what was "
            "trained on. Use split=chronological, or split=group to hold out whole series."
        )

    @functools.cache
    def sizes(length: int) -> list[int]:
        return [len(rows) for rows in split.cut(length, suggested="chronological", held_out=_HELD_OUT)]

    for start, length in zip(series.starts.tolist(), series.lengths.tolist(), strict=True):
        try:
            for part, size in enumerate(sizes(length) if length >= least else []):
                parts[start : start + size], start = part, start + size
        except ConfigError as error:
            raise ConfigError(f"Series {series.names[series.of_row[start]]}: {error}") from None
    return parts


def with_history(series: Series, window: int) -> np.ndarray:
    """The rows at which a whole window ends."""
    return np.flatnonzero(np.arange(len(series)) - series.run_starts >= window - 1)


def find_windows(
    series: Series, parts: np.ndarray, has_targets: np.ndarray, window: int, horizon: int
) -> tuple[np.ndarray, int]:
    """The last input row of each window whose targets lie in one part, and how many more lack a target."""
    last = with_history(series, window)
    last = last[last + horizon < len(series)]
    first, end = last + 1, last + horizon
    last = last[(series.run_starts[end] <= last) & (parts[first] == parts[end]) & (parts[end] != UNUSED)]
    missing = np.cumsum(~has_targets)
    is_whole = missing[last + horizon] == missing[last]
    return last[is_whole], int((~is_whole).sum())


def repeat_last_value(
    targets: TargetEncoder, encoded: np.ndarray, series: Series, last: np.ndarray, horizon: int
) -> dict[str, float]:
    """The task's metrics for the windows that end at `last`, if each target stayed at its last known value."""
    guess = np.stack([carried_forward(column, series.run_starts)[last] for column in encoded.T], 1)
    guess = np.nan_to_num(guess)
    centre, count = encoded[last + 1].mean(0), len(last) * horizon
    squared, absolute, wrong, hits, offset, spread = np.zeros((6, encoded.shape[1]))
    for step in range(1, horizon + 1):
        truth = encoded[last + step]
        squared += np.square(truth - guess).sum(0)
        absolute += np.abs(truth - guess).sum(0)
        wrong += (truth != guess).sum(0)
        hits += (truth * guess).sum(0)
        offset += (truth - centre).sum(0)
        spread += np.square(truth - centre).sum(0)
    if not (scale := targets.scale):
        f1 = {"f1": float(2 * hits.sum() / max(2 * hits.sum() + wrong.sum(), 1))} if targets.task == "binary" else {}
        return {"accuracy": float(1 - wrong.mean() / count)} | f1
    spread -= offset**2 / count
    unexplained = np.where(spread > 0, squared / np.where(spread > 0, spread, 1), squared != 0)
    return {
        "mse": float((squared * np.square(scale.deviation)).mean() / count),
        "mae": float((absolute * scale.deviation).mean() / count),
        "r2": float(1 - unexplained.mean()),
        "mse_scaled": float(squared.mean() / count),
    }

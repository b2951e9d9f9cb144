"""Whole-numbered images and signals, scaled and laid out for the built-in models."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from exptrain.data.base import Batched

Scaling = dict[str, Any]
"""As it is saved: each channel's `mean` and `deviation`, and whether the files have their `channels_last`."""

_MOST_CHANNELS, _MOST_COLUMNS, _LARGEST_BYTE = 16, 256, 255


def fit_scaling(inputs: np.ndarray) -> Scaling:
    shape = inputs.shape[1:]
    channels_last = len(shape) == 3 and shape[2] <= _MOST_CHANNELS and shape[2] < min(shape[:2])
    channels = np.moveaxis(inputs, -1 if channels_last else 1, 0) if len(shape) == 3 else inputs[None]
    if len(shape) == 1 and shape[0] <= _MOST_COLUMNS and inputs.max() > _LARGEST_BYTE:
        channels = inputs.T  # Likely a table's row, whose columns have units of their own.
    return {
        "mean": [float(values.mean()) for values in channels],
        "deviation": [float(values.std()) or 1.0 for values in channels],
        "channels_last": channels_last,
    }


def scaled(inputs: Tensor, scaling: Scaling, dtype: torch.dtype) -> Tensor:
    inputs = inputs.movedim(-1, 1).contiguous() if scaling["channels_last"] else inputs
    moments = torch.tensor([scaling["mean"], scaling["deviation"]], dtype=dtype)
    mean, deviation = moments.view(2, -1, *[1] * (inputs.ndim - 2))
    return (inputs.to(dtype) - mean).div_(deviation)


class Scaled(Batched):
    fingerprinted = ("dataset",)

    def __init__(self, dataset: Batched, scaling: Scaling, dtype: torch.dtype) -> None:
        self.dataset, self._scaling, self._dtype = dataset, scaling, dtype

    def __len__(self) -> int:
        return len(self.dataset)

    def batch(self, rows: Tensor) -> tuple[Tensor, ...]:
        inputs, targets = self.dataset.batch(rows)
        return scaled(inputs, self._scaling, self._dtype), targets

    def shuffled(self, rows: Tensor, generator: torch.Generator) -> Tensor:
        return self.dataset.shuffled(rows, generator)

    def held_targets(self) -> Tensor | None:
        return self.dataset.held_targets()

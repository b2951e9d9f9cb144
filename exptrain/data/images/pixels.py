"""Labelled images that are held as bytes, and standardised a batch at a time."""

from collections.abc import Iterable

import torch
from torch import Tensor

from exptrain.data.base import Batched, Fitted

Labelled = tuple[Tensor, Tensor]
"""Images of shape (count, channels, height, width) and type uint8, and their classes."""


class Pixels(Batched):
    fingerprinted = ("images", "labels", "mean", "deviation")

    def __init__(self, labelled: Labelled, mean: Tensor, deviation: Tensor) -> None:
        self.images, self.labels = labelled
        self.mean, self.deviation = mean.view(-1, 1, 1), deviation.view(-1, 1, 1)

    def __len__(self) -> int:
        return len(self.labels)

    def batch(self, rows: Tensor) -> tuple[Tensor, ...]:
        images = self.images.index_select(0, rows).float().sub_(self.mean).div_(self.deviation)
        return images, self.labels.index_select(0, rows)

    def held_targets(self) -> Tensor:
        return self.labels


def saved_moments(fitted: Fitted) -> tuple[Tensor, Tensor]:
    return torch.tensor(fitted.preprocessing["mean"]), torch.tensor(fitted.preprocessing["deviation"])


def channel_moments(batches: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
    """From a histogram of each channel, which is exact and needs no copy in floating point."""
    counts = torch.zeros(1, 1, dtype=torch.float64)
    for images in batches:
        levels = 256 if images.dtype == torch.uint8 else 65536  # Resizing may carry a count a little past either end.
        channels = (pixels.flatten().clamp(0, levels - 1) for pixels in images.unbind(1))
        counts = counts + torch.stack([pixels.bincount(minlength=levels) for pixels in channels])
    shares, values = counts / counts.sum(1, keepdim=True), torch.arange(counts.shape[1], dtype=torch.float64)
    mean = shares @ values
    deviation = (shares @ values**2 - mean**2).clamp(min=0).sqrt()
    return mean.float(), deviation.where(deviation > 0, 1.0).float()

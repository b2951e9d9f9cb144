"""Labelled images that are held as bytes, and standardised a batch at a time."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from exptrain.data.base import Batched, Data, Fitted, Part
from exptrain.data.split import Splitter
from exptrain.errors import ConfigError

Labelled = tuple[Tensor, Tensor]
"""Images of shape (count, channels, height, width) and type uint8, and their classes."""


class Pixels(Batched):
    def __init__(self, labelled: Labelled, mean: Tensor, deviation: Tensor) -> None:
        self.images, self.labels = labelled
        self.mean, self.deviation = mean.view(-1, 1, 1), deviation.view(-1, 1, 1)

    def __len__(self) -> int:
        return len(self.labels)

    def batch(self, rows: Tensor) -> tuple[Tensor, ...]:
        images = self.images.index_select(0, rows).float().sub_(self.mean).div_(self.deviation)
        return images, self.labels.index_select(0, rows)


def labelled_images(
    train: Labelled,
    test: Labelled | None,
    classes: Sequence[Any],
    split: Splitter,
    fitted: Fitted | None,
    augment: Any = None,
) -> Data:
    images, labels = train
    cut = split.cut(len(labels), suggested="stratified", labels=lambda: labels, own_test=test is not None)
    batches = (images.index_select(0, rows) for rows in cut.train.split(2048))
    mean, deviation = saved_moments(fitted) if fitted else channel_moments(batches)
    own_test = None if test is None else Pixels(test, mean, deviation)
    plain, val, tested = cut.of(Pixels(train, mean, deviation), test=own_test)
    return Data(
        Part(_augmented(train, augment, (mean, deviation)), plain.rows) if augment else plain,
        val,
        tested,
        task="classification",
        classes=list(classes),
        preprocessing={"mean": mean.tolist(), "deviation": deviation.tolist()},
    )


def _augmented(labelled: Labelled, augment: Any, moments: tuple[Tensor, Tensor]) -> Any:
    from exptrain.data.images.transformed import HeldImages, Transformed
    from exptrain.data.images.transforms import built

    images = Transformed(HeldImages(labelled[0]), labelled[1], built(augment, "data.augment"), moments)
    if (shape := list(images.pixels(0).shape)) != (own := list(labelled[0].shape[1:])):
        raise ConfigError(f"data.augment gives images of the shape {shape}, but they are scored at {own}.")
    return images


def saved_moments(fitted: Fitted) -> tuple[Tensor, Tensor]:
    return torch.tensor(fitted.preprocessing["mean"]), torch.tensor(fitted.preprocessing["deviation"])


def channel_moments(batches: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
    """From a histogram of each channel, which is exact and needs no copy in floating point."""
    counts = torch.zeros(1, 256, dtype=torch.float64)
    for images in batches:
        counts = counts + torch.stack([pixels.flatten().bincount(minlength=256) for pixels in images.unbind(1)])
    shares, values = counts / counts.sum(1, keepdim=True), torch.arange(256.0, dtype=torch.float64)
    mean = shares @ values
    deviation = (shares @ values**2 - mean**2).clamp(min=0).sqrt()
    return mean.float(), deviation.where(deviation > 0, 1.0).float()

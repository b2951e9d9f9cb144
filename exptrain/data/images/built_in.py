"""What the readers of digits, MNIST and CIFAR-10 share: labelled images of one size, held in memory."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from exptrain.data.base import Data, Fitted, Part
from exptrain.data.images.files import as_tensor, load
from exptrain.data.images.pixels import Labelled, Pixels, channel_moments, saved_moments
from exptrain.data.images.predictions import image_queries
from exptrain.data.images.transformed import HeldImages, Transformed
from exptrain.data.images.transforms import built
from exptrain.data.queries import Queries
from exptrain.data.split import Splitter
from exptrain.errors import ConfigError


def labelled_images(
    train: Labelled,
    test: Labelled | None,
    classes: Sequence[Any],
    split: Splitter,
    fitted: Fitted | None,
    augment: Any = None,
) -> Data:
    images, labels = train
    cut = split.cut_by_class(len(labels), labels, own=["test"] if test else [])
    batches = (images.index_select(0, rows) for rows in cut.train.split(2048))
    mean, deviation = saved_moments(fitted) if fitted else channel_moments(batches)
    own_test = None if test is None else Pixels(test, mean, deviation)
    trained, val, tested = cut.of(Pixels(train, mean, deviation), test=own_test)
    if augment:
        varied = Transformed(HeldImages(images), labels, built(augment, "data.augment"), (mean, deviation))
        if (shape := list(varied.pixels(0).shape)) != (own := list(images.shape[1:])):
            raise ConfigError(f"data.augment gives images of the shape {shape}, but they are scored at {own}.")
        trained = Part(varied, trained.rows)
    moments = {"mean": mean.tolist(), "deviation": deviation.tolist()}
    return Data(trained, val, tested, "classification", list(classes), preprocessing=moments)


def built_in_queries(
    source: str, output: Path, fitted: Fitted, collate: bool, *, channels: int, side: int, white: int = 255
) -> Queries:
    """`read_queries` for a data set of square images whose values run from 0 to `white`."""

    def pixels(file: Path) -> Tensor:
        return (as_tensor(load(file, channels, (side, side))) * (white / 255)).round().byte()

    queries = image_queries(source, output, fitted, pixels, collate)
    background = " The model has seen only light figures on black." if channels == 1 else ""
    queries.notes.append(f"Images are scaled and cropped to {side}×{side} pixels.{background}")
    return queries

"""What the readers of digits, MNIST and CIFAR-10 share: labelled images of one size, held in memory."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from exptrain.data.base import Data, Fitted, Part
from exptrain.data.images.files import as_tensor, load
from exptrain.data.images.fitting import check_transforms, fitted_moments
from exptrain.data.images.pixels import Labelled, channel_moments, saved_moments
from exptrain.data.images.predictions import image_queries
from exptrain.data.images.transformed import HeldImages, Transformed
from exptrain.data.images.transforms import Pipelines, Steps, built, transformed
from exptrain.data.queries import Queries
from exptrain.data.split import Splitter


def labelled_images(
    train: Labelled,
    test: Labelled | None,
    classes: Sequence[Any],
    split: Splitter,
    fitted: Fitted | None,
    pipelines: Pipelines,
    *,
    standardise: bool = True,
) -> Data:
    labels, steps, notes = train[1], pipelines.evaluation, list[str]()
    cut = split.cut_by_class(len(labels), labels, own=["test"] if test else [])
    sets = [Transformed(HeldImages(part[0]), part[1], steps) for part in (train, test) if part is not None]
    if steps or pipelines.training is not None:
        check_transforms(sets, pipelines)
    if fitted:
        moments = saved_moments(fitted)
    elif not standardise:
        moments = torch.zeros(1), torch.full([1], 255.0)
    elif steps:
        moments = fitted_moments(sets[0], cut.train, notes)
    else:
        moments = channel_moments(train[0].index_select(0, rows) for rows in cut.train.split(2048))
    plain = [images.finished(moments, steps) for images in sets]
    trained, val, tested = cut.of(plain[0], test=None if test is None else plain[1])
    if pipelines.training is not None:
        trained = Part(sets[0].finished(moments, pipelines.training), trained.rows)
    fit = {"mean": moments[0].tolist(), "deviation": moments[1].tolist()}
    return Data(trained, val, tested, "classification", list(classes), preprocessing=fit, notes=notes)


def built_in_queries(
    source: str,
    output: Path,
    fitted: Fitted,
    collate: bool,
    *,
    channels: int,
    side: int,
    white: int = 255,
    transforms: Steps = None,
) -> Queries:
    """`read_queries` for a data set of square images whose values run from 0 to `white`."""
    steps = built(transforms, "data.transforms")

    def pixels(file: Path) -> Tensor:
        image = load(file, channels, (side, side))
        return transformed(image, steps, file) if steps else (as_tensor(image) * (white / 255)).round().byte()

    queries = image_queries(source, output, fitted, pixels, collate)
    background = " The model has seen only light figures on black." if channels == 1 else ""
    queries.notes.append(f"Images are scaled and cropped to {side}×{side} pixels.{background}")
    return queries

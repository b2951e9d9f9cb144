"""Classifying image files, for `exptrain predict`."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from exptrain.data.base import Fitted
from exptrain.data.images.files import find_images
from exptrain.data.images.pixels import saved_moments
from exptrain.data.images.transforms import standardised
from exptrain.data.paths import existing
from exptrain.data.prediction_table import check_output, prediction_columns, write_table
from exptrain.data.queries import Queries

_BATCH = 32


def image_queries(
    source: str, output: Path, fitted: Fitted, pixels: Callable[[Path], Tensor], collate: bool
) -> Queries:
    """`pixels` reads a file as the training images were read, up to their standardisation."""
    check_output(output)
    notes: list[str] = []
    root = existing(source, "INPUT")
    files, moments = find_images(root, notes), saved_moments(fitted)

    def inputs() -> Iterator[Tensor]:
        for start in range(0, len(files), _BATCH):
            images = [standardised(pixels(file), *moments) for file in files[start : start + _BATCH]]
            if collate and len({image.shape for image in images}) == 1:
                yield torch.stack(images)
            else:
                yield from (image[None] if collate else image for image in images)

    def write(predicted: Iterable[Tensor]) -> int:
        probabilities = torch.cat([torch.atleast_1d(prediction) for prediction in predicted]).numpy()
        names = [file.relative_to(root) if root.is_dir() else file for file in files]
        # A file's name need not be valid text.
        texts = [str(name).encode(errors="replace").decode() for name in names]
        columns = {"file": texts} | prediction_columns(probabilities, fitted.task, fitted.classes, "label")
        return write_table(columns, output)

    return Queries(inputs(), write, notes)

"""Classifying image files, for `exptrain predict`."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from exptrain.data.base import Fitted
from exptrain.data.images.files import as_tensor, find_images, load
from exptrain.data.images.pixels import saved_moments
from exptrain.data.images.transforms import standardised
from exptrain.data.paths import existing
from exptrain.data.queries import Queries
from exptrain.data.sheets import answer_columns, check_table_name, write_table

_BATCH = 32


def image_queries(
    source: str, output: Path, fitted: Fitted, pixels: Callable[[Path], Tensor], collate: bool
) -> Queries:
    """`pixels` reads a file as the training images were read, up to their standardisation."""
    check_table_name(output)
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

    def write(answers: Iterable[Tensor]) -> int:
        import pandas as pd

        chances = torch.cat([torch.atleast_1d(answer) for answer in answers]).numpy()
        names = [file.relative_to(root) if root.is_dir() else file for file in files]
        # A file's name need not be valid text.
        texts = [str(name).encode(errors="replace").decode() for name in names]
        columns = {"file": texts} | answer_columns(chances, fitted.task, fitted.classes, "label")
        return write_table(pd.DataFrame(columns), output)

    return Queries(inputs(), write, notes)


def built_in_queries(
    source: str, output: Path, fitted: Fitted, collate: bool, *, channels: int, side: int, white: int = 255
) -> Queries:
    """For a data set of square images whose values run from 0 to `white`."""

    def pixels(file: Path) -> Tensor:
        return (as_tensor(load(file, channels, (side, side))) * (white / 255)).round().byte()

    queries = image_queries(source, output, fitted, pixels, collate)
    background = " The model has seen only light figures on black." if channels == 1 else ""
    queries.notes.append(f"Images are scaled and cropped to {side}×{side} pixels.{background}")
    return queries

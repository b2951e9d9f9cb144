"""scikit-learn's 1,797 handwritten digits of 8×8 pixels, which need no download."""

import importlib.util
from pathlib import Path

import numpy as np
import torch

from exptrain.data.base import Data, Fitted
from exptrain.data.images.built_in import built_in_queries, labelled_images
from exptrain.data.images.transforms import Pipelines
from exptrain.data.queries import Queries
from exptrain.data.split import Splitter

REQUEST_FORMAT = "exptrain.export.formats.Images"
GUESSES_TASK = True  # A run with its own step may ignore the labels.


def read(split: Splitter, fitted: Fitted | None = None) -> Data:
    pixels, labels = _digits()
    images = torch.from_numpy(pixels).to(torch.uint8).view(-1, 1, 8, 8)
    return labelled_images(
        (images, torch.from_numpy(labels).long()), None, range(10), split, fitted, Pipelines.of(None, None, None)
    )


def _digits() -> tuple[np.ndarray, np.ndarray]:
    """Straight from scikit-learn's file where it is found, since the import takes a second."""
    package = importlib.util.find_spec("sklearn")
    if package and package.origin and (file := Path(package.origin).parent / "datasets/data/digits.csv.gz").is_file():
        table = np.loadtxt(file, delimiter=",")
        return table[:, :-1], table[:, -1]
    from sklearn.datasets import load_digits

    return load_digits(return_X_y=True)  # type: ignore[no-any-return]


def read_queries(source: str, output: Path, fitted: Fitted, *, collate: bool = True) -> Queries:
    return built_in_queries(source, output, fitted, collate, channels=1, side=8, white=16)

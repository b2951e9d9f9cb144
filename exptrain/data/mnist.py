"""MNIST and Fashion-MNIST, from their four IDX files."""

import gzip
import math
import zlib
from pathlib import Path
from typing import Literal

import numpy as np
import torch

from exptrain.data.base import Data, Fitted
from exptrain.data.images.built_in import built_in_queries, labelled_images
from exptrain.data.images.download import download
from exptrain.data.images.pixels import Labelled
from exptrain.data.images.transforms import Pipelines, Steps
from exptrain.data.paths import download_folder, existing
from exptrain.data.queries import Queries
from exptrain.data.split import Splitter
from exptrain.errors import ConfigError

REQUEST_FORMAT = "exptrain.export.formats.Images"
GUESSES_TASK = True  # A run with its own step may ignore the labels.
DEBIAN_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
_FILES = [f"{part}-{kind}-ubyte" for part in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")]


def read(
    split: Splitter,
    name: Literal["MNIST", "FashionMNIST"],
    path: str | None = None,
    fitted: Fitted | None = None,
    augment: Steps = None,
    transforms: Steps = None,
    train_transforms: Steps = None,
    standardise: bool | None = None,
) -> Data:
    pipelines = Pipelines.of(augment, transforms, train_transforms)
    if path is not None:
        files = _find(existing(path), name)
    else:
        packaged = _find(DEBIAN_FASHION_MNIST, name) if name == "FashionMNIST" else None
        files = packaged or _find(download_folder(), name) or _find(download(name), name)
    if not files:
        raise ConfigError(f"data.path={path} does not hold {', '.join(_FILES)}, either plain or as .gz.")
    train, test = _labelled(*files[:2]), _labelled(*files[2:])
    classes = range(int(max(train[1].max(), test[1].max())) + 1)
    return labelled_images(train, test, classes, split, fitted, pipelines, standardise=standardise is not False)


def read_queries(
    source: str, output: Path, fitted: Fitted, transforms: Steps = None, *, collate: bool = True
) -> Queries:
    return built_in_queries(source, output, fitted, collate, channels=1, side=28, transforms=transforms)


def _find(root: Path, name: str) -> list[Path] | None:
    """The four files, in `root` itself or where torchvision puts them."""
    for folder in (root, root / "raw", root / name / "raw"):
        spellings = [[folder / one for one in (file, f"{file}.gz", file.replace("-idx", ".idx"))] for file in _FILES]
        if all(found := [list(filter(Path.is_file, some)) for some in spellings]):
            return [some[0] for some in found]
    return None


def _labelled(images_file: Path, labels_file: Path) -> Labelled:
    images, labels = _idx(images_file, dimensions=3), _idx(labels_file, dimensions=1)
    if len(images) != len(labels):
        raise ConfigError(f"{images_file} has {len(images):,} images, but {labels_file} {len(labels):,} labels.")
    return images.unsqueeze(1), labels.long()


def _idx(file: Path, dimensions: int) -> torch.Tensor:
    damaged = ConfigError(f"{file} is damaged, or is no IDX file. Fetch it again.")
    content = file.read_bytes()
    try:
        content = gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
    except (OSError, EOFError, zlib.error):
        raise damaged from None
    header = 4 + 4 * dimensions
    shape = [int.from_bytes(content[at : at + 4], "big") for at in range(4, header, 4)]
    if content[:4] != bytes([0, 0, 8, dimensions]) or len(content) != header + math.prod(shape):
        raise damaged
    return torch.from_numpy(np.frombuffer(content, np.uint8, offset=header).reshape(shape).copy())

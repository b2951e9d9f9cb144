"""CIFAR-10, through torchvision, which checks the files' checksums before it unpickles them."""

from pathlib import Path
from typing import Any

import torch

from exptrain.data.base import Data, Fitted
from exptrain.data.images.built_in import built_in_queries, labelled_images
from exptrain.data.images.download import download
from exptrain.data.images.pixels import Labelled
from exptrain.data.images.transforms import Pipelines, Steps
from exptrain.data.paths import existing
from exptrain.data.queries import Queries
from exptrain.data.split import Splitter
from exptrain.errors import ConfigError

REQUEST_FORMAT = "exptrain.export.formats.Images"
GUESSES_TASK = True  # A run with its own step may ignore the labels.


def read(
    split: Splitter,
    path: str | None = None,
    fitted: Fitted | None = None,
    augment: Steps = None,
    transforms: Steps = None,
    train_transforms: Steps = None,
) -> Data:
    from torchvision.datasets import CIFAR10

    pipelines = Pipelines.of(augment, transforms, train_transforms)
    root = download("CIFAR10") if path is None else existing(path).resolve()
    root = root.parent if root.name == CIFAR10.base_folder else root
    try:
        train, test = CIFAR10(str(root), train=True), CIFAR10(str(root), train=False)
    except RuntimeError:
        raise ConfigError(f"data.path: {root} does not hold an undamaged {CIFAR10.base_folder} folder.") from None
    return labelled_images(_labelled(train), _labelled(test), train.classes, split, fitted, pipelines)


def read_queries(
    source: str, output: Path, fitted: Fitted, transforms: Steps = None, *, collate: bool = True
) -> Queries:
    return built_in_queries(source, output, fitted, collate, channels=3, side=32, transforms=transforms)


def _labelled(dataset: Any) -> Labelled:
    return torch.from_numpy(dataset.data).permute(0, 3, 1, 2).contiguous(), torch.tensor(dataset.targets)

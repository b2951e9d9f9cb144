"""Labelled images that go through torchvision's transforms."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from exptrain.data.base import Seeded
from exptrain.data.images.augmentation import augmented, can_batch
from exptrain.data.images.pixels import Pixels
from exptrain.data.images.store import ImageStore
from exptrain.data.images.transforms import Transform, standardised, transformed

_ROWS_COMPARED = 8


class HeldImages:
    """An `ImageStore` for images that came as one tensor."""

    on_demand, fingerprinted = 0, ("_images",)

    def __init__(self, images: Tensor) -> None:
        self._images, self.size = images, tuple(images.shape[2:])

    def name(self, row: int) -> Path | str:
        return f"image {row}"

    def image(self, row: int) -> Image.Image:
        return Image.fromarray(self._images[row].permute(1, 2, 0).squeeze(2).numpy())

    def stacked(self) -> Tensor:
        return self._images


@dataclass
class Transformed(Seeded):
    fingerprinted = ("store", "labels", "steps", "moments")

    store: ImageStore | HeldImages
    labels: Tensor
    steps: list[Transform]
    moments: tuple[Tensor, Tensor] = (torch.zeros(1), torch.ones(1))

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, row: int) -> tuple[Tensor, Tensor]:
        return standardised(self.pixels(row), *self.moments), self.labels[row].clone()

    def pixels(self, row: int) -> Tensor:
        return transformed(self.store.image(row), self.steps, self.store.name(row))

    def finished(self, moments: tuple[Tensor, Tensor], steps: list[Transform]) -> Dataset[Any]:
        if steps or self.store.on_demand:
            return replace(self, steps=steps, moments=moments)
        return Pixels((self.store.stacked(), self.labels), *moments)

    @functools.cached_property
    def makes_batches(self) -> bool:
        """Whether `batch` equals the single samples. It is tried, since another torchvision may draw differently."""
        if self.store.on_demand or not self.store.size or not all(map(can_batch, self.steps)):
            return False
        rows = list(range(min(len(self), _ROWS_COMPARED)))
        alone = []
        with torch.random.fork_rng([]):
            for row in rows:
                torch.default_generator.manual_seed(row)
                alone.append(self[row][0])
        return torch.equal(self.batch(torch.tensor(rows), rows)[0], torch.stack(alone))

    def batch(self, rows: Tensor, seeds: list[int]) -> tuple[Tensor, ...]:
        images = augmented(self.store.stacked().index_select(0, rows), self.steps, seeds).contiguous()
        return standardised(images, *self.moments), self.labels.index_select(0, rows)

    def held_targets(self) -> Tensor:
        return self.labels

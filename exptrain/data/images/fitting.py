"""Checks the transforms on the images, and measures the channels that they give."""

from dataclasses import replace

import torch
from torch import Tensor

from exptrain.data.images.pixels import channel_moments
from exptrain.data.images.transformed import Transformed
from exptrain.data.images.transforms import Pipelines
from exptrain.data.loading.generators import generators_of
from exptrain.errors import ConfigError


def check_transforms(sets: list[Transformed], pipelines: Pipelines) -> None:
    """Refuses random steps in `data.transforms`, and steps that give images of different shapes."""
    first = sets[0]
    generators = generators_of(first.steps).values()
    before = [generator.state() for generator in generators]
    shape = list(first.pixels(0).shape)
    if before != [generator.state() for generator in generators]:
        raise ConfigError(
            "data.transforms also applies to validation and testing. Move random steps to data.augment, or to "
            "data.train_transforms."
        )
    checks = [(images, "data.transforms") for images in sets if not images.store.size]
    if pipelines.training is not None:
        trained = replace(first, steps=pipelines.training)
        checks.append((trained, pipelines.training_key))
        is_own = pipelines.training_key == "data.train_transforms"
        if is_own and (trained.pixels(0).dtype == torch.uint8) != (first.pixels(0).dtype == torch.uint8):
            raise ConfigError(
                "Only one of data.train_transforms and data.transforms ends in floating point, so their values "
                "would differ in scale. End both in ToTensor, or neither."
            )
    for images, key in checks:
        for row in range(1 if images.store.size else len(images)):
            if (other := list(images.pixels(row).shape)) != shape:
                raise ConfigError(
                    f"With {key}, {images.store.name(row)} gets the shape {other}, but {first.store.name(0)} is "
                    f"scored at {shape}. Set data.size, or end data.transforms with a step such as CenterCrop."
                )


def fitted_moments(images: Transformed, rows: Tensor, notes: list[str]) -> tuple[Tensor, Tensor]:
    first = images.pixels(int(rows[0]))
    if first.dtype != torch.uint8:
        notes.append("data.transforms ends in floating point, so its values are not standardised.")
        return images.moments
    batches = rows.split(max(2**22 // first.numel(), 1))
    if images.steps or images.store.on_demand:
        return channel_moments(torch.stack([*map(images.pixels, some.tolist())]) for some in batches)
    return channel_moments(images.store.stacked()[some] for some in batches)

"""Checks the transforms on the images, and measures the channels that they give."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from exptrain.data.images.files import BRIGHTEST, as_tensor, has_16_bits, load
from exptrain.data.images.pixels import channel_moments
from exptrain.data.images.transformed import Transformed
from exptrain.data.images.transforms import PIXEL_TYPES, Pipelines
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


def fitted_white(files: list[Path], *, can_keep_counts: bool, notes: list[str]) -> int | None:
    """For `load`. Cameras seldom fill their 16 bits, so taking the upper 8 would leave little or nothing."""
    if not all(map(has_16_bits, files)):
        return BRIGHTEST
    if can_keep_counts:
        notes.append("The images have 16 bits, and keep their counts until they are standardised.")
        return None
    white = max(255, *(int(as_tensor(load(file, 1, white=None)).max()) for file in files))
    notes.append(f"Transforms and colours need 8 bits, so the images' counts from 0 to {white:,} become 0 to 255.")
    return white


def fitted_moments(images: Transformed, rows: Tensor, notes: list[str]) -> tuple[Tensor, Tensor]:
    first = images.pixels(int(rows[0]))
    if first.dtype not in PIXEL_TYPES:
        notes.append("data.transforms ends in floating point, so its values are not standardised.")
        return images.moments
    batches = rows.split(max(2**22 // first.numel(), 1))
    if images.steps or images.store.on_demand:
        return channel_moments(torch.stack([*map(images.pixels, some.tolist())]) for some in batches)
    return channel_moments(images.store.stacked()[some] for some in batches)

"""torchvision's random flips and crops, applied to a whole batch. Each image gets the draws that it would get alone."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_FLIPPED_DIMENSIONS = {"RandomHorizontalFlip": -1, "RandomVerticalFlip": -2}


def can_batch(step: Any) -> bool:
    if not type(step).__module__.startswith("torchvision.transforms.v2."):
        return False
    if type(step).__name__ == "RandomCrop":
        return bool(step.fill == 0 and step.padding_mode == "constant" and not step.pad_if_needed)
    return type(step).__name__ in _FLIPPED_DIMENSIONS


def augmented(images: Tensor, steps: list[Any], seeds: list[int]) -> Tensor:
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    for step in steps:
        if dimension := _FLIPPED_DIMENSIONS.get(type(step).__name__):
            chosen = torch.cat([torch.rand(1, generator=generator) for generator in generators]) < step.p
            images = torch.where(chosen.view(-1, 1, 1, 1), images.flip(dimension), images)
        else:
            images = _cropped(functional.pad(images, step.padding or (0, 0)), step.size, generators)
    return images


def _cropped(images: Tensor, size: tuple[int, int], generators: list[torch.Generator]) -> Tensor:
    windows = images.unfold(2, size[0], 1).unfold(3, size[1], 1)
    tops, lefts = (
        [int(torch.randint(places, (), generator=generator)) if places > 1 else 0 for generator in generators]
        for places in windows.shape[2:4]
    )
    return windows[torch.arange(len(images)), :, tops, lefts]

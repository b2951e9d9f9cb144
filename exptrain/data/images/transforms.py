"""From a decoded image to what the model takes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from exptrain.config import targets
from exptrain.data.images.files import as_tensor
from exptrain.errors import ConfigError

Steps = list[Any] | Callable[..., Any] | str | None
"""As the config gives them: one step or a list, each built from a `_target_`, or the name of a class."""
Transform = Callable[[Any], Any]
PIXEL_TYPES = (torch.uint8, torch.int32)
"""Images of 16 bits are held in the second."""


@dataclass(frozen=True)
class Pipelines:
    """The steps for validation, testing and predicting, and those for training if they differ."""

    evaluation: list[Transform]
    training: list[Transform] | None
    training_key: str

    @classmethod
    def of(cls, augment: Steps, transforms: Steps, train_transforms: Steps) -> "Pipelines":
        first, evaluation = built(augment, "data.augment"), built(transforms, "data.transforms")
        if train_transforms is None:
            return cls(evaluation, first + evaluation if first else None, "data.augment")
        return cls(evaluation, first + built(train_transforms, "data.train_transforms"), "data.train_transforms")


def built(steps: Steps, key: str) -> list[Transform]:
    listed = [] if steps is None else steps if isinstance(steps, list) else [steps]
    return [_step(step, f"{key}.{index}") for index, step in enumerate(listed)]


def _step(step: Any, key: str) -> Transform:
    if isinstance(step, str):
        step = {step: {}}
    if isinstance(step, dict) and len(step) == 1:
        [(name, arguments)] = step.items()
        target = name if "." in name else f"torchvision.transforms.v2.{name}"
        step = targets.build(
            {"_target_": target} | (arguments if isinstance(arguments, dict) else {"_args_": [arguments]}), key
        )
    if not callable(step):
        raise ConfigError(f"{key}={step} is no transform. Write RandomHorizontalFlip, or {{RandomCrop:{{size:32}}}}.")
    return step  # type: ignore[no-any-return]


def transformed(image: Image.Image, steps: Sequence[Transform], file: Path | str) -> Tensor:
    value: Any = image
    for step in steps:
        try:
            value = step(value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise ConfigError(f"{step} failed on {file} ({error}). Check data.augment and data.transforms.") from error
    value = as_tensor(value) if isinstance(value, Image.Image) else value
    if not isinstance(value, Tensor) or value.ndim != 3:
        raise ConfigError("data.transforms must end in one image, or one tensor of shape (channels, height, width).")
    return value.as_subclass(Tensor)


def standardised(image: Tensor, mean: Tensor, deviation: Tensor) -> Tensor:
    """Transforms that end in floating point, as ToTensor and Normalize do, have chosen their own scale."""
    if image.dtype not in PIXEL_TYPES:
        return image
    return image.float().sub_(mean.view(-1, 1, 1)).div_(deviation.view(-1, 1, 1))

"""What `run.save` takes, as the bytes of a file."""

import io
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from exptrain.data.loading.nested import map_leaves
from exptrain.errors import TrainingError
from exptrain.system.files import as_json


def encode(name: str, thing: Any) -> tuple[str, bytes]:
    """Also returns the file's extension."""
    if isinstance(thing, str):
        return "txt", thing.encode(errors="backslashreplace")
    if isinstance(thing, Mapping):
        plain = map_leaves(dict(thing), lambda item: item.tolist() if hasattr(item, "tolist") else item)
        return "json", f"{as_json(plain, indent=2)}\n".encode()
    stream = io.BytesIO()
    if hasattr(thing, "savefig"):
        thing.savefig(stream, format="png")
    elif isinstance(thing, Tensor | np.ndarray):
        _save_images(name, torch.as_tensor(thing).detach().cpu(), stream)
    else:
        raise TrainingError(
            f"run.save({name!r}, …) takes an image tensor, a batch of them, a matplotlib figure, a text or a dict, "
            f"but got a {type(thing).__name__}. Other files may be written into run.dir"
        )
    return "png", stream.getvalue()


def _save_images(name: str, images: Tensor, stream: io.BytesIO) -> None:
    """Values from 0 to 1 and bytes are kept as they are. Any other range is stretched to that."""
    from torchvision.utils import save_image

    shape = list(images.shape)
    if images.ndim == 3 and len(images) not in (1, 3):
        images = images.permute(2, 0, 1) if shape[2] in (1, 3) else images[:, None]
    if images.ndim == 4 and shape[1:2] not in ([1], [3]) and images.shape[3] in (1, 3):
        images = images.permute(0, 3, 1, 2)
    if not images.numel() or images.ndim not in (2, 3, 4) or (images.ndim == 4 and images.shape[1] not in (1, 3)):
        raise TrainingError(f"run.save({name!r}, …) got a tensor of shape {shape}. Images have 1 or 3 channels")
    images = images / 255 if images.dtype == torch.uint8 else images.float().nan_to_num(0, 1, 0)
    columns = math.ceil(math.sqrt(len(images))) if images.ndim == 4 else 1
    save_image(images, stream, "png", nrow=columns, normalize=bool(images.min() < 0 or images.max() > 1))

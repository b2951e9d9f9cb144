"""A model's weights as a plain state dict, and as bytes."""

import copy
import io
from typing import Any

import torch
from torch import Tensor, nn

from exptrain.training.device import CPU, moved

Weights = dict[str, Any]


def snapshot(model: nn.Module) -> Weights:
    """A compact copy on the CPU. Saving a view would save all the shared memory behind it."""
    weights = model.state_dict()
    for name, value in weights.items():
        if isinstance(value, Tensor) and not value.is_sparse:
            weights[name] = value.cpu().clone(memory_format=torch.contiguous_format)
        else:
            weights[name] = moved(copy.deepcopy(value), CPU)
    return weights


def as_bytes(value: Any) -> bytes:
    stream = io.BytesIO()
    torch.save(value, stream)
    return stream.getvalue()

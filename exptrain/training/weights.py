"""A model's weights as a plain state dict, and as bytes."""

import copy
import io
from typing import Any

import torch
from torch import Tensor, nn

Weights = dict[str, Any]


def snapshot(model: nn.Module) -> Weights:
    """A compact copy. Saving a view would save all the shared memory behind it."""
    weights = model.state_dict()
    for name, value in weights.items():
        is_dense = isinstance(value, Tensor) and not value.is_sparse
        weights[name] = value.clone(memory_format=torch.contiguous_format) if is_dense else copy.deepcopy(value)
    return weights


def as_bytes(value: Any) -> bytes:
    stream = io.BytesIO()
    torch.save(value, stream)
    return stream.getvalue()

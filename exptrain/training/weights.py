"""A model's weights as a plain state dict, and as bytes."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from exptrain.data.loading.nested import map_leaves
from exptrain.training import storable
from exptrain.training.device import CPU, moved

Weights = dict[str, Any]


def snapshot(model: nn.Module) -> Weights:
    """A compact copy on the CPU. Saving a view would save all the shared memory behind it."""
    weights = model.state_dict()
    for name, value in weights.items():
        if isinstance(value, Tensor) and not value.is_sparse:
            weights[name] = value.cpu().clone(memory_format=torch.contiguous_format)
        else:  # With a number of numpy's in it, the file would not load with `weights_only=True`.
            plain = map_leaves(copy.deepcopy(value), lambda item: item.item() if isinstance(item, np.generic) else item)
            weights[name] = moved(plain, CPU)
    return weights


def as_file(weights: Weights) -> bytes:
    return storable.to_bytes(weights, plain=True)

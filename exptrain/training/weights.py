"""A model's weights as a plain state dict, and as bytes."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import prune

from exptrain.data.loading.nested import map_leaves
from exptrain.training import storable
from exptrain.training.device import CPU, moved

Weights = dict[str, Any]
PRUNED = ("_orig", "_mask")
"""`torch.nn.utils.prune` turns a weight into two tensors with these endings."""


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


def load_into(model: nn.Module, weights: Weights, *, from_earlier: bool = False) -> None:
    """Follows pruning. Weights `from_earlier` in the run lack what the model has gained since, which it then keeps."""
    now, weights = model.state_dict(), copy.copy(weights)
    for name in {key.removesuffix("_mask") for key in (*now, *weights) if key.endswith("_mask")}:
        path, _, key = name.rpartition(".")
        if name in now and f"{name}_orig" in weights:
            prune.identity(model.get_submodule(path), key)
        elif name in weights and f"{name}_orig" in now:
            weights[f"{name}_mask"], weights[f"{name}_orig"] = torch.ones_like(weights[name]), weights.pop(name)
    weights.update({key: value for key, value in now.items() if from_earlier and key not in weights})
    model.load_state_dict(weights)


def as_file(weights: Weights) -> bytes:
    return storable.to_bytes(weights, plain=True)

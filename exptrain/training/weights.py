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
from exptrain.training.state.tensors import is_plain_tensor

Weights = dict[str, Any]
PRUNED = ("_orig", "_mask")
"""`torch.nn.utils.prune` turns a weight into two tensors with these endings."""
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def snapshot(model: nn.Module, *, in_place: bool = False, overwriting: Weights | None = None) -> Weights:
    """A compact copy on the CPU, with tied weights held once.

    One `in_place` is good only until the model changes. One `overwriting` an earlier copy takes over its memory.
    """
    weights, made, taken = model.state_dict(), dict[Any, Tensor](), set[int]()

    def compact(tensor: Tensor, room: Any) -> Tensor:
        is_compact = tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
        if in_place and is_compact and tensor.data_ptr() not in taken:  # torch cannot save one address as two types.
            return storable.without_surroundings(tensor)
        if _has_same_form(room, tensor) and room.data_ptr() not in taken:
            return room.copy_(tensor)  # type: ignore[no-any-return]
        return tensor.to(CPU, memory_format=torch.contiguous_format, copy=True)

    for name, value in weights.items():
        if is_plain_tensor(value):
            if (key := (value.data_ptr(), value.shape, value.stride(), value.dtype)) not in made:
                made[key] = compact(value.detach(), (overwriting or {}).get(name))
                taken.add(made[key].data_ptr())
            weights[name] = made[key]
        elif isinstance(value, Tensor) and not value.is_sparse:
            weights[name] = value.cpu().clone(memory_format=torch.contiguous_format)
        else:  # With a number of numpy's in it, the file would not load with `weights_only=True`.
            plain = map_leaves(copy.deepcopy(value), lambda item: item.item() if isinstance(item, np.generic) else item)
            weights[name] = moved(plain, CPU)
    return weights


def sharing_with(weights: Weights, *others: Weights) -> Weights:
    """The same values, with each tensor taken from `others` where they have its bits, so that a file holds it once."""
    shared = copy.copy(weights)
    for name, value in weights.items():
        shared[name] = next((other[name] for other in others if _has_same_bits(other.get(name), value)), value)
    return shared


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


def _has_same_form(one: Any, other: Any) -> bool:
    return is_plain_tensor(one) and is_plain_tensor(other) and (one.dtype, one.shape) == (other.dtype, other.shape)


def _has_same_bits(one: Any, other: Any) -> bool:
    if not _has_same_form(one, other) or one.stride() != other.stride():
        return False
    integers = _INTEGERS.get(one.element_size(), torch.int64)
    return torch.equal(one.reshape(-1).view(integers), other.reshape(-1).view(integers))

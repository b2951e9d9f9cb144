"""How far two saved state dicts are apart."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from exptrain.training import storable


def with_average(weights: Mapping[str, Any], average: Mapping[str, Tensor]) -> bytes:
    """One saved state dict of all that is compared. `average` is that of `trainer.ema`."""
    return storable.to_bytes({**weights, **{f"The average of {name}": tensor for name, tensor in average.items()}})


def differences(ours: bytes, theirs: bytes) -> dict[str, float]:
    """The largest difference in each entry, in the model's order. It is relative where a value is above 1."""
    first, second = (storable.from_bytes(content) for content in (ours, theirs))
    return {name: _distance(first.get(name), second.get(name)) for name in second | first}


def beyond(found: dict[str, float], bound: float) -> list[str]:
    return [name for name, distance in found.items() if distance > bound]


def _distance(ours: Any, theirs: Any) -> float:
    """`get_extra_state` may put anything into a state dict."""
    ours, theirs = (value.tolist() if isinstance(value, np.ndarray) else value for value in (ours, theirs))
    if isinstance(ours, Mapping) and isinstance(theirs, Mapping):
        return max((_distance(ours.get(key), theirs.get(key)) for key in {*ours, *theirs}), default=0.0)
    if isinstance(ours, list | tuple) and isinstance(theirs, list | tuple) and len(ours) == len(theirs):
        return max(map(_distance, ours, theirs), default=0.0)
    if not isinstance(ours, Tensor | float) or not isinstance(theirs, Tensor | float):
        return 0.0 if type(ours) is type(theirs) and ours == theirs else math.inf
    ours, theirs = _numbers(ours), _numbers(theirs)
    if ours.shape != theirs.shape:
        return math.inf
    differs = (ours != theirs) & ~(ours.isnan() & theirs.isnan())
    distances = ((ours - theirs).abs() / theirs.abs().clamp(min=1))[differs]
    return distances.nan_to_num(math.inf, math.inf).max().item() if len(distances) else 0.0


def _numbers(value: Tensor | float) -> Tensor:
    if not isinstance(value, Tensor):
        return torch.tensor(value, dtype=torch.float64)
    dense = value.dequantize() if value.is_quantized else value.to_dense()
    return dense.to(torch.promote_types(dense.dtype, torch.float64))

"""Eager code refuses some values that Inductor's versions of the same functions would compute with in silence."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode


class RangeChecks(TorchFunctionMode):
    """While a program is traced. One that fails such a check leaves the step to eager code, which has the words."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func is functional.one_hot:
            _require(result.sum(-1) == 1)
        elif func is functional.binary_cross_entropy:
            for probabilities in args[:2]:
                _require((probabilities >= 0) & (probabilities <= 1))
        return result


def _require(holds: Tensor) -> None:
    torch._assert_async(holds.all(), "a value is out of range")

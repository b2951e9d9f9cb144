"""Optimizers that compute the loss several times in a step, such as L-BFGS and SAM, and so take a closure."""

import contextlib
import enum
from collections.abc import Callable

import torch
from torch import Tensor

from exptrain.config.targets import parameters_of
from exptrain.training.optim.optimization import Optimization


class Closure(enum.Enum):
    CALLED_FIRST = enum.auto()
    """The optimizer calls it before it does anything else, as L-BFGS does."""
    AFTER_GRADIENTS = enum.auto()
    """The optimizer wants gradients to be there already, and calls it at other weights, as SAM does."""


def try_step(optimization: Optimization, backward: Callable[[], Tensor]) -> Closure | None:
    """Takes a step, without a closure if the optimizer allows that, and returns what it needed."""
    closure = parameters_of(optimization.optimizer.step).get("closure")
    backward()
    if closure is None:
        optimization.step()
        return None
    if closure.default is not closure.empty:
        with contextlib.suppress(Exception):  # If the closure is not what it lacks, it raises again below.
            optimization.step()
            return None
    before, has_moved = _sums(optimization), []

    def gradients() -> Tensor:
        has_moved.append(_sums(optimization) != before)
        with torch.enable_grad():
            return backward()

    optimization.step_with(gradients)
    return Closure.AFTER_GRADIENTS if any(has_moved[:1]) else Closure.CALLED_FIRST


def _sums(optimization: Optimization) -> list[float]:
    return [tensor.detach().double().abs().sum().item() for tensor in optimization.tensors.values()]

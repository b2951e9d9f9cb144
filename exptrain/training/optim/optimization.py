"""An optimizer with its schedule, over named tensors."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from exptrain.training.device import CPU, moved
from exptrain.training.optim.param_groups import OptimizerFactory
from exptrain.training.optim.schedule import SCHEDULED, Schedule, ScheduleFactory
from exptrain.training.speedups.optimizer import DirectStep, without_dynamo
from exptrain.training.step import update_weights

OptimizerState = dict[str, Any]
"""`state_dict`: the optimizer's own. `names`: the parameter behind each of the numbers in it."""

_OF_THIS_PROCESS = ("params", "fused", "foreach")
_OF_THE_SCHEDULE = (*SCHEDULED, "initial_lr", "max_lr", "min_lr")


class Optimization:
    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        frozen: Mapping[str, Tensor],
        factory: OptimizerFactory,
        schedules: ScheduleFactory | None = None,
    ) -> None:
        """One of the `frozen` tensors joins the optimizer when it first has a gradient."""
        self.tensors, self.frozen, self.factory = dict(tensors), dict(frozen), factory
        self.on_unfreezing: Callable[[str], None] = lambda name: None
        self._quickly = without_dynamo if factory.speedups else contextlib.nullcontext
        with self._quickly():
            self.optimizer = factory.build(self.tensors)
        self.schedule = Schedule(self.optimizer, factory.group_names, schedules)
        self.call_step = DirectStep(self.optimizer) if factory.speedups else lambda: self.optimizer.step()

    def step(self, factor: float = 1.0) -> None:
        """Steps on `factor` times the tensors' gradients."""
        self._unfreeze([name for name, tensor in self.frozen.items() if tensor.grad is not None])
        update_weights(self.tensors.values(), self.call_step, factor, self.factory.clip_norm)

    def fresh(self) -> "Optimization":
        """A new optimizer over the same tensors, without a schedule of its own."""
        fresh = Optimization(self.tensors, self.frozen, self.factory)
        fresh.on_unfreezing = self.on_unfreezing
        return fresh

    def add(self, named: Mapping[str, Tensor]) -> None:
        """Into the groups that there are, so that the schedule goes on as it is."""
        with self._quickly():
            other = self.factory.build(named)
        for group, more in zip(self.optimizer.param_groups, other.param_groups, strict=False):
            group["params"] += more["params"]
        self.optimizer.state.update({tensor: other.state[tensor] for tensor in named.values() if tensor in other.state})
        self.tensors |= named

    def state(self) -> OptimizerState:
        """On the CPU, wherever the tensors are."""
        with self._quickly():
            return {"state_dict": moved(self.optimizer.state_dict(), CPU), "names": self._names()}

    def load(self, state: OptimizerState) -> None:
        self._unfreeze(name for name in state.get("names", ()) if name in self.frozen)
        # The schedule is replayed, not loaded, so that it follows a run that has been made longer.
        ours = _OF_THIS_PROCESS + _OF_THE_SCHEDULE * self.schedule.is_active
        kept = [{key: group[key] for key in ours if key in group} for group in self.optimizer.param_groups]
        if "state_dict" in state:
            with self._quickly():
                self.optimizer.load_state_dict(copy.deepcopy(state["state_dict"]))
        for group, saved in zip(self.optimizer.param_groups, state.get("groups", ()), strict=False):
            group.update(saved)
        for group, values in zip(self.optimizer.param_groups, kept, strict=True):
            group.update(values)
        by_name = state_by_name(state)
        for name, tensor in ((name, tensor) for name, tensor in self.tensors.items() if name in by_name):
            self._load_exactly(tensor, by_name[name], replace="state_dict" not in state)

    def _unfreeze(self, names: Iterable[str]) -> None:
        for name in names:
            self.on_unfreezing(name)
            self.add({name: self.frozen.pop(name)})

    def _names(self) -> list[str]:
        names = {tensor: name for name, tensor in self.tensors.items()}
        return [names.get(tensor, "") for group in self.optimizer.param_groups for tensor in group["params"]]

    def _load_exactly(self, tensor: Tensor, saved: dict[str, Any], *, replace: bool) -> None:
        """`load_state_dict` casts all state to the parameter's type, garbles text, and ignores the memory format."""
        state, defaults = self.optimizer.state[tensor], self.optimizer.defaults
        for key, value in saved.items():
            if not replace and not (isinstance(value, Tensor | str) and type(state.get(key)) is type(value)):
                continue
            if key == "step" and not (defaults.get("fused") or defaults.get("capturable")):
                state[key] = copy.deepcopy(value)  # It lies on the CPU, unless a kernel reads it.
            elif isinstance(value, Tensor) and value.shape == tensor.shape and not value.is_sparse:
                state[key] = torch.empty_like(tensor, dtype=value.dtype).copy_(value)
            else:
                state[key] = moved(copy.deepcopy(value), tensor.device)


def state_by_name(state: OptimizerState) -> dict[str, dict[str, Any]]:
    """Each parameter's state. Empty if the optimizer's `state_dict` has a form of its own."""
    if "tensors" in state:  # Checkpoints of format 1, and the joined slices of speedups/sliced.py.
        return state["tensors"]  # type: ignore[no-any-return]
    by_number = state["state_dict"].get("state", {})
    return {name: by_number[n] for n, name in enumerate(state["names"]) if isinstance(by_number.get(n), dict)}

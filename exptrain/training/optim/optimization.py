"""An optimizer with its schedule, over named tensors."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from exptrain.training.device import CPU, moved
from exptrain.training.optim.param_groups import OptimizerFactory
from exptrain.training.optim.schedule import SCHEDULED, Schedule, ScheduleFactory
from exptrain.training.speedups.optimizer import DirectStep, without_dynamo
from exptrain.training.torch_internals import writes_to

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
        self.clears_gradients = True
        self._schedule_length = schedules and schedules.length
        self.on_unfreezing: Callable[[str], None] = lambda name: None
        self._quickly = without_dynamo if factory.speedups else contextlib.nullcontext
        with self._quickly():
            self.optimizer = factory.build(self.tensors)
        self.schedule = Schedule(self.optimizer, factory.group_names, schedules)
        self.call_step = DirectStep(self.optimizer) if factory.speedups else lambda: self.optimizer.step()

    def step(self, factor: float = 1.0) -> None:
        """Steps on `factor` times the tensors' gradients."""
        self.scale_and_clip(factor)
        with torch.no_grad():
            self.call_step()
        self._clear_gradients()

    def unchanging(self) -> contextlib.AbstractContextManager[None]:
        """For steps between which only the scheduler touches the optimizer, and the gradients keep their memory."""
        return self.call_step.unchanging() if isinstance(self.call_step, DirectStep) else contextlib.nullcontext()

    def step_with(self, closure: Callable[[], Tensor]) -> None:
        """The closure computes the gradients, and calls `scale_and_clip`."""
        self.optimizer.step(closure)  # type: ignore[arg-type]
        self._clear_gradients()

    def scale_and_clip(self, factor: float) -> None:
        if self.frozen:
            self._unfreeze([name for name, tensor in self.frozen.items() if tensor.grad is not None])
        for tensor in self.tensors.values() if factor != 1.0 else ():
            if tensor.grad is not None:
                tensor.grad.mul_(factor)
        if self.factory.clip_norm:
            torch.nn.utils.clip_grad_norm_(list(self.tensors.values()), self.factory.clip_norm)

    def adopt_new_parameters(self, model: nn.Module) -> None:
        """Those that a hook has made and given to the optimizer, so that they are clipped and cleared too."""
        if "" in self._names():
            held = {tensor for group in self.optimizer.param_groups for tensor in group["params"]}
            known = {*self.tensors.values(), *self.frozen.values()}
            self.tensors |= {name: tensor for name, tensor in model.named_parameters() if tensor in held - known}

    def signature(self) -> Any:
        """Differs once anything has changed the optimizer's groups or its state."""
        groups = [
            {key: len(v) if key == "params" else repr(v) for key, v in g.items()} for g in self.optimizer.param_groups
        ]
        values = (
            value for state in self.optimizer.state.values() if isinstance(state, dict) for value in state.values()
        )
        return groups, [(id(value), writes_to(value)) for value in values]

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
            state: OptimizerState = {"state_dict": self.optimizer.state_dict(), "names": self._names()}
        state["sizes"] = [len(group["params"]) for group in self.optimizer.param_groups]
        state["inner"] = {
            key: {n: dict(inner.state[t]) for n, t in self.tensors.items() if t in inner.state}
            for key, inner in self._inner().items()
        }
        return moved(state | {"schedule_length": self._schedule_length}, CPU)  # type: ignore[no-any-return]

    def load(self, state: OptimizerState) -> None:
        known = self.tensors.keys() | self.frozen.keys()  # A weight that was pruned has got another name.
        names = [f"{name}_orig" if f"{name}_orig" in known else name for name in state.get("names", [])]
        state = state | {"names": names}
        self._regroup(names, state.get("sizes", []))
        # In a run that has been made longer, the schedule that was replayed counts.
        is_replayed = self.schedule.is_active and state.get("schedule_length") != self._schedule_length
        ours, groups = _OF_THIS_PROCESS + _OF_THE_SCHEDULE * is_replayed, self.optimizer.param_groups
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
        for key, inner in self._inner().items():
            saved = state.get("inner", {}).get(key, {})
            inner.state.update(
                {self.tensors[n]: moved(copy.deepcopy(v), self.tensors[n].device) for n, v in saved.items()}
            )
            if inner.param_groups is groups:
                inner.param_groups = self.optimizer.param_groups

    def _inner(self) -> dict[str, Any]:
        """The optimizers that this one wraps, as SAM does. Its `state_dict` may leave them out."""
        return {key: value for key, value in vars(self.optimizer).items() if isinstance(value, torch.optim.Optimizer)}

    def _clear_gradients(self) -> None:
        for tensor in self.tensors.values() if self.clears_gradients else ():
            tensor.grad = None

    def _regroup(self, names: list[str], sizes: list[int]) -> None:
        """Adds the parameters, and the groups, that the saved optimizer had gained."""
        starts = list(itertools.accumulate(sizes, initial=0))
        for start, end in list(itertools.pairwise(starts))[len(self.optimizer.param_groups) :]:
            self.optimizer.add_param_group(
                {"params": [(self.frozen | self.tensors)[name] for name in names[start:end]]}
            )
        self._unfreeze([name for name in names if name in self.frozen])
        place = {self.tensors[name]: number for number, name in enumerate(names) if name in self.tensors}
        for group in self.optimizer.param_groups:
            group["params"].sort(key=lambda tensor: place.get(tensor, len(names)))
        if isinstance(self.call_step, DirectStep):
            self.call_step.forget_layout()

    def _unfreeze(self, names: Iterable[str]) -> None:
        for name in names:
            self.on_unfreezing(name)
            is_held, tensor = name in self._names(), self.frozen.pop(name)  # A hook may have added it.
            self.tensors.update({name: tensor}) if is_held else self.add({name: tensor})

    def _names(self) -> list[str]:
        names = {tensor: name for name, tensor in (self.frozen | self.tensors).items()}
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

"""An optimizer with its schedule, over named tensors."""

import contextlib
import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from exptrain.training.device import CPU, moved
from exptrain.training.optim.param_groups import OptimizerFactory
from exptrain.training.optim.schedule import SCHEDULED, Schedule, ScheduleFactory
from exptrain.training.speedups.optimizer import DirectStep, without_dynamo
from exptrain.training.step import update

OptimizerState = dict[str, Any]
"""`state_dict`: the optimizer's own. `names`: the parameter behind each of the numbers in it."""

_OF_THIS_PROCESS = ("params", "fused", "foreach")
_OF_THE_SCHEDULE = (*SCHEDULED, "initial_lr", "max_lr", "min_lr")


class Optimization:
    def __init__(
        self, tensors: Mapping[str, Tensor], factory: OptimizerFactory, schedules: ScheduleFactory | None = None
    ) -> None:
        self.tensors, self.factory = dict(tensors), factory
        self._quickly = without_dynamo if factory.speedups else contextlib.nullcontext
        with self._quickly():
            self.optimizer = factory.build(self.tensors)
        self.schedule = Schedule(self.optimizer, factory.group_names, schedules)
        self._step = DirectStep(self.optimizer) if factory.speedups else lambda: self.optimizer.step()

    def step(self, factor: float = 1.0) -> None:
        """Steps on `factor` times the tensors' gradients."""
        update(self.tensors.values(), self._step, factor, self.factory.clip_norm)

    def fresh(self) -> "Optimization":
        """A new optimizer over the same tensors, without a schedule of its own."""
        return Optimization(self.tensors, self.factory)

    def state(self) -> OptimizerState:
        """On the CPU, wherever the tensors are."""
        with self._quickly():
            return {"state_dict": moved(self.optimizer.state_dict(), CPU), "names": self._names()}

    def load(self, state: OptimizerState) -> None:
        by_name, saved = state_by_name(state), copy.copy(state.get("state_dict", {"state": {}}))
        if by_name is not None:
            further = {key: value for key, value in saved["state"].items() if not isinstance(key, int)}
            saved["state"] = further | {n: by_name[name] for n, name in enumerate(self._names()) if name in by_name}
            saved["param_groups"] = self._groups_with(saved.get("param_groups") or state["groups"])
        fresh = dict(self.optimizer.state)
        with self._quickly():
            self.optimizer.load_state_dict(copy.deepcopy(saved))
        for name, tensor in self.tensors.items() if by_name is not None else ():
            if name in by_name:
                self._undo_casts(tensor, by_name[name])
            elif tensor in fresh:  # Adagrad makes its state when it is built.
                self.optimizer.state[tensor] = fresh[tensor]

    def _names(self) -> list[str]:
        names = {tensor: name for name, tensor in self.tensors.items()}
        return [names.get(tensor, "") for group in self.optimizer.param_groups for tensor in group["params"]]

    def _groups_with(self, saved_groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The schedule is replayed, not loaded, so that it follows a run that has been made longer."""
        ours, groups, first = _OF_THIS_PROCESS + _OF_THE_SCHEDULE * self.schedule.is_active, [], 0
        for group, saved in zip(self.optimizer.param_groups, saved_groups, strict=True):
            numbers = list(range(first, first := first + len(group["params"])))
            groups.append(group | {k: v for k, v in saved.items() if k not in ours} | {"params": numbers})
        return groups

    def _undo_casts(self, tensor: Tensor, saved: dict[str, Any]) -> None:
        """torch casts all state to the parameter's type, which changes later steps, and ignores its memory format."""
        loaded = self.optimizer.state[tensor]
        for key, value in loaded.items():
            if isinstance(value, Tensor) and isinstance(was := saved.get(key), Tensor) and not value.is_sparse:
                like = tensor if value.shape == tensor.shape and key != "step" else value
                if value.dtype != was.dtype or value.stride() != like.stride():
                    loaded[key] = torch.empty_like(like, dtype=was.dtype).copy_(was)
            elif isinstance(saved.get(key), str):
                loaded[key] = saved[key]


def state_by_name(state: OptimizerState) -> dict[str, dict[str, Any]] | None:
    """Each parameter's state, unless the optimizer's `state_dict` has a form of its own."""
    if "tensors" in state:  # Checkpoints of format 1, and the joined slices of speedups/sliced.py.
        return state["tensors"]  # type: ignore[no-any-return]
    saved, names = state["state_dict"], state["names"]
    if not {"state", "param_groups"} <= saved.keys() or not all(names):
        return None
    numbers = [key for key in saved["state"] if isinstance(key, int)]
    return {names[n]: saved["state"][n] for n in numbers} if all(n < len(names) for n in numbers) else None

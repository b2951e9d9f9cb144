"""The user's hooks. They run on rank 0 only, and the strategy gives the other ranks what they changed."""

import contextlib
import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from exptrain import seeds
from exptrain.errors import TrainingError
from exptrain.storage.events import File, Metrics, safe_name
from exptrain.training import artifacts
from exptrain.training.evaluation import in_evaluation_mode
from exptrain.training.progress import Progress
from exptrain.training.state.data_changes import DataChanges
from exptrain.training.worker import Worker

_OF_EVERY_ROW = ("step", "epoch", "time")


@dataclass
class Run:
    """What a hook is called with."""

    model: nn.Module
    optimizers: dict[str, Optimizer]
    """By phase."""
    step: int
    """The steps taken so far."""
    epoch: int
    """From 1."""
    metrics: dict[str, float]
    """The latest value of each metric."""
    dir: Path
    _send: Callable[[Any], None]
    _is_stopped: bool = False

    @property
    def optimizer(self) -> Optimizer:
        """With several phases, that of the first."""
        return next(iter(self.optimizers.values()))

    def log(self, name: str, number: Any) -> None:
        if name in _OF_EVERY_ROW or not re.fullmatch(r"[\w -]+([/.][\w -]+)*", name) or len(name) > 250:
            raise TrainingError(
                f"run.log cannot take the name {name!r}. Use letters, digits, spaces and _-./, "
                f"and none of {', '.join(_OF_EVERY_ROW)}"
            )
        self.metrics[name] = float(number.item() if hasattr(number, "item") else number)
        self._send(Metrics(self.step, self.epoch, {name: self.metrics[name]}))

    def save(self, name: str, thing: Any) -> None:
        extension, content = artifacts.encode(name, thing)
        self._send(
            File(f"artifacts/{safe_name(name.removesuffix(f'.{extension}'))}-{self.step:09}.{extension}", content)
        )

    def stop(self) -> None:
        self._is_stopped = True


class Hooks:
    """All ranks call each method together."""

    def __init__(
        self,
        worker: Worker,
        progress: Progress,
        optimizers: Mapping[str, Optimizer],
        on_rank_0: Callable[[Callable[[], None]], None],
        folder: Path,
        logged: dict[str, float],
    ) -> None:
        """`logged` is kept up to date with each metric's last value."""
        self._logged = logged
        self._worker, self._progress, self._on_rank_0 = worker, progress, on_rank_0
        self._hooks, self._data = worker.job.hooks, DataChanges(worker)
        self._run = Run(worker.job.model, dict(optimizers), 0, 0, {}, folder, worker.send)

    def has(self, key: str) -> bool:
        return bool(self._hooks.get(key))

    def call(self, key: str, unlogged: Mapping[str, float] = {}) -> None:
        if self.has(key):
            self._run.metrics |= self._logged | dict(unlogged)
            self._on_rank_0(functools.partial(self._call, key))
            self._data.share()
            if self._worker.world.any(self._run._is_stopped):
                self._progress.stopped_by = "hook"

    def state_dict(self) -> dict[str, Any]:
        stopped_in = self._progress.length.steps if self._progress.stopped_by == "hook" else None
        states = {name: hook.state_dict() for name, hook in stateful(self._hooks).items()}
        return {
            "states": states,
            "metrics": self._run.metrics | self._logged,
            "data": self._data.so_far,
            "stopped_in_run_of": stopped_in,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._run.metrics = dict(state["metrics"])
        self._data.apply(state.get("data", {}))
        for name, hook in stateful(self._hooks).items():
            if name in state["states"]:
                hook.load_state_dict(state["states"][name])
        if state["stopped_in_run_of"] == self._progress.length.steps:  # A run that was made longer goes on.
            self._progress.stopped_by = "hook"

    def _call(self, key: str) -> None:
        run, progress = self._run, self._progress
        run.step, run.epoch = progress.step, progress.epoch + (key == "before_epoch")
        seeds.seed_everything(seeds.derive(key, self._worker.job.settings.seed, run.step))
        data = self._data.watch()
        with in_evaluation_mode(run.model) if key == "after_validation" else contextlib.nullcontext():
            for hook in self._hooks[key]:
                hook(run)
                self._worker.world.pulse.beat()
        self._data.note_changes(data)
        run.model.zero_grad()


def stateful(hooks: Mapping[str, list[Any]]) -> dict[str, Any]:
    """By key and place. A bound method stands for its object."""
    owners = {
        f"{key}.{n}": getattr(hook, "__self__", hook) for key, some in hooks.items() for n, hook in enumerate(some)
    }
    return {name: one for name, one in owners.items() if hasattr(one, "state_dict") and hasattr(one, "load_state_dict")}

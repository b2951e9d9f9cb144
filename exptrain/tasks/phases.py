"""`task.phases`, as evaluation sees it: each phase's metrics under its name, and the sum of their losses."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from exptrain.tasks.base import PAIRS, Loss, Observer, Tally, Task


class Phases(Task):
    """Training takes the `tasks` one at a time, each with its own optimizer."""

    def __init__(self, tasks: dict[str, Task]) -> None:
        self.tasks, self.sums = tasks, False
        self.criterion: Any = {name: task.criterion for name, task in tasks.items()}
        of_phases = {f"{name}/{metric}": mode for name, task in tasks.items() for metric, mode in task.modes.items()}
        self.modes = {"loss": "min"} | of_phases  # type: ignore[misc]

    @property
    def uses_position(self) -> bool:
        return any(task.uses_position for task in self.tasks.values())

    def move_to(self, device: torch.device) -> None:
        for task in self.tasks.values():
            task.move_to(device)

    def loss(self, model: nn.Module, batch: Any, count: int) -> Loss:
        losses = [task.loss(model, batch, count) for _, task in self._positioned()]
        return Loss(torch.stack([loss.value.reshape(()) for loss in losses]).sum(), losses[0].weight)

    def measure(self, model: nn.Module, batch: Any, count: int, observer: Observer | None = None) -> Tally:
        """`task.metrics` see what the last phase returns."""
        tally: Tally = {}
        for name, task in self._positioned():
            with torch.enable_grad():  # For a gradient penalty.
                of_phase = task.measure(model, batch, count, observer if name == list(self.tasks)[-1] else None)
            tally |= {f"{name}/{key}": value for key, value in of_phase.items() if key != PAIRS}
        return tally

    def metrics(self, tally: Tally) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for name, task in self.tasks.items():
            own = {key.removeprefix(f"{name}/"): value for key, value in tally.items() if key.startswith(f"{name}/")}
            metrics |= {f"{name}/{key}": value for key, value in task.metrics(own).items()}
        return {"loss": sum(metrics[f"{name}/loss"] for name in self.tasks)} | metrics

    def _positioned(self) -> Iterator[tuple[str, Task]]:
        for name, task in self.tasks.items():
            task.position = self.position
            yield name, task

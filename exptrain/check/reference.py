"""The loop that a user would write. It must call nothing of exptrain's step, or it would share its mistakes."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from exptrain.config.settings import Settings
from exptrain.tasks.base import Task
from exptrain.tasks.step import UserStep

Inputs = Iterable[Any]
"""What the model takes in one step: a whole batch, or under `loader.collate=false` its samples one by one."""


class WarmUp:
    """Raises the rates for some steps, and then builds the scheduler."""

    def __init__(self, optimizer: torch.optim.Optimizer, steps: int, build_scheduler: Callable[[], Any]) -> None:
        self._groups = [(group, group["lr"]) for group in optimizer.param_groups] if steps else []
        self._steps, self._build_scheduler, self._step = steps, build_scheduler, 0
        self.scheduler: Any = None

    def before_step(self) -> None:
        self._step += 1
        if self._step <= self._steps:
            for group, rate in self._groups:
                group["lr"] = rate * self._step / self._steps
        elif self._step == self._steps + 1:
            self.scheduler = self._build_scheduler()


def plain_loop(
    model: nn.Module,
    task: Task,
    optimizer: torch.optim.Optimizer,
    warmup: WarmUp,
    batches: Callable[[str, int], Iterable[Inputs]],
    settings: Settings,
) -> None:
    interval = settings.scheduler.interval
    for epoch in range(settings.trainer.epochs):
        model.train()
        for batch in batches("train", epoch):
            warmup.before_step()
            optimizer.zero_grad()
            loss = batch_loss(model, task, batch)
            if loss.requires_grad:
                loss.backward()  # type: ignore[no-untyped-call]
            if settings.trainer.clip_grad_norm:
                nn.utils.clip_grad_norm_(model.parameters(), settings.trainer.clip_grad_norm)
            optimizer.step()
            if warmup.scheduler and interval == "step":
                warmup.scheduler.step()

        model.eval()
        with torch.no_grad():
            validated = sum(batch_loss(model, task, batch).item() for batch in batches("val", epoch))
        if isinstance(warmup.scheduler, ReduceLROnPlateau):
            warmup.scheduler.step(validated)
        elif warmup.scheduler and interval in ("epoch", "validation"):
            warmup.scheduler.step()


def batch_loss(model: nn.Module, task: Task, batch: Inputs) -> Tensor:
    losses = [(loss, weight) for loss, weight in (_loss(model, task, one) for one in batch) if weight]
    if len(losses) == 1:
        return losses[0][0]
    total = sum(weight for _, weight in losses)
    return sum((loss if task.sums else loss * (weight / total) for loss, weight in losses), torch.zeros(()))


def _loss(model: nn.Module, task: Task, batch: Any) -> tuple[Tensor, float]:
    """With its weight beside other samples' losses. It is 0 where every target is ignored."""
    if isinstance(task, UserStep):
        result: Any = task.criterion(model, batch)
        values = result if isinstance(result, Mapping) else {"loss": result}
        return values["loss"].reshape(()), float(values.get("weight", 1))
    output = model(batch[0])
    prediction, target = task.align(output[0] if isinstance(output, tuple | list) else output, _tensor(batch[1], task))
    return task.criterion(prediction, target).reshape(()), 1 if task.sums else task.weight(target, 1)


def _tensor(target: Any, task: Task) -> Tensor:
    if isinstance(target, Tensor):
        return target
    if task.batched and isinstance(target, list | tuple) and isinstance(target[0], Tensor | list):
        return torch.stack([_tensor(column, task) for column in target], 1)  # Collating turns a list into columns.
    return torch.as_tensor(np.asarray(target))

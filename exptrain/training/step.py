"""One training step, in three parts: compute the gradients, merge them with other workers', update the weights.

This is the eager path. It calls torch as a plain training loop does, and speedups/ is tested against it.

A loss's `weight` is what its mean was taken over: the samples, the tokens, or the sum of their class weights.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from exptrain import seeds
from exptrain.errors import TrainingError
from exptrain.system.flags import Pulse
from exptrain.tasks.base import Loss, Task
from exptrain.training.feed import Batch
from exptrain.training.meter import Meter

Merge = Callable[[float], float]
"""The strategy's part: sums the gradients over the ranks. It gets this rank's loss weight, and returns the total."""


class Update(Protocol):
    """optim/optimization.py's `Optimization`: an optimizer with its schedule."""

    schedule: Any

    def step(self, factor: float = 1.0) -> None: ...


@dataclass
class Step:
    gradients: "Gradients"
    optimization: Update
    merge: Merge = lambda weight: weight
    seeds_update: bool = False

    def __call__(self, batches: Iterable[Batch], *, whole: int, step: int, stream: int = 0) -> None:
        """Trains on `batches`, which are this rank's share of a batch of `whole` samples."""
        weight = sum(self.gradients.backward(batch, whole=whole, step=step, stream=stream) for batch in batches)
        weight = self.merge(weight)
        if self.seeds_update:  # As rank 0 was seeded, so that an optimizer that draws does the same on every rank.
            seeds.seed_everything(seeds.derive("layers", self.gradients.seed, "train", step, 0))
        self.optimization.schedule.advance_to(step)
        self.optimization.step(self.gradients.correction(weight, whole))  # Calls `update`, below.


def update(tensors: Iterable[Tensor], step: Callable[[], Any], factor: float, clip_norm: float | None) -> None:
    """Scales and clips the gradients, calls the optimizer's `step`, and clears the gradients."""
    used = [tensor for tensor in tensors if tensor.grad is not None]
    if factor != 1.0:
        for tensor in used:
            tensor.grad.mul_(factor)  # type: ignore[union-attr]
    if clip_norm:
        torch.nn.utils.clip_grad_norm_(used, clip_norm)
    with torch.no_grad():
        step()
    for tensor in used:
        tensor.grad = None


@dataclass
class Gradients:
    """Forward and backward. Seeding, metering and the check for NaN stand around them."""

    model: nn.Module
    task: Task
    seed: int
    autocast: Callable[[], Any]
    meter: Meter
    pulse: Pulse
    before_backward: Callable[[Tensor, float], Tensor] | None = None
    """Gets each loss with its weight, and returns the tensor to go backward from."""

    def backward(self, batch: Batch, *, whole: int, step: int, stream: int = 0) -> float:
        """Adds the gradients of a share of a batch of `whole` samples, and returns the weight of the share's loss.

        Random layers are seeded by `step` and `stream`, which numbers a share or a client.
        """
        added = 0.0
        for content, count in batch.seeded_micro_batches(self.seed, "train", step, stream):
            loss = self.compute(content, count, whole)
            total = self.task.total(loss.value.item(), loss.weight)
            if not math.isfinite(total):
                name = "NaN" if math.isnan(total) else "infinite"
                raise TrainingError(f"the loss is {name} at step {step + 1}. Lower optimizer.lr, or check the data")
            if total and not loss.value.requires_grad:
                raise TrainingError("the loss has no gradient. Does the model detach its output, or go through numpy?")
            self.meter.add(count, total, loss.weight, loss.further)
            self.pulse.beat()
            added += loss.weight
        return added

    def compute(self, content: Any, count: int, whole: int) -> Loss:
        with self.autocast():
            loss = self.task.loss(self.model, content, count)
        if loss.weight and loss.value.requires_grad:
            value = self.before_backward(loss.value, loss.weight) if self.before_backward else loss.value
            # A mean over a share counts by its part of the batch. A loss with `reduction=sum` simply adds up.
            scale = 1.0 if self.task.sums else loss.weight / whole
            (value if scale == 1.0 else value * scale).backward()  # type: ignore[no-untyped-call]
        return loss

    def correction(self, weight: float, whole: int) -> float:
        """The factor that turns the shares' gradients into the batch's, whose total `weight` they could not know.

        It is 1 unless the loss weighs its samples, as with class weights or ignored targets.
        """
        return 1.0 if self.task.sums or not weight else whole / weight

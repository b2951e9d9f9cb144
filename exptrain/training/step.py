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


class Step:
    def __init__(self, gradients: "Gradients", optimization: Update, merge: Merge = lambda weight: weight) -> None:
        self.gradients, self.optimization, self.merge = gradients, optimization, merge
        self.seeds_update = False
        """Where each rank updates a copy of the model, an optimizer that draws must draw the same on all."""

    def __call__(self, batches: Iterable[Batch], *, whole: int, step: int, stream: int = 0) -> None:
        """Trains on `batches`, which are this rank's share of a batch of `whole` samples."""
        weight = self.merged_gradients(batches, whole, step, stream)
        self.update(self.gradients.correction(weight, whole), step)

    def merged_gradients(self, batches: Iterable[Batch], whole: int, step: int, stream: int) -> float:
        return self.merge(self.own_gradients(batches, whole, step, stream))

    def own_gradients(self, batches: Iterable[Batch], whole: int, step: int, stream: int) -> float:
        return sum(self.gradients.backward(batch, whole=whole, step=step, stream=stream) for batch in batches)

    def update(self, factor: float, step: int) -> None:
        if self.seeds_update:
            seeds.seed_everything(seeds.derive("layers", self.gradients.seed, "train", step, 0))
        self.optimization.schedule.advance_to(step)
        self.optimization.step(factor)  # Calls `update_weights`, below.


def update_weights(tensors: Iterable[Tensor], step: Callable[[], Any], factor: float, clip_norm: float | None) -> None:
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
            loss, weight = self.compute(content, count, whole)
            self.record(loss, count, step)
            added += weight
        return added

    def compute(self, content: Any, count: int, whole: int) -> tuple[Loss, float]:
        with self.autocast():
            loss = self.task.loss(self.model, content, count)
        # A mean over a share counts by its part of the batch. A whole batch is not scaled, so hooks see true gradients.
        weight = whole if count == whole and loss.weight else loss.weight
        if weight and loss.value.requires_grad:
            value = self.before_backward(loss.value, weight) if self.before_backward else loss.value
            (value if self.task.sums or weight == whole else value * (weight / whole)).backward()  # type: ignore[no-untyped-call]
        return loss, weight

    def record(self, loss: Loss, count: int, step: int, part: float = 1.0) -> None:
        """`part` is how much of the loss is this rank's."""
        total = self.task.total(loss.value.item(), loss.weight)
        if not math.isfinite(total):
            name = "NaN" if math.isnan(total) else "infinite"
            raise TrainingError(f"the loss is {name} at step {step + 1}. Lower optimizer.lr, or check the data")
        if total and not loss.value.requires_grad:
            raise TrainingError("the loss has no gradient. Does the model detach its output, or go through numpy?")
        self.meter.add(count, total * part, loss.weight * part, loss.further)
        self.pulse.beat()

    def correction(self, weight: float, whole: int) -> float:
        """The factor that turns the shares' gradients into the batch's, whose total `weight` they could not know.

        It is 1 unless the loss weighs its samples, as with class weights or ignored targets.
        """
        return 1.0 if self.task.sums or not weight else whole / weight

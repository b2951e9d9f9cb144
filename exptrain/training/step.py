"""One training step, in three parts: compute the gradients, merge them with other workers', update the weights.

This is the eager path. It calls torch as a plain training loop does, and speedups/ is tested against it.

A loss's `weight` is what its mean was taken over: the samples, the tokens, or the sum of their class weights.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from exptrain import seeds
from exptrain.errors import TrainingError
from exptrain.system.flags import Pulse
from exptrain.tasks.base import Loss, Position, Task
from exptrain.tasks.step import UserStep
from exptrain.training.feed import Batch
from exptrain.training.meter import Meter
from exptrain.training.optim.optimization import Optimization

Merge = Callable[[float], float]
"""The strategy's part: sums the gradients over the ranks. It gets this rank's loss weight, and returns the total."""


@dataclass
class Phase:
    """A loss, and the optimizer that is stepped on it. A step has one phase, unless `task.phases` names several."""

    gradients: "Gradients"
    optimization: Optimization
    every: int = 1
    others: Sequence[Tensor] = ()
    """The parameters of other phases. Gradients that this phase leaves on them are dropped."""


class Step:
    def __init__(
        self, gradients: "Gradients", optimization: Optimization, merge: Merge = lambda weight: weight
    ) -> None:
        self.phases, self.merge = [Phase(gradients, optimization)], merge
        self.seeds_update = False
        """Where each rank updates a copy of the model, an optimizer that draws must draw the same on all."""

    def __call__(self, batches: Iterable[Batch], *, whole: int, step: int, stream: int = 0) -> None:
        """Trains on `batches`, which are this rank's share of a batch of `whole` samples."""
        for phase in self.phases:
            phase.optimization.schedule.advance_to(step)
            if (step + 1) % phase.every == 0:
                self.take(phase, batches, whole, step, stream)

    def take(self, phase: Phase, batches: Iterable[Batch], whole: int, step: int, stream: int) -> None:
        weight = self.merged_gradients(phase, batches, whole, step, stream)
        self.update(phase, phase.gradients.correction(weight, whole), step)

    def merged_gradients(self, phase: Phase, batches: Iterable[Batch], whole: int, step: int, stream: int) -> float:
        return self.merge(self.own_gradients(phase, batches, whole, step, stream))

    def own_gradients(self, phase: Phase, batches: Iterable[Batch], whole: int, step: int, stream: int) -> float:
        weight = sum(phase.gradients.backward(batch, whole=whole, step=step, stream=stream) for batch in batches)
        for tensor in phase.others:
            tensor.grad = None
        return weight

    def update(self, phase: Phase, factor: float, step: int) -> None:
        self.seed_update(phase, step)
        phase.optimization.step(factor)  # Scales by `factor`, clips, calls `optimizer.step()` and clears the gradients.

    def seed_update(self, phase: Phase, step: int) -> None:
        if self.seeds_update:
            seeds.seed_everything(seeds.derive("layers", phase.gradients.seed, phase.gradients.purpose, step, 0))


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
    phase: str = ""
    steps_per_epoch: int = 1

    @property
    def purpose(self) -> str:
        """Names the random numbers that are drawn, so that each phase has its own."""
        return f"train/{self.phase}" if self.phase else "train"

    def backward(self, batch: Batch, *, whole: int, step: int, stream: int = 0) -> float:
        """Adds the gradients of a share of a batch of `whole` samples, and returns the weight of the share's loss.

        Random layers are seeded by `step` and `stream`, which numbers a share or a client.
        """
        added = 0.0
        for content, count in self.micro_batches(batch, step, stream):
            loss, weight = self.compute(content, count, whole)
            self.record(loss, count, step, is_share=count < whole)
            added += weight
        return added

    def micro_batches(self, batch: Batch, step: int, stream: int) -> Iterator[tuple[Any, int]]:
        self.set_position(batch, step)
        return batch.seeded_micro_batches(self.seed, self.purpose, step, stream)

    def set_position(self, batch: Batch, step: int) -> None:
        index = step % self.steps_per_epoch if batch.place is None else batch.place
        self.task.position = Position(step, batch.epoch + 1, index)

    def compute(self, content: Any, count: int, whole: int) -> tuple[Loss, float]:
        with self.autocast():
            loss = self.task.loss(self.model, content, count)
        value, weight = self.weighted(loss, count, whole)
        if value is not None:
            value.backward()  # type: ignore[no-untyped-call]
        return loss, weight

    def weighted(self, loss: Loss, count: int, whole: int) -> tuple[Tensor | None, float]:
        """What to go backward from, if anything, and its weight."""
        # A mean over a share counts by its part of the batch. A whole batch is not scaled, so hooks see true gradients.
        weight = whole if count == whole and loss.weight else loss.weight
        if not weight or not loss.value.requires_grad:
            return None, weight
        value = self.before_backward(loss.value, weight) if self.before_backward else loss.value
        return value if self.task.sums or weight == whole else value * (weight / whole), weight

    def record(self, loss: Loss, count: int, step: int, part: float = 1.0, *, is_share: bool = False) -> None:
        """`part` is how much of the loss is this rank's."""
        total = self.task.total(loss.value.item(), loss.weight)
        if not math.isfinite(total):
            name = "NaN" if math.isnan(total) else "infinite"
            loss_name = f"loss of {self.phase}" if self.phase else "loss"
            advice = "Lower optimizer.lr, or check the data"
            if is_share and isinstance(self.task, UserStep):
                advice += ". If a share of a batch may hold no target, return the targets' count as `weight`"
            raise TrainingError(f"the {loss_name} is {name} at step {step + 1}. {advice}")
        if total and not loss.value.requires_grad:
            raise TrainingError("the loss has no gradient. Does the model detach its output, or go through numpy?")
        self.meter.add(count, total * part, loss.weight * part, loss.further, self.phase)
        self.pulse.beat()

    def correction(self, weight: float, whole: int) -> float:
        """The factor that turns the shares' gradients into the batch's, whose total `weight` they could not know.

        It is 1 unless the loss weighs its samples, as with class weights or ignored targets.
        """
        return 1.0 if self.task.sums or not weight else whole / weight

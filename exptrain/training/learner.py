"""Forward and backward: the one place where a batch becomes gradients."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from exptrain import seeds
from exptrain.errors import TrainingError
from exptrain.system.flags import Pulse
from exptrain.training.chain import Chain
from exptrain.training.feed import Batch
from exptrain.training.job import Job
from exptrain.training.meter import Meter, summed

_ENGINE: Any = torch.autograd.Variable._execution_engine


class Learner:
    def __init__(self, job: Job, meter: Meter, pulse: Pulse) -> None:
        self._job, self._meter, self._pulse = job, meter, pulse
        self.before_backward: Callable[[Tensor, float], Tensor] | None = None
        """Gets each loss with its weight, and returns the tensor to go backward from."""
        self.chain = Chain.of(job)

    def backward(self, batch: Batch, *, whole: int, step: int, stream: int = 0) -> float:
        """Adds a share of a batch of `whole` samples to the gradients, and returns the share's weight.

        Gradients are scaled as if the whole batch's weight were its number of samples; `correction` mends
        that. Random layers draw from the stream of this step and this `stream`, which is a share or a client.
        """
        job, task, meter = self._job, self._job.task, self._meter
        chain = None if self.before_backward else self.chain
        model: Any = chain or job.model
        added = 0.0
        for content, count in pieces(job, batch, "train", step, stream):
            with job.autocast():
                loss, weight = task.loss(model, content, count)
            total = task.total(loss.item(), weight)
            if not math.isfinite(total):
                name = "NaN" if math.isnan(total) else "infinite"
                raise TrainingError(f"the loss is {name} at step {step + 1}. Lower optimizer.lr, or check the data")
            if total and not loss.requires_grad:
                raise TrainingError("the loss has no gradient. Does the model detach its output, or go through numpy?")
            if weight and loss.requires_grad:
                if self.before_backward:
                    loss = self.before_backward(loss, weight)
                _backward(loss, 1.0 if task.sums else weight / whole)
                if chain:
                    chain.backward()
            meter.samples += count
            meter.loss += total
            meter.weight += weight
            if task.further and weight:
                meter.further = summed([meter.further, {n: (v * weight, weight) for n, v in task.further.items()}])
            added += weight
            self._pulse.beat()
        return added

    def correction(self, weight: float, whole: int) -> float:
        """The factor that turns the gradients of all the shares into the gradient of the whole batch."""
        return 1.0 if self._job.task.sums or not weight else whole / weight


def _backward(loss: Tensor, scale: float) -> None:
    """`loss.backward(scale)`, without the checks of shape, which import sympy and take longer than a small layer."""
    if type(loss) is not Tensor or not loss.is_cpu:
        (loss * scale).backward()  # type: ignore[no-untyped-call]
        return
    gradient = torch.full_like(loss, scale)
    _ENGINE.run_backward((loss,), (gradient,), False, False, (), allow_unreachable=True, accumulate_grad=True)


def pieces(job: Job, batch: Batch, *stream: int | str) -> Iterator[tuple[Any, int]]:
    """What the model takes at a time, and its number of samples. Random layers are seeded before each."""
    if batch.content is None:
        return
    named: Iterable[tuple[Any, int, tuple[int | str, ...]]]
    if batch.counts:
        named = ((batch.content[number], count, (*stream, number)) for number, count in enumerate(batch.counts))
    elif job.settings.loader.collate:
        named = [(batch.content, batch.rows.numel(), stream)]
    else:
        samples = zip(batch.rows.tolist(), batch.content, strict=True)
        named = ((sample, 1, (stream[0], batch.epoch, row)) for row, sample in samples)
    for content, count, name in named:
        seeds.seed_everything(seeds.derive("layers", job.settings.seed, *name))
        yield content, count

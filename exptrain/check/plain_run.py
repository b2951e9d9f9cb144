"""Gives the plain loop its model, optimizer and batches, in a throwaway process, and watches it."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from exptrain import seeds
from exptrain.check.draws import WithoutDraws
from exptrain.check.reference import Inputs, WarmUp, plain_loop
from exptrain.data.loading.generators import generators_of
from exptrain.system.cores import granted_cores
from exptrain.system.process import isolated
from exptrain.training.job import Job
from exptrain.training.prepare.fine_tuning import start_from_saved
from exptrain.training.weights import as_file, snapshot


@dataclass(frozen=True)
class PlainResult:
    weights: bytes
    drew: bool
    """Whether the model or the loss drew random numbers in training."""


@dataclass(frozen=True)
class PlainRun:
    job: Job
    steps_per_epoch: int
    without_draws: bool = False

    def result(self, *, nudged: bool = False) -> PlainResult:
        """With `nudged`, the first weights are off by a rounding error, which shows how much such errors grow."""
        return isolated(lambda: self._train(nudged))

    def computes_below_fp64(self) -> bool:
        """Whether a model in fp64 takes some of its gradient through a shorter type, as with `x.float()`."""

        def watched() -> bool:
            with _ShortTypes() as watcher:
                self._train(nudged=False)
            return watcher.seen

        return isolated(watched)

    def _train(self, nudged: bool) -> PlainResult:
        job = self.job.with_settings(self.job.settings.changed("trainer", speedups=False))
        model, batches = job.model, _Batches(job, self.steps_per_epoch)
        torch.set_num_threads(granted_cores())
        if job.settings.trainer.weights:
            start_from_saved(model, job.settings.trainer)
        for weight in job.trainable().values() if nudged else ():
            weight.detach().copy_(weight.detach().nextafter(torch.randn_like(weight)))
        optimizer = job.optimizer_factory().build(dict(model.named_parameters()))
        schedules = job.schedule_factory(self.steps_per_epoch)
        warmup = WarmUp(optimizer, schedules.warmup_steps, lambda: schedules.build(optimizer))
        with WithoutDraws() if self.without_draws else contextlib.nullcontext():
            plain_loop(model, job.task, optimizer, warmup, batches, job.settings)
        return PlainResult(as_file(snapshot(model)), batches.drew)


class _Batches:
    """The rows of the real run's batches, with the random generators seeded as in one process."""

    def __init__(self, job: Job, steps_per_epoch: int) -> None:
        self._job, self._steps_per_epoch = job, steps_per_epoch
        self._generators = list(generators_of(job.model).values())
        self.drew = False

    def __call__(self, part: str, epoch: int) -> Iterator[Inputs]:
        job, size, steps = self._job, self._job.batch_size_of(part), self._steps_per_epoch
        if part == "val":
            for rows in job.data.val.rows.split(size) if len(job.data.val) else ():
                yield self._inputs(part, 0, rows, int(rows[0]))
            return
        shuffler = seeds.generator("order", job.settings.seed, epoch)
        order = job.sampler.order(job.data.train, shuffler)
        for step, rows in enumerate(order.tensor_split(list(range(size, steps * size, size))), epoch * steps):
            yield self._inputs(part, epoch, rows, step, 0)

    def _inputs(self, part: str, epoch: int, rows: Tensor, *stream: int) -> Iterator[Any]:
        settings, content = self._job.settings, self._job.readers[part].read(rows, epoch)
        streams = [stream] if settings.loader.collate else [(epoch, row) for row in rows.tolist()]
        for name, inputs in zip(streams, [content] if settings.loader.collate else content, strict=True):
            seeds.seed_everything(seeds.derive("layers", settings.seed, part, *name))
            before = [generator.state() for generator in self._generators]
            yield inputs
            self.drew |= part == "train" and before != [generator.state() for generator in self._generators]


class _ShortTypes(TorchFunctionMode):
    seen = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        self.seen |= isinstance(result, Tensor) and result.requires_grad and torch.finfo(result.dtype).bits < 64
        return result

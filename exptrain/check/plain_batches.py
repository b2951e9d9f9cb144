"""The plain loop's batches: the rows of the real run's, with the random generators seeded as in one process."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from exptrain import seeds
from exptrain.data.loading.generators import generators_of
from exptrain.tasks.base import Position, Tally, add_tallies
from exptrain.tasks.own_metrics import Observations
from exptrain.training.job import Job


class Batches:
    def __init__(self, job: Job, steps_per_epoch: int) -> None:
        self._job, self.steps_per_epoch = job, steps_per_epoch
        self._generators = list(generators_of(job.model).values())
        self._rows: tuple[Tensor, ...] = ()
        self.drew = False
        """Whether the model or the loss drew random numbers in training."""

    def training(self, step: int) -> tuple[Callable[[str], Iterator[Any]], int]:
        """A function of the phase that gives what the model takes, anew at each call. Also the number of samples."""
        job, size = self._job, self._job.batch_size_of("train")
        epoch, index = divmod(step, self.steps_per_epoch)
        if index == 0:
            order = job.sampler.order(job.data.train, seeds.generator("order", job.settings.seed, epoch))
            self._rows = order.tensor_split(list(range(size, self.steps_per_epoch * size, size)))
        rows = self._rows[index]
        content = job.readers["train"].read(rows, epoch)

        def inputs(phase: str) -> Iterator[Any]:
            for one in self._seeded(content, rows, f"train{phase and '/'}{phase}", epoch, step, 0):
                before = [generator.state() for generator in self._generators]
                yield one
                self.drew |= before != [generator.state() for generator in self._generators]

        return inputs, len(rows)

    @torch.no_grad()
    def validate(self, step: int, epoch: int) -> dict[str, float]:
        """The task's own metrics, since a plateau scheduler or a hook may go by any of them."""
        job, tally, observations = self._job, Tally(), Observations()
        if not len(job.data.val):
            return {}
        for index, rows in enumerate(job.data.val.rows.split(job.batch_size_of("val"))):
            job.task.position, first = Position(step, epoch, index), int(rows[0])
            observer = functools.partial(job.own_metrics.observe, observations, first) if job.own_metrics else None
            for one in self._seeded(job.readers["val"].read(rows, 0), rows, "val", 0, first):
                count = len(rows) if job.settings.loader.collate else 1
                tally = add_tallies(tally, job.task.measure(job.model, one, count, observer))
        return job.task.metrics(tally) | (job.own_metrics.values([observations]) if job.own_metrics else {})

    def _seeded(self, content: Any, rows: Tensor, purpose: str, epoch: int, *stream: int) -> Iterator[Any]:
        """A whole batch, or under `loader.collate=false` its samples one by one."""
        settings = self._job.settings
        streams = [stream] if settings.loader.collate else [(epoch, row) for row in rows.tolist()]
        for name, inputs in zip(streams, [content] if settings.loader.collate else content, strict=True):
            seeds.seed_everything(seeds.derive("layers", settings.seed, purpose, *name))
            yield inputs

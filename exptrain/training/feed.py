"""Hands a worker its batches."""

import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from exptrain import seeds
from exptrain.training.job import Job
from exptrain.training.loaders import Loaders
from exptrain.training.meter import Meter
from exptrain.world.base import World
from exptrain.world.memory import shared_zeros


class Batch(NamedTuple):
    epoch: int
    rows: Tensor
    content: Any
    """Collated, or a list of samples under `loader.collate=false`. None if there are no rows."""


class Feed:
    """Made before the fork, so that all ranks share one copy of the epoch's order."""

    def __init__(self, job: Job, world: World) -> None:
        self._job, self._world = job, world
        self._order = shared_zeros(len(job.data.train), dtype=torch.int64)
        self._loaders: Loaders | None = None

    def start_loaders(self, rank: int) -> None:
        if self._job.settings.loader.workers:
            self._loaders = Loaders(self._job.readers, self._job.settings.loader, rank)

    def order(self, epoch: int) -> Tensor:
        """The training rows in this epoch's order. All ranks call it together."""
        settings, train = self._job.settings, self._job.data.train
        if not settings.trainer.shuffle:
            return train.rows
        if self._world.local_rank == 0:
            self._order.copy_(train.shuffled(seeds.generator("order", settings.seed, epoch)))
        self._world.barrier()
        return self._order

    def batches(self, part: str, epoch: int, requests: Iterable[Tensor], meter: Meter | None = None) -> Iterator[Batch]:
        """A batch for each tensor of rows, in order. Loaders draw on `requests` ahead of the caller."""
        loaded = self._loaders.read(part, epoch, requests) if self._loaders else self._read(part, epoch, requests)
        if (device := self._job.device).type != "cpu":
            loaded = ((rows, device.upload(content)) for rows, content in loaded)
        began = time.perf_counter()
        for rows, content in loaded:
            if meter:
                meter.load_s += time.perf_counter() - began
            self._world.pulse.beat()
            yield Batch(epoch, rows, content)
            began = time.perf_counter()

    def _read(self, part: str, epoch: int, requests: Iterable[Tensor]) -> Iterator[tuple[Tensor, Any]]:
        reader = self._job.readers[part]
        return ((rows, reader.read(rows, epoch) if rows.numel() else None) for rows in requests)

"""Hands a worker its batches."""

import functools
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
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
    counts: tuple[int, ...] = ()
    """Under `trainer.accumulate` the content is a list of smaller batches, of so many samples each."""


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
        settings = self._job.settings
        read = functools.partial(self._batches, part, epoch, meter)
        return (
            self._in_pieces(requests, read)
            if settings.trainer.accumulate > 1 and settings.loader.collate
            else read(requests)
        )

    def _in_pieces(
        self, requests: Iterable[Tensor], read: Callable[[Iterable[Tensor]], Iterator[Batch]]
    ) -> Iterator[Batch]:
        most, least = self._job.settings.trainer.accumulate, self._job.traits.least_share
        cut, ahead = itertools.tee(rows.tensor_split(max(min(most, len(rows) // least), 1)) for rows in requests)
        loaded = read(itertools.chain.from_iterable(ahead))
        for pieces in cut:
            batches = list(itertools.islice(loaded, len(pieces)))
            whole = Batch(
                batches[0].epoch, torch.cat(pieces), [batch.content for batch in batches], tuple(map(len, pieces))
            )
            yield whole if len(pieces) > 1 else batches[0]

    def _batches(self, part: str, epoch: int, meter: Meter | None, requests: Iterable[Tensor]) -> Iterator[Batch]:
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

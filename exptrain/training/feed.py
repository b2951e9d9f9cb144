"""Hands a worker its batches."""

import itertools
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from exptrain import seeds
from exptrain.config.settings import Settings
from exptrain.data.base import Part
from exptrain.data.loading.batches import BatchReader
from exptrain.training.batching import Batching
from exptrain.training.device import Device
from exptrain.training.loaders import Loaders
from exptrain.training.meter import Meter
from exptrain.training.sampling import InOrder, Sampler
from exptrain.world.base import World
from exptrain.world.memory import shared_zeros


class Batch(NamedTuple):
    epoch: int
    rows: Tensor
    content: Any
    """Collated, or a list of samples under `loader.collate=false`. None if there are no rows."""
    is_collated: bool = True
    counts: tuple[int, ...] = ()
    """Under `trainer.accumulate` the content is a list of micro-batches, of so many samples each."""
    place: int | None = None
    """Its place in its pass, where that does not follow from the run's step."""

    def seeded_micro_batches(self, seed: int, *stream: int | str) -> Iterator[tuple[Any, int]]:
        """What the model takes at a time, and its number of samples. Random layers are seeded before each."""
        if self.content is None:
            return
        seeded: Iterable[tuple[Any, int, int]]
        if self.counts:
            parts = enumerate(zip(self.content, self.counts, strict=True))
            seeded = ((part, count, seeds.derive("layers", seed, *stream, number)) for number, (part, count) in parts)
        elif self.is_collated:
            seeded = [(self.content, self.rows.numel(), seeds.derive("layers", seed, *stream))]
        else:
            seeded = ((sample, 1, own) for _, sample, own in self.seeded_samples(seed, stream[0]))
        for content, count, own_seed in seeded:
            seeds.seed_everything(own_seed)
            yield content, count

    def seeded_samples(self, seed: int, purpose: int | str) -> Iterator[tuple[int, Any, int]]:
        """Of a batch that is not collated: each row, its sample, and the seed of its random layers."""
        for row, sample in zip(self.rows.tolist(), self.content or (), strict=True):
            yield row, sample, seeds.derive("layers", seed, purpose, self.epoch, row)


class Feed:
    """Made before the fork, so that all ranks share one copy of the epoch's order."""

    def __init__(
        self,
        settings: Settings,
        train: Part,
        readers: dict[str, BatchReader],
        batching: Batching,
        device: Device,
        world: World,
        sampler: Sampler,
    ) -> None:
        self._settings, self._train, self._readers, self._sampler = settings, train, readers, sampler
        self._batching, self._device, self._world = batching, device, world
        self._order = shared_zeros(len(train), dtype=torch.int64)
        self._loaders: Loaders | None = None

    def start_loaders(self, rank: int) -> None:
        if self._settings.loader.workers:
            self._loaders = Loaders(self._readers, self._settings.loader, rank)

    def order(self, epoch: int) -> Tensor:
        """The training rows in this epoch's order. All ranks call it together."""
        if isinstance(self._sampler, InOrder):
            return self._train.rows
        if self._world.local_rank == 0:
            self._order.copy_(self._sampler.order(self._train, seeds.generator("order", self._settings.seed, epoch)))
        self._world.barrier()
        return self._order

    def batches(
        self, part: str, epoch: int, requests: Iterable[Tensor], meter: Meter | None = None, *, loaders: bool = True
    ) -> Iterator[Batch]:
        """A batch for each tensor of rows, in order. Loaders draw on `requests` ahead of the caller."""
        most = 1 if self._settings.task.whole_batch and part != "train" else self._settings.trainer.accumulate
        if most == 1 or not self._settings.loader.collate:
            yield from self._read(part, epoch, requests, meter, loaders)
            return
        cut, ahead = itertools.tee(rows.tensor_split(self._batching.parts(len(rows), most)) for rows in requests)
        loaded = self._read(part, epoch, itertools.chain.from_iterable(ahead), meter, loaders)
        for rows in cut:
            micro_batches = list(itertools.islice(loaded, len(rows)))
            whole = Batch(epoch, torch.cat(rows), [one.content for one in micro_batches], counts=tuple(map(len, rows)))
            yield whole if len(rows) > 1 else micro_batches[0]

    def _read(
        self, part: str, epoch: int, requests: Iterable[Tensor], meter: Meter | None, loaders: bool
    ) -> Iterator[Batch]:
        if self._loaders and loaders:
            loaded = self._loaders.read(part, epoch, requests)
        else:
            loaded = ((rows, self._readers[part].read(rows, epoch) if rows.numel() else None) for rows in requests)
        if self._device.type != "cpu":
            loaded = ((rows, self._device.upload(content)) for rows, content in loaded)
        began = time.perf_counter()
        for rows, content in loaded:
            if meter:
                meter.load_s += time.perf_counter() - began
            self._world.pulse.beat()
            yield Batch(epoch, rows, content, self._settings.loader.collate)
            began = time.perf_counter()

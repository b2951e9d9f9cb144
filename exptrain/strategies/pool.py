"""`pool`: each free rank takes the next sample that nobody has taken, for samples that cannot be batched."""

import multiprocessing
from collections.abc import Callable, Iterable, Iterator
from typing import Literal

import torch
from torch import Tensor

from exptrain.errors import ConfigError
from exptrain.strategies.base import Feature, Strategy
from exptrain.strategies.lock_free import LockFree
from exptrain.strategies.synchronous import Synchronous
from exptrain.training.feed import Batch
from exptrain.training.job import Job
from exptrain.world.base import World
from exptrain.world.flat import ALIGNMENT
from exptrain.world.memory import shared_zeros


def pool(job: Job, update: Literal["async", "sync"] = "async", exact: bool = False) -> Strategy:
    if job.settings.loader.collate:
        raise ConfigError("strategy=pool takes one sample at a time, so loader.collate=true does not apply.")
    return AsyncPool(job) if update == "async" else SyncPool(job, exact=exact)


pool.crosses_hosts = False  # type: ignore[attr-defined]


class Claims:
    """Counts the samples that were taken, through all epochs, so it never has to be reset."""

    def __init__(self) -> None:
        try:
            self._lock = multiprocessing.get_context("fork").Lock()
        except (OSError, ImportError) as error:
            raise ConfigError(f"strategy=pool needs a little room in /dev/shm ({error}). Raise its size.") from error
        self._count = shared_zeros(1, dtype=torch.int64).numpy()

    def position(self, order: Tensor, epoch: int) -> int:
        return int(self._count[0]) - epoch * len(order)

    def rows(
        self, order: Tensor, epoch: int, start: int, ends_at: Callable[[int], bool], count: int = 1
    ) -> Iterator[Tensor]:
        """Takes `count` rows of `order` at a time, from `start` on, up to a position that it `ends_at`."""
        offset = epoch * len(order)
        while True:
            with self._lock:
                position = max(int(self._count[0]) - offset, start)
                if ends_at(position):
                    return
                self._count[0] = offset + min(position + count, len(order))
            yield order[position : position + count]


class SyncPool(Synchronous):
    features = frozenset(Feature) - {Feature.PHASES, Feature.CLOSURE}
    why_unsupported = "its workers take each sample once, as they become free"
    crosses_hosts = False

    def share(self, world: World) -> None:
        super().share(world)
        self._claims = Claims()

    def shares(self, order: Tensor, epoch: int, done: int) -> Iterator[Iterable[Batch]]:
        if self.job.settings.loader.autobatch:  # A rank needs its samples together, and the same ones in every run.
            yield from super().shares(order, epoch, done)
            return
        for index in range(done, self.steps_per_epoch):
            span = range(0) if self.take_step.is_alone else self.job.batching.span(len(order), index)
            yield self.worker.training_batches(epoch, self._claims.rows(order, epoch, span.start, span.stop.__le__))


class AsyncPool(LockFree):
    """A rank steps whenever it has gathered a batch's worth of samples."""

    def processes(self, workers: int, *, asked: bool) -> int:
        return workers if asked else min(workers, len(self.job.data.train))

    def share(self, world: World) -> None:
        super().share(world)
        self._claims = Claims()
        self._ready_for = shared_zeros(world.size, ALIGNMENT, dtype=torch.int64).numpy()[:, 0]
        self._size = self.job.settings.trainer.batch_size
        self._round = self._gathered = self._applied_at_read = self._step = 0
        self._weight = 0.0

    def begin_epoch(self, order: Tensor, epoch: int, done: int) -> None:
        self._order = order

    def turn(self, epoch: int, done: int) -> int:
        worker, order, start = self.worker, self._order, done * self._size
        self._round += 1

        def ends_at(position: int) -> bool:
            # Nobody stops before all are ready, so a rank that is deep in a large sample idles no other.
            is_boundary = position > start and position % self._size == 0
            return position >= len(order) or (is_boundary and self._ready_for.min() == self._round)

        count = self._size if self.job.settings.loader.autobatch else 1
        for samples in worker.training_batches(epoch, self._claims.rows(order, epoch, start, ends_at, count)):
            index = (self._claims.position(order, epoch) - 1) // self._size
            self._step = epoch * self.steps_per_epoch + index
            if not self._gathered:
                self._applied_at_read = self.steps_applied()
            self._weight += worker.gradients.backward(samples, whole=self._size, step=self._step)
            self._gathered += len(samples.rows)
            if self._gathered == self._size:
                self._apply_gathered()
            if self.wants_to_sync(index + 1 - done):
                self._ready_for[worker.world.rank] = self._round
        worker.world.barrier()
        done = -(-self._claims.position(order, epoch) // self._size)
        if done == self.steps_per_epoch:
            self._apply_gathered()
        return done

    def settle(self) -> None:
        self._apply_gathered()
        self.worker.world.barrier()

    def _apply_gathered(self) -> None:
        if self._gathered:
            self.apply_step(
                self._step, self.worker.gradients.correction(self._weight, self._size), self._applied_at_read
            )
            self._gathered, self._weight = 0, 0.0

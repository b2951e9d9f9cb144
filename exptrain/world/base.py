"""The collectives between a run's ranks. This base class is the world of one rank, where they do nothing."""

import pickle
from typing import TypeVar

import torch

from exptrain.system.flags import Pulse

T = TypeVar("T")


class World:
    """Every rank must call the same collectives in the same order."""

    transport = "none"

    def __init__(self, size: int = 1) -> None:
        self.size = size
        self.rank = self.local_rank = 0
        self.hosts = 1
        self.pulse = Pulse()
        self.waited = 0.0
        """Seconds spent waiting for other ranks."""

    def join(self, rank: int, pulse: Pulse) -> None:
        """Called in each worker, on its copy of the world that was made before the fork. `rank` is local."""
        self.rank = self.local_rank = rank
        self.pulse = pulse

    def stop_polling(self) -> None:
        """From now on this rank sleeps while it waits, which leaves its core to others."""

    def barrier(self) -> None:
        """Returns when all ranks have called it."""

    def sum(self, tensor: torch.Tensor) -> None:
        """Replaces a contiguous tensor with its sum over the ranks, the same bits on each."""

    def broadcast_tensor(self, tensor: torch.Tensor) -> None:
        """Replaces a contiguous tensor with rank 0's."""
        if self.rank:
            tensor.zero_()
        self.sum(tensor)

    def any(self, bits: int) -> int:
        """The bitwise or of every rank's `bits`."""
        return bits

    def all_gather(self, value: T) -> list[T]:
        """Every rank's value, in the order of ranks."""
        if self.size == 1:
            return [value]
        return [pickle.loads(data) for data in self._exchange(pickle.dumps(value), receive=True)]

    def gather(self, value: T) -> list[T]:
        """As `all_gather` on rank 0, and empty on the others, which so need no room for large values."""
        if self.size == 1:
            return [value]
        return [pickle.loads(data) for data in self._exchange(pickle.dumps(value), receive=self.rank == 0)]

    def broadcast(self, value: T) -> T:
        """Rank 0's value."""
        return self.all_gather(value if self.rank == 0 else None)[0]  # type: ignore[return-value]

    def _exchange(self, data: bytes, *, receive: bool) -> list[bytes]:
        return [data] if receive else []


def share(count: int, rank: int, ranks: int) -> slice:
    """A rank's slice of `count` items. The first ranks get one more where they do not divide evenly."""
    each, spare = divmod(count, ranks)
    start = rank * each + min(rank, spare)
    return slice(start, start + each + (rank < spare))

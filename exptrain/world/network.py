"""Collectives between the ranks of several hosts."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
import torch.distributed as dist

from exptrain.system.failure import ConnectionLost
from exptrain.system.flags import Pulse
from exptrain.world.base import World
from exptrain.world.gloo import Gloo

T = TypeVar("T")


class NetworkWorld(Gloo):
    """Every rank is on the network. `counts` has the ranks of each host, and `host` is ours."""

    def __init__(self, counts: list[int], host: int, store: Callable[[], dist.Store], interface: str) -> None:
        super().__init__(sum(counts))
        self.hosts, self._first, self._store, self._interface = len(counts), sum(counts[:host]), store, interface

    def join(self, rank: int, pulse: Pulse) -> None:
        super().join(rank, pulse)
        self.rank += self._first
        self._connect(self._store(), self._interface)

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        try:
            with super()._waiting():
                yield
        except RuntimeError as error:
            reason = str(error).splitlines()[0][-200:]
            raise ConnectionLost(f"the connection to another host broke ({reason})") from None


class TwoLevelWorld(World):
    """The ranks of a host merge among themselves, and only its first rank uses the network."""

    transport = "shm+gloo"

    def __init__(self, local: World, across: NetworkWorld, counts: list[int], host: int) -> None:
        super().__init__(sum(counts))
        self.hosts, self._first, self._local = len(counts), sum(counts[:host]), local
        self._across: World = across

    def join(self, rank: int, pulse: Pulse) -> None:
        super().join(rank, pulse)
        self.rank += self._first
        self._local.join(rank, pulse)
        if rank:
            self._across = World()
        self._across.join(0, pulse)

    def stop_polling(self) -> None:
        self._local.stop_polling()

    def barrier(self) -> None:
        self.any(0)

    def sum(self, tensor: torch.Tensor) -> None:
        self._local.sum(tensor)
        self._across.sum(tensor)
        self._local.broadcast_tensor(tensor)
        self._add_up_waits()

    def any(self, bits: int) -> int:
        bits = self._local.any(self._across.any(self._local.any(bits)))
        self._add_up_waits()
        return bits

    def gather(self, value: T) -> list[T]:
        return [item for of_host in self._across.gather(self._local.gather(value)) for item in of_host]

    def all_gather(self, value: T) -> list[T]:
        return self.broadcast(self.gather(value))

    def broadcast(self, value: T) -> T:
        value = self._local.broadcast(self._across.broadcast(value))
        self._add_up_waits()
        return value

    def _add_up_waits(self) -> None:
        self.waited = self._local.waited + self._across.waited

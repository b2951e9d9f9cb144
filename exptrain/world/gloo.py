"""Collectives through torch.distributed."""

import contextlib
import datetime
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from exptrain.system.flags import Pulse
from exptrain.system.operating_system import LOOPBACK_INTERFACE, path_that_outlives_name
from exptrain.world.base import World

T = TypeVar("T")

# The watchdog finds and names a stuck rank; gloo's own timeout would blame the ranks that wait for it.
_NEVER = datetime.timedelta(days=20)


class Gloo(World):
    """torch.distributed's default group."""

    transport = "gloo"

    def _connect(self, store: dist.Store, interface: str) -> None:
        os.environ["GLOO_SOCKET_IFNAME"] = interface
        with self._waiting():
            dist.init_process_group("gloo", store=store, rank=self.rank, world_size=self.size, timeout=_NEVER)
        self.barrier()

    def barrier(self) -> None:
        with self._waiting():
            dist.barrier()

    def sum(self, tensor: torch.Tensor) -> None:
        with self._waiting():
            dist.all_reduce(tensor)

    def any(self, bits: int) -> int:
        word = torch.tensor(int(bits))
        with self._waiting():
            dist.all_reduce(word, dist.ReduceOp.BOR)
        return int(word)

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size if self.rank == 0 else []
        with self._waiting():
            dist.gather_object(value, values or None)
        return values

    def broadcast(self, value: T) -> T:
        holder = [value]
        with self._waiting():
            dist.broadcast_object_list(holder, 0)
        return holder[0]

    def _exchange(self, data: bytes, *, receive: bool) -> list[bytes]:
        lengths = torch.zeros(self.size, dtype=torch.int64)
        lengths[self.rank] = len(data)
        self.sum(lengths)
        received = []
        for rank, length in enumerate(lengths.tolist()):
            buffer = bytearray(data) if rank == self.rank else bytearray(length)
            with self._waiting():
                dist.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), rank)
            if receive:
                received.append(bytes(buffer))
        return received

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        began = time.perf_counter()
        self.pulse.beat(waiting=True)
        yield
        self.pulse.beat()
        self.waited += time.perf_counter() - began


class GlooWorld(Gloo):
    """On one machine. A TCPStore, and gloo left to itself, would listen on the network."""

    def __init__(self, size: int, rendezvous_file: Path) -> None:
        super().__init__(size)
        self._rendezvous_file = rendezvous_file
        rendezvous_file.unlink(missing_ok=True)

    def join(self, rank: int, pulse: Pulse) -> None:
        super().join(rank, pulse)
        # Later groups, such as NCCL's, open the store again.
        lasting = path_that_outlives_name(self._rendezvous_file)
        self._connect(dist.FileStore(lasting or str(self._rendezvous_file), self.size), LOOPBACK_INTERFACE)
        if lasting:
            self._rendezvous_file.unlink(missing_ok=True)

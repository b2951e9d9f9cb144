"""Collectives through shared memory, for ranks on one machine."""

import multiprocessing
import time

import numpy as np
import torch

from exptrain.world.base import World, share
from exptrain.world.memory import shared_zeros

_ROW_BYTES = 1 << 20
_CACHE_LINE_WORDS = 16
# Waking a sleeping process costs as much as a small model's merge, so a rank with a core of its own polls first.
_POLL_SECONDS = 0.005


class SharedMemoryWorld(World):
    transport = "shm"

    def __init__(self, size: int, *, poll: bool) -> None:
        super().__init__(size)
        self._poll_seconds = _POLL_SECONDS if poll else 0.0
        # Semaphores, unlike plain flags, order memory on every processor.
        semaphore = multiprocessing.get_context("fork").Semaphore
        self._stages = [[semaphore(0) for _ in range(size)] for _ in range((size - 1).bit_length())]
        self._rows = shared_zeros(size, _ROW_BYTES, dtype=torch.uint8)
        self._total = shared_zeros(_ROW_BYTES, dtype=torch.uint8)
        # Two sets in turn, so that one barrier is enough: nobody can be two turns ahead of a reader.
        self._words = shared_zeros(2, size, _CACHE_LINE_WORDS, dtype=torch.int64).numpy()[:, :, 0]
        self._turn = 0

    def stop_polling(self) -> None:
        self._poll_seconds = 0.0

    def barrier(self) -> None:
        """A dissemination barrier: log2(size) signals for each rank, and no counter that all contend for."""
        began = time.perf_counter()
        self.pulse.beat(waiting=True)
        for stage, gates in enumerate(self._stages):
            gates[(self.rank + (1 << stage)) % self.size].release()
            enter = gates[self.rank].acquire
            while not enter(time.perf_counter() - began >= self._poll_seconds):
                pass
        self.pulse.beat()
        self.waited += time.perf_counter() - began

    def sum(self, tensor: torch.Tensor) -> None:
        rows, total = self._rows.view(tensor.dtype), self._total.view(tensor.dtype)
        for chunk in tensor.view(-1).split(len(total)):
            rows[self.rank, : len(chunk)] = chunk
            self.barrier()
            mine = share(len(chunk), self.rank, self.size)
            torch.sum(rows[:, mine], dim=0, out=total[mine])
            self.barrier()
            chunk.copy_(total[: len(chunk)])

    def broadcast_tensor(self, tensor: torch.Tensor) -> None:
        total = self._total.view(tensor.dtype)
        for chunk in tensor.view(-1).split(len(total)):
            self.barrier()
            if self.rank == 0:
                total[: len(chunk)] = chunk
            self.barrier()
            if self.rank:
                chunk.copy_(total[: len(chunk)])

    def any(self, bits: int) -> int:
        combined = 0
        for word in self._all_words(bits):
            combined |= word
        return combined

    def _all_words(self, word: int) -> list[int]:
        self._turn ^= 1
        self._words[self._turn, self.rank] = word
        self.barrier()
        return self._words[self._turn].tolist()  # type: ignore[no-any-return]

    def _exchange(self, data: bytes, *, receive: bool) -> list[bytes]:
        lengths = self._all_words(len(data))
        rows = self._rows.numpy()
        pieces: list[list[bytes]] = [[] for _ in lengths] if receive else []
        for start in range(0, max(lengths), _ROW_BYTES):
            mine = np.frombuffer(data[start : start + _ROW_BYTES], np.uint8)
            rows[self.rank, : len(mine)] = mine
            self.barrier()
            for rank, received in enumerate(pieces):
                received.append(rows[rank, : max(lengths[rank] - start, 0)].tobytes())
            self.barrier()
        return [b"".join(received) for received in pieces]

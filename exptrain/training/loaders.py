"""Loading processes, which read a worker's next batches while it trains."""

import io
import itertools
import mmap
import pickle
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from exptrain.config.settings import Loader
from exptrain.data.loading.batches import BatchReader
from exptrain.data.loading.pickling import ArrayPickler
from exptrain.system.process import Channel, Child

# Only the pages that a batch touches take up memory. What does not fit goes through the pipe.
_SLOT_BYTES = 1 << 28


class Loaders:
    """A bounded queue. A request names its slot, so a loader never waits for room and order is kept."""

    def __init__(self, readers: dict[str, BatchReader], settings: Loader, rank: int) -> None:
        self._readers = readers
        self._slots = [
            memoryview(mmap.mmap(-1, _SLOT_BYTES)) for _ in range(settings.depth or 2 + 2 * settings.workers)
        ]
        self._children = [Child(f"loader {n} of rank {rank}", self._serve) for n in range(settings.workers)]
        self._turns = zip(itertools.cycle(self._children), itertools.cycle(range(len(self._slots))))
        self._asked: deque[tuple[Child, int, list[Any]]] = deque()

    def read(self, part: str, epoch: int, requests: Iterable[Tensor]) -> Iterator[tuple[Tensor, Any]]:
        """Another reading may begin meanwhile, as a validation does in the middle of an epoch."""
        requests = iter(requests)
        pending = deque(self._ask(part, epoch, rows) for rows in itertools.islice(requests, len(self._slots)))
        while pending:
            rows, contents = pending.popleft()
            while not contents:
                self._receive()
            pending.extend(self._ask(part, epoch, more) for more in itertools.islice(requests, 1))
            yield rows, contents[0]

    def _ask(self, part: str, epoch: int, rows: Tensor) -> tuple[Tensor, list[Any]]:
        """The list gets the batch when it has come."""
        if len(self._asked) == len(self._slots):
            self._receive()
        child, index = next(self._turns)
        self._slots[index][: rows.nbytes] = rows.numpy().tobytes()
        child.send((part, epoch, len(rows), index))
        contents: list[Any] = []
        self._asked.append((child, index, contents))
        return rows, contents

    def _receive(self) -> None:
        child, index, contents = self._asked.popleft()
        contents.append(_unpack(child.expect(), self._slots[index]))

    def _serve(self, channel: Channel) -> None:
        while True:
            part, epoch, count, index = channel.receive()
            slot, content = self._slots[index], None
            if count:
                rows = torch.frombuffer(slot, dtype=torch.int64, count=count).clone()
                content = self._readers[part].read(rows, epoch)
            channel.send(_pack(content, slot))


def _pack(content: Any, slot: memoryview) -> tuple[bytes, list[int]]:
    ends = [0]

    def place(buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if ends[-1] + raw.nbytes > len(slot):
            return True
        slot[ends[-1] : ends[-1] + raw.nbytes] = raw
        ends.append(ends[-1] + raw.nbytes)
        return False

    stream = io.BytesIO()
    ArrayPickler(stream, protocol=5, buffer_callback=place).dump(content)
    return stream.getvalue(), ends


def _unpack(packed: tuple[bytes, list[int]], slot: memoryview) -> Any:
    """Copies out of the slot, into memory aligned as torch aligns it: some kernels round by alignment."""
    pickled, ends = packed
    spans = itertools.pairwise(ends)
    whole = torch.frombuffer(slot, dtype=torch.uint8)
    return pickle.loads(pickled, buffers=[whole[start:end].clone().numpy().data for start, end in spans])

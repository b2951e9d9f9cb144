"""Notices writes to tensors, and keeps their old values, without copying or comparing them at each step.

The tensors lie in a file in memory that is mapped twice. The model sees a copy-on-write mapping, so its writes
land in private pages, which Linux lists. The optimizer writes through a shared mapping, which the model then sees.
It applies where the system lists such pages; elsewhere state/tensors.py compares copies.
"""

import contextlib
import functools
import mmap
import os
import resource
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from exptrain.system.operating_system import open_memory_file, open_page_map
from exptrain.world.flat import FlatLayout

# The top byte of a page's entry has the flags present (128), swapped (64) and shared with a file (32).
_IS_PRIVATE = bytes(int(bool(flags & 192) and not flags & 32) for flags in range(256))


class WriteTrap:
    """Takes over the memory of tensors of one type. If it is made before a fork, the processes share that memory."""

    def __init__(self, named: Mapping[str, Tensor]) -> None:
        tensors = list(named.values())
        self.layout, dtype = FlatLayout(tensors), tensors[0].dtype
        with open(open_memory_file(), "r+b") as file:  # noqa: PTH123
            file.truncate(max(self.layout.size, 1) * dtype.itemsize)
            shared, self._private = mmap.mmap(file.fileno(), 0), mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE)
        self.flat, seen = torch.frombuffer(shared, dtype=dtype), torch.frombuffer(self._private, dtype=dtype)
        self._address, self._faults = seen.data_ptr(), -1
        self.tensors = dict(named)
        self.originals = dict(zip(named, self.layout.views(self.flat), strict=True))
        self._views = dict(zip(named, self.layout.views(seen), strict=True))
        for name, tensor in named.items():
            self.originals[name].copy_(tensor.data)
            tensor.data = self._views[name]

    def is_sprung(self) -> bool:
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt  # A first write to a page is a page fault.
        if faults != self._faults and 1 in self._private_pages():
            return True
        self._faults = faults
        return False

    def release_written(self) -> dict[str, Tensor]:
        """Lets go of the tensors that were given other memory or lie on a written page. Returns their old values."""
        pages = self._private_pages()

        def is_written(view: Tensor) -> bool:
            start = view.data_ptr() - self._address
            return 1 in pages[start // mmap.PAGESIZE : (start + view.nbytes - 1) // mmap.PAGESIZE + 1]

        views = self._views
        names = [n for n, t in self.tensors.items() if t.data_ptr() != views[n].data_ptr() or is_written(views[n])]
        for name in names:
            self.release(name)
        if 1 in pages:
            self._private.madvise(mmap.MADV_DONTNEED)
        return {name: self.originals[name].clone() for name in names}

    def release(self, name: str) -> None:
        """Moves a tensor, as the model sees it, back to ordinary memory."""
        tensor = self.tensors.pop(name)
        tensor.data = tensor.data.clone()

    @contextlib.contextmanager
    def open(self) -> Iterator[None]:
        """Lets writes through to the shared memory."""
        for name, tensor in self.tensors.items():
            tensor.data = self.originals[name]
        yield
        for name, tensor in self.tensors.items():
            if tensor.data_ptr() != self.originals[name].data_ptr():
                self.originals[name].copy_(tensor.data)
            tensor.data = self._views[name]

    def _private_pages(self) -> bytes:
        count, first = -(-len(self._private) // mmap.PAGESIZE), self._address // mmap.PAGESIZE
        return os.pread(_page_map(os.getpid()), 8 * count, 8 * first)[7::8].translate(_IS_PRIVATE)


@functools.cache
def is_available() -> bool:
    """Tries one, since containers and other systems may refuse any part of it."""
    try:
        trap = WriteTrap({"": (tensor := torch.zeros(1))})
        before = tensor.item()
        trap.flat += 1
        is_quiet = tensor.item() == before + 1 and not trap.is_sprung()
        tensor += 1
        return is_quiet and trap.is_sprung()
    except OSError:
        return False


@functools.cache
def _page_map(pid: int) -> int:
    return open_page_map()

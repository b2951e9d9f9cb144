"""Rows of HDF5 data sets that stay on disk, read and shuffled in blocks that follow the chunks."""

import contextlib
import math
import os
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np
import torch
from torch import Tensor

from exptrain.data.arrays import reading
from exptrain.data.arrays.targets import as_words
from exptrain.data.base import Batched
from exptrain.errors import ConfigError
from exptrain.system.memory import memory_limit

_BLOCK_BYTES = 1 << 18
_BLOCKS_IN_BUFFER = 64
_MOST_OPEN = 64
_INDEX_BYTES_PER_ROW = 48


def open_file(path: Path) -> h5py.File:
    try:
        # Whole blocks are buffered here, so HDF5's own cache would only hold them twice.
        return h5py.File(path, "r", rdcc_nbytes=0)
    except OSError as error:
        raise ConfigError(f"{path} is damaged, is being written, or is no HDF5 file ({error}).") from None


class StoredRows:
    """An HDF5 data set on disk. With several files, the data sets of that name are joined end to end."""

    fingerprinted = ("starts",)

    def __init__(self, paths: list[Path], name: str, dtype: torch.dtype) -> None:
        self.paths, self.name, self._precision = paths, name, dtype
        self._open: dict[int, h5py.Dataset] = {}
        self._opener = os.getpid()
        counts, self.chunk_rows, self.seekable = [], 1, True
        for index, path in enumerate(paths):
            with open_file(path) as file:
                dataset = file.get(name)
                if not isinstance(dataset, h5py.Dataset) or not dataset.shape or not dataset.size:
                    raise ConfigError(f"{path} has no rows in {name}.")
                shape = dataset.shape[1:] + dataset.dtype.shape
                if not index:
                    self.shape, self.dtype = shape, dataset.dtype.base
                if shape != self.shape or dataset.dtype.base.kind != self.dtype.kind:
                    raise ConfigError(
                        f"{path}: a row of {name} is {dataset.dtype} {list(shape)}, but {self.dtype} "
                        f"{list(self.shape)} in {paths[0]}."
                    )
                self.dtype = np.promote_types(self.dtype, dataset.dtype.base)
                counts.append(dataset.shape[0])
                if dataset.chunks:
                    self.chunk_rows = max(self.chunk_rows, min(dataset.chunks[0], dataset.shape[0]))
                    is_filtered = dataset.id.get_create_plist().get_nfilters() > 0
                    self.seekable &= not is_filtered and dataset.chunks[1:] == dataset.shape[1:]
        self.row_bytes = math.prod(self.shape) * self.dtype.itemsize
        if max(sum(counts) * _INDEX_BYTES_PER_ROW, self.row_bytes) > memory_limit():
            raise ConfigError(f"{paths[0]}: one row of {name}, or the order of its rows, is larger than memory.")
        self.starts = np.cumsum([0, *counts])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def place(self, row: int) -> str:
        file = self._file_of(row)
        return f"row {row - self.starts[file]} of {self.name} in {self.paths[file]}"

    def read(self, start: int, stop: int) -> np.ndarray:
        """Rows of one file, in their own type."""
        file = self._file_of(start)
        first, last = int(start - self.starts[file]), int(stop - self.starts[file])
        try:
            return self._dataset(file)[first:last]  # type: ignore[no-any-return]
        except OSError as error:
            raise ConfigError(
                f"{self.paths[file]}: rows {first} to {last - 1} of {self.name} cannot be read ({error}). The file "
                "is damaged, or uses a compression plugin that HDF5_PLUGIN_PATH does not lead to."
            ) from None

    def numbers(self, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """`values` checked, and in the run's precision."""
        with contextlib.suppress(ConfigError):
            return reading.as_numbers(values, self._precision, "data set")
        for row, value in zip(rows.tolist(), values, strict=True):
            with reading.named(self.place(row)):
                reading.as_numbers(np.asarray(value), self._precision, "row")
        raise ConfigError(f"{self.paths[0]}: {self.name} holds {values.dtype}, not numbers.")

    def spans(self, size: int) -> Iterator[tuple[int, int]]:
        """Stretches of `size` rows, which begin anew in each file."""
        for first, end in zip(self.starts[:-1].tolist(), self.starts[1:].tolist(), strict=True):
            yield from ((start, min(start + size, end)) for start in range(first, end, size))

    def held_within(self, most_bytes: float) -> "np.ndarray | StoredRows":
        """All rows as an array, unless they take more than `most_bytes`."""
        if len(self) * self.row_bytes > most_bytes:
            return self
        with contextlib.closing(self):
            values = np.concatenate([self.read(*span) for span in self.spans(len(self))])
        return as_words(values) if h5py.check_string_dtype(self.dtype) else self.numbers(values, np.arange(len(self)))

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].file.close()

    def _file_of(self, row: int) -> int:
        return int(self.starts.searchsorted(row, "right")) - 1

    def _dataset(self, file: int) -> h5py.Dataset:
        """Each process opens its own handle."""
        if self._opener != os.getpid() or (file not in self._open and len(self._open) >= _MOST_OPEN):
            self.close()
            self._opener = os.getpid()
        if file not in self._open:
            self._open[file] = open_file(self.paths[file])[self.name]
        return self._open[file]


class Blocks:
    """The rows cut into blocks, of which a buffer holds `capacity`."""

    fingerprinted = ("bounds",)

    def __init__(self, stored: list[StoredRows], buffer_bytes: int) -> None:
        row_bytes, chunk = sum(one.row_bytes for one in stored), max(one.chunk_rows for one in stored)
        wanted = min(_BLOCK_BYTES, buffer_bytes // _BLOCKS_IN_BUFFER)
        self.size = chunk * max(wanted // (chunk * row_bytes), 1)
        self.follow_chunks = self.size * row_bytes <= buffer_bytes or chunk == 1
        if not self.follow_chunks:
            self.size = max(buffer_bytes // row_bytes // 4, 1)
        self.capacity = max(buffer_bytes // (self.size * row_bytes), 1)
        self.bounds = np.array([*(start for start, _ in stored[0].spans(self.size)), len(stored[0])])

    def of(self, rows: np.ndarray) -> np.ndarray:
        return self.bounds.searchsorted(rows, "right") - 1

    def shuffled(self, rows: Tensor, generator: torch.Generator) -> Tensor:
        """The blocks in random order, a bufferful at a time, with the rows of each bufferful in random order.

        Any subsequence of this order, such as one rank's shares, also needs each block during one bufferful only.
        """
        rows = rows[torch.randperm(len(rows), generator=generator)]
        present, block = torch.from_numpy(self.of(rows.numpy())).unique(return_inverse=True)
        # The bufferfuls are equal in size, or the last one might hold a single block, and so a single class.
        bufferfuls = -(-len(present) // self.capacity)
        bufferful = torch.randperm(len(present), generator=generator) % max(bufferfuls, 1)
        return rows[bufferful[block].argsort(stable=True)]


class Buffer:
    """The blocks of a data set that this process has used last."""

    fingerprinted = ("_stored", "_held")

    def __init__(self, stored: StoredRows, blocks: Blocks) -> None:
        self._stored, self._blocks = stored, blocks
        self._held: OrderedDict[int, np.ndarray | None] = OrderedDict()

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        stored, wanted = self._stored, dict[int, list[int]]()
        for place, block in enumerate(self._blocks.of(rows).tolist()):
            wanted.setdefault(block, []).append(place)
        values = np.empty((len(rows), *stored.shape), stored.dtype)
        # Those that we hold come first, since loading the others pushes them out.
        for block in sorted(wanted, key=lambda block: block not in self._held):
            places = wanted[block]
            start, stop = self._blocks.bounds[block : block + 2].tolist()
            if block not in self._held and len(places) == 1 and stored.seekable:
                # One of many ranks or clients may never want a second row of this block.
                row = int(rows[places[0]])
                values[places], content = stored.read(row, row + 1), None
            else:
                content = self._held.pop(block, None)
                content = stored.read(start, stop) if content is None else content
                values[places] = content[rows[places] - start]
            self._held[block] = content
            if len(self._held) > self._blocks.capacity:
                self._held.popitem(last=False)
        return stored.numbers(values, rows)


class Hdf5Rows(Batched):
    """Inputs and targets, each either in memory or on disk."""

    fingerprinted = ("blocks", "_columns")

    def __init__(
        self, inputs: np.ndarray | StoredRows, targets: np.ndarray | StoredRows, shape: list[int], buffer_bytes: int
    ) -> None:
        on_disk = [column for column in (inputs, targets) if isinstance(column, StoredRows)]
        self.blocks = Blocks(on_disk, buffer_bytes) if on_disk else None
        self._count, self._shape = len(inputs), shape
        self._columns = [
            Buffer(column, self.blocks) if isinstance(column, StoredRows) and self.blocks else column
            for column in (inputs, targets)
        ]

    def __len__(self) -> int:
        return self._count

    def batch(self, rows: Tensor) -> tuple[Tensor, ...]:
        inputs, targets = (torch.from_numpy(column[rows.numpy()]) for column in self._columns)  # type: ignore[index]
        return inputs.view(len(rows), *self._shape), targets

    def held_targets(self) -> Tensor | None:
        return torch.from_numpy(self._columns[1]) if isinstance(self._columns[1], np.ndarray) else None

    def shuffled(self, rows: Tensor, generator: torch.Generator) -> Tensor:
        return self.blocks.shuffled(rows, generator) if self.blocks else super().shuffled(rows, generator)

"""`data.cache=true`: reads a data set once, on all cores, into memory that the workers share."""

import contextlib
import functools
import itertools
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as trees

from exptrain.data.base import Batched
from exptrain.data.loading.batches import BatchReader
from exptrain.data.loading.pickling import ArrayPickler
from exptrain.errors import ConfigError
from exptrain.system.cores import granted_cores
from exptrain.system.failure import ChildFailed, Failure
from exptrain.system.memory import free_memory
from exptrain.system.process import Channel, Child, isolated, isolated_timeout, with_messages
from exptrain.training.job import Job
from exptrain.world.memory import shared_zeros

_ROWS_AT_A_TIME, _ROWS_TO_LOOK_AT = 64, 64


class _Stacked:
    """Samples of one shape, collated once. A batch is then one `index_select` for each of its tensors."""

    def __init__(self, reader: BatchReader, count: int, structure: Any, forms: list[Any]) -> None:
        self._reader, self._structure = reader, structure
        self._tensors = [shared_zeros(count, *shape, dtype=dtype) for shape, dtype in forms]

    def fill(self, rows: Tensor, places: Tensor) -> Any:
        if (stacked := _stacked(self._reader, rows)) is None:
            return False
        structure, tensors = stacked
        if structure != self._structure or _forms(tensors) != _forms(self._tensors):
            return False
        for whole, tensor in zip(self._tensors, tensors, strict=True):
            whole[places] = tensor
        return True

    def keep(self, filled: list[Any]) -> bool:
        return all(filled)

    def batch(self, places: Tensor, rows: Tensor, epoch: int) -> Any:
        return trees.tree_unflatten([tensor.index_select(0, places) for tensor in self._tensors], self._structure)


class _Pickled:
    """Any other samples, end to end in one buffer. Python objects would be copied as the workers touch them."""

    def __init__(self, reader: BatchReader) -> None:
        self._reader = reader

    def fill(self, rows: Tensor, places: Tensor) -> Any:
        return [ArrayPickler.dumps(sample) for sample in self._reader.samples(rows.tolist(), epoch=0)]

    def keep(self, filled: list[Any]) -> bool:
        self._ends = np.cumsum([0, *(len(sample) for samples in filled for sample in samples)])
        self._buffer = memoryview(b"".join(itertools.chain(*filled)))
        return True

    def batch(self, places: Tensor, rows: Tensor, epoch: int) -> Any:
        spans = (self._ends[place : place + 2] for place in places.tolist())
        return self._reader.batch_of([pickle.loads(self._buffer[start:end]) for start, end in spans], rows, epoch)


def would_help(job: Job) -> bool:
    reader = job.readers["train"]
    is_custom = job.settings.choices["data"] in ("custom", "python") and not job.settings.data.get("cache")
    return is_custom and not isinstance(reader.dataset, Batched) and not reader.drawn_from


def fill_caches(job: Job) -> None:
    for name, part in job.data.parts():
        reader = job.readers[name]
        if len(part) and not isinstance(part.dataset, Batched):
            _cache(reader, part.rows)


def _cache(reader: BatchReader, rows: Tensor) -> None:
    structure, forms, sample_bytes = isolated(lambda: _look(reader, rows[:_ROWS_TO_LOOK_AT]))
    if (needed := sample_bytes * len(rows)) > (free := free_memory()):
        raise ConfigError(
            f"data.cache=true needs about {needed / 2**30:.1f} GB for the {reader.name} data, and "
            f"{free / 2**30:.1f} GB are free. Leave it out, and try loader.workers=1."
        )
    caches: list[_Stacked | _Pickled] = [_Pickled(reader)]
    if structure:
        caches.insert(0, _Stacked(reader, len(rows), trees.treespec_loads(structure), forms))
    cache = next(cache for cache in caches if cache.keep(_in_parallel(reader, rows, cache.fill)))
    place_of_row = torch.zeros(int(rows.max()) + 1, dtype=torch.int64).index_put_((rows,), torch.arange(len(rows)))
    reader.cached = lambda wanted, epoch: cache.batch(place_of_row.index_select(0, wanted), wanted, epoch)


def _look(reader: BatchReader, rows: Tensor) -> tuple[str | None, list[Any], int]:
    first, again = (ArrayPickler.dumps(reader.samples(rows.tolist(), epoch)) for epoch in (0, 1))
    if reader.drawn_from or first != again:
        raise _is_random(reader)
    if stacked := _stacked(reader, rows):
        with contextlib.suppress(NotImplementedError):  # For a named tuple, or another class of the user's.
            structure, tensors = stacked
            return trees.treespec_dumps(structure), _forms(tensors), sum(tensor[0].nbytes for tensor in tensors)
    return None, [], 2 * len(first) // len(rows)


def _stacked(reader: BatchReader, rows: Tensor) -> tuple[Any, list[Tensor]] | None:
    if not reader.stacks_samples:
        return None
    try:
        leaves, structure = trees.tree_flatten(reader.read(rows, epoch=0))
    except ConfigError:
        return None
    are_rows = all(type(leaf) is Tensor and not leaf.is_sparse and len(leaf) == len(rows) for leaf in leaves)
    return (structure, leaves) if are_rows else None


def _forms(tensors: list[Tensor]) -> list[Any]:
    return [(tuple(tensor.shape[1:]), tensor.dtype) for tensor in tensors]


def _is_random(reader: BatchReader) -> ConfigError:
    return ConfigError(
        f"data.cache=true needs the same sample at each reading, but the {reader.name} data draws random numbers. "
        "Leave it out, and try loader.workers=1."
    )


def _in_parallel(reader: BatchReader, rows: Tensor, fill: Callable[[Tensor, Tensor], Any]) -> list[Any]:
    chunks = torch.arange(len(rows)).split(_ROWS_AT_A_TIME)
    count, seconds = min(granted_cores(), len(chunks)), isolated_timeout.get() or 600

    def work(first: int, channel: Channel) -> None:
        for index in range(first, len(chunks), count):
            filled = fill(rows[chunks[index]], chunks[index])
            if reader.drawn_from:
                raise _is_random(reader)
            channel.send((index, filled))

    results: dict[int, Any] = {}
    children = [
        Child("a process of data.cache", functools.partial(work, first), sign_errors=False) for first in range(count)
    ]
    try:
        while len(results) < len(chunks):
            if not (ready := with_messages(children, seconds)):
                raise ChildFailed(Failure(f"data.cache made no progress for {seconds:g} s, which is trainer.timeout"))
            results.update(message for child in ready if isinstance(message := child.expect(), tuple))
    finally:
        for child in children:
            child.kill()
    return [results[index] for index in sorted(results)]

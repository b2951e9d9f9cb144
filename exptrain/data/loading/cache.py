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

from exptrain.data.base import Batched
from exptrain.data.loading.batches import BatchReader
from exptrain.data.loading.nested import map_leaves
from exptrain.data.loading.pickling import ArrayPickler
from exptrain.errors import ConfigError
from exptrain.system.cores import granted_cores
from exptrain.system.failure import ChildFailed, Failure
from exptrain.system.memory import free_memory
from exptrain.system.process import Channel, Child, isolated, isolated_timeout, with_messages

Cache = Callable[[Tensor, int], Any]
"""Gives the batch for some places among the cached rows, and an epoch."""
_ROWS_AT_A_TIME, _ROWS_TO_LOOK_AT = 64, 64


def would_help(reader: BatchReader) -> bool:
    return not (reader.cached or reader.drawn_from or isinstance(reader.dataset, Batched))


def fill_cache(reader: BatchReader, rows: Tensor, shared_zeros: Callable[..., Tensor]) -> None:
    """Reads `rows`, and makes `reader` take them from memory. `shared_zeros` allocates what forks can write to."""
    if not len(rows) or isinstance(reader.dataset, Batched):
        return
    structure, forms, sample_bytes = isolated(lambda: _look(reader, rows[:_ROWS_TO_LOOK_AT]))
    if (needed := sample_bytes * len(rows)) > (free := free_memory()):
        raise ConfigError(
            f"data.cache=true needs about {needed / 2**30:.1f} GB for the {reader.name} data, and "
            f"{free / 2**30:.1f} GB are free. Leave it out, and try loader.workers=1."
        )
    tensors = [shared_zeros(len(rows), *shape, dtype=dtype) for shape, dtype in forms]
    stacked = _stacked_cache(reader, rows, pickle.loads(structure), tensors) if structure else None
    cache = stacked or _pickled_cache(reader, rows)
    place_of_row = torch.zeros(int(rows.max()) + 1, dtype=torch.int64).index_put_((rows,), torch.arange(len(rows)))
    reader.cached = lambda wanted, epoch: cache(place_of_row.index_select(0, wanted), epoch)


def _stacked_cache(reader: BatchReader, rows: Tensor, structure: Any, wholes: list[Tensor]) -> Cache | None:
    """Samples collated once, so that a batch is one `index_select` for each tensor. None if their shapes differ."""

    def fill(places: Tensor) -> bool:
        own_structure, tensors = _stacked(reader, rows[places])
        if own_structure != structure or _forms(tensors) != _forms(wholes):
            return False
        for whole, tensor in zip(wholes, tensors, strict=True):
            whole[places] = tensor
        return True

    if not all(_in_parallel(reader, rows, fill)):
        return None
    return lambda places, _: map_leaves(structure, lambda index: wholes[index].index_select(0, places))


def _pickled_cache(reader: BatchReader, rows: Tensor) -> Cache:
    """Any samples, end to end in one buffer. Python objects would be copied as the workers touch them."""
    chunks = _in_parallel(reader, rows, lambda at: [*map(ArrayPickler.dumps, reader.samples(rows[at].tolist(), 0))])
    ends = np.cumsum([0, *map(len, itertools.chain(*chunks))])
    buffer = memoryview(b"".join(itertools.chain(*chunks)))

    def batch(places: Tensor, epoch: int) -> Any:
        samples = [pickle.loads(buffer[ends[place] : ends[place + 1]]) for place in places.tolist()]
        return reader.batch_of(samples, rows.index_select(0, places), epoch)

    return batch


def _look(reader: BatchReader, rows: Tensor) -> tuple[bytes | None, list[Any], int]:
    """The structure of a batch and the forms of its tensors, if it can be stacked, and a sample's size in bytes."""
    first, again = (ArrayPickler.dumps(reader.samples(rows.tolist(), epoch)) for epoch in (0, 1))
    if reader.drawn_from or first != again:
        raise _is_random(reader)
    structure, tensors = _stacked(reader, rows)
    if tensors:
        with contextlib.suppress(pickle.PicklingError, AttributeError):  # A container class that has no global name.
            return pickle.dumps(structure), _forms(tensors), sum(tensor[0].nbytes for tensor in tensors)
    return None, [], 2 * len(first) // len(rows)


def _stacked(reader: BatchReader, rows: Tensor) -> tuple[Any, list[Tensor]]:
    """The batch with an index in place of each tensor, and the tensors. There are none if it holds anything else."""
    leaves: list[Any] = []

    def index_of(leaf: Any) -> int:
        leaves.append(leaf)
        return len(leaves) - 1

    structure = None
    with contextlib.suppress(ConfigError):
        structure = map_leaves(reader.read(rows, epoch=0), index_of) if reader.stacks_samples else None
    are_rows = all(type(leaf) is Tensor and not leaf.is_sparse and len(leaf) == len(rows) for leaf in leaves)
    return structure, leaves if are_rows else []


def _forms(tensors: list[Tensor]) -> list[Any]:
    return [(tuple(tensor.shape[1:]), tensor.dtype) for tensor in tensors]


def _is_random(reader: BatchReader) -> ConfigError:
    return ConfigError(
        f"data.cache=true needs the same sample at each reading, but the {reader.name} data draws random numbers. "
        "Leave it out, and try loader.workers=1."
    )


def _in_parallel(reader: BatchReader, rows: Tensor, fill: Callable[[Tensor], Any]) -> list[Any]:
    chunks = torch.arange(len(rows)).split(_ROWS_AT_A_TIME)
    count, seconds = min(granted_cores(), len(chunks)), isolated_timeout.get() or 600

    def work(first: int, channel: Channel) -> None:
        for index in range(first, len(chunks), count):
            filled = fill(chunks[index])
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

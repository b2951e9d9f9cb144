"""The random generators that a user's data set may draw from."""

import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

_DEEPEST = 5
_LONGEST_LIST = 64


class Stream(NamedTuple):
    seed: Callable[[int], Any]
    state: Callable[[], Any]


def streams_of(dataset: Any) -> list[Stream]:
    """The three global generators, and those that the data set or its transforms keep as attributes."""
    found = [torch.default_generator, np.random.mtrand._rand, random._inst]  # type: ignore[attr-defined]
    found += [value for value in attributes(dataset) if not any(value is known for known in found)]
    return [stream for stream in map(_as_stream, found) if stream]


def attributes(value: Any, depth: int = 0, seen: set[int] | None = None) -> Iterator[Any]:
    """`value` and what it holds, not following the long lists that hold the samples themselves."""
    seen = set() if seen is None else seen
    if id(value) in seen or depth > _DEEPEST or isinstance(value, type | type(random)):
        return
    seen.add(id(value))
    yield value
    held = value if isinstance(value, list | tuple | dict) else getattr(value, "__dict__", {})
    if len(held) <= _LONGEST_LIST or held is not value:
        for item in held.values() if isinstance(held, dict) else held:
            yield from attributes(item, depth + 1, seen)


def _as_stream(value: Any) -> Stream | None:
    if isinstance(value, torch.Generator):
        return Stream(value.manual_seed, lambda: value.get_state().numpy().tobytes())
    if isinstance(value, np.random.RandomState):
        return Stream(value.seed, lambda: _comparable(value.get_state(legacy=False)))
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return Stream(lambda seed: setattr(bits, "state", type(bits)(seed).state), lambda: _comparable(bits.state))
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return Stream(value.seed, value.getstate)
    return None


def _comparable(state: Any) -> Any:
    if isinstance(state, dict):
        return [_comparable(item) for item in state.values()]
    return state.tobytes() if isinstance(state, np.ndarray) else state

"""The random generators that a user's data set may draw from."""

import contextlib
import itertools
import random
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from exptrain.system.failure import is_users_file

_GENERATORS = (torch.Generator, np.random.RandomState, np.random.Generator, random.Random)
_DEEPEST = 5
_LONGEST_LIST = 64
_is_users: dict[str, bool] = {}


class RandomGenerator(NamedTuple):
    seed: Callable[[int], Any]
    state: Callable[[], Any]


def generators_of(dataset: Any) -> dict[str, RandomGenerator]:
    """By name: the global generators, those that the data set holds, and those at the top of the user's modules."""
    return {name: _wrapped(value) for name, value in _find(dataset).items()}


@contextlib.contextmanager
def generators_kept(owner: Any) -> Iterator[None]:
    """Afterwards, all that `generators_of` finds are as they were."""
    with contextlib.ExitStack() as afterwards:
        for value in _find(owner).values():
            if isinstance(value, torch.Generator | np.random.RandomState):
                afterwards.callback(value.set_state, value.get_state())  # type: ignore[arg-type]
            elif isinstance(value, np.random.Generator):
                afterwards.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
            else:
                afterwards.callback(value.setstate, value.getstate())
        yield


def _find(dataset: Any) -> dict[str, Any]:
    found = {"torch": torch.default_generator, "numpy": np.random.mtrand._rand, "random": random._inst}  # type: ignore[attr-defined]
    held = [item for value in attributes(dataset) for item in (value, *vars(type(value)).values())]
    found |= {f"attribute {n}": value for n, value in enumerate(v for v in held if type(v) in _GENERATORS)}
    for module_name in _users_modules():
        members = getattr(sys.modules.get(module_name), "__dict__", {})
        found |= {f"{module_name}.{name}": v for name, v in members.items() if type(v) in _GENERATORS}
    names = {id(value): name for name, value in reversed(found.items())}
    return {name: value for name, value in found.items() if names[id(value)] == name}


def _users_modules() -> list[str]:
    """Each module is checked only once: there are thousands, and touching them in a fork copies their memory."""
    for name in sys.modules.keys() - _is_users.keys():
        module = sys.modules[name]
        _is_users[name] = type(module) is ModuleType and (
            name == "__main__" or is_users_file(vars(module).get("__file__"))
        )
    return sorted(itertools.compress(_is_users, _is_users.values()))


def attributes(
    value: Any, members: Callable[[Any], Any] = vars, depth: int = 0, seen: set[int] | None = None
) -> Iterator[Any]:
    """`value` and what it holds, without the long lists of samples. `members` gives an object's attributes by name."""
    seen = set() if seen is None else seen
    if id(value) in seen or depth > _DEEPEST or isinstance(value, type | ModuleType):
        return
    seen.add(id(value))
    yield value
    held = value if isinstance(value, list | tuple | dict) else members(value) if hasattr(value, "__dict__") else {}
    if len(held) <= _LONGEST_LIST or held is not value:
        for item in held.values() if isinstance(held, dict) else held:
            yield from attributes(item, members, depth + 1, seen)


def _wrapped(value: Any) -> RandomGenerator:
    if isinstance(value, torch.Generator):
        return RandomGenerator(value.manual_seed, lambda: value.get_state().numpy().tobytes())
    if isinstance(value, np.random.RandomState):
        return RandomGenerator(value.seed, lambda: _comparable(value.get_state(legacy=False)))
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return RandomGenerator(
            lambda seed: setattr(bits, "state", type(bits)(seed).state), lambda: _comparable(bits.state)
        )
    return RandomGenerator(value.seed, value.getstate)


def _comparable(state: Any) -> Any:
    if isinstance(state, dict):
        return [_comparable(item) for item in state.values()]
    return state.tobytes() if isinstance(state, np.ndarray) else state

"""Walking a nested batch: tuples, lists and mappings of tensors, in any depth."""

import copy
from collections.abc import Callable, MutableMapping
from typing import Any


def map_leaves(value: Any, change: Callable[[Any], Any], is_leaf: Callable[[Any], bool] = lambda _: False) -> Any:
    """A copy of `value`, in the same container types, with `change` applied to all that is no container.

    A container that stands in several places, as a graph's node does, is copied once and does so in the copy too.
    """
    return _mapped(value, change, is_leaf, {})


def _mapped(
    value: Any, change: Callable[[Any], Any], is_leaf: Callable[[Any], bool], copies: dict[int, tuple[Any, Any]]
) -> Any:
    if id(value) in copies:
        return copies[id(value)][1]
    if is_leaf(value):
        return change(value)
    if type(value) is tuple or (isinstance(value, tuple) and hasattr(value, "_make")):
        changed = getattr(value, "_make", tuple)([_mapped(item, change, is_leaf, copies) for item in value])
        return copies.setdefault(id(value), (value, changed))[1]
    if isinstance(value, MutableMapping | list):
        changed = copy.copy(value)
        copies[id(value)] = value, changed  # Holding the original keeps its id from being used again.
        for key in list(value) if isinstance(value, MutableMapping) else range(len(value)):
            changed[key] = _mapped(value[key], change, is_leaf, copies)
        return changed
    return change(value)

"""Walking a nested batch: tuples, lists and mappings of tensors, in any depth."""

import copy
from collections.abc import Callable, MutableMapping
from typing import Any


def map_leaves(value: Any, change: Callable[[Any], Any], is_leaf: Callable[[Any], bool] = lambda _: False) -> Any:
    """A copy of `value`, in the same container types, with `change` applied to all that is no container."""
    if is_leaf(value):
        return change(value)
    if type(value) in (tuple, list) or (isinstance(value, tuple) and hasattr(value, "_make")):
        return getattr(value, "_make", type(value))([map_leaves(item, change, is_leaf) for item in value])
    if isinstance(value, MutableMapping | list):
        changed = copy.copy(value)
        for key in list(value) if isinstance(value, MutableMapping) else range(len(value)):
            changed[key] = map_leaves(value[key], change, is_leaf)
        return changed
    return change(value)

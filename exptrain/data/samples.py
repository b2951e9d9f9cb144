"""Samples that are no pairs: dicts, and PyTorch Geometric's graphs. Neither library is imported for this."""

from collections.abc import Mapping
from typing import Any

_LABEL_KEYS = ("labels", "label")


def is_graph(value: Any) -> bool:
    """PyTorch Geometric's `Data`, `HeteroData` and `Batch`."""
    return hasattr(type(value), "edge_stores")


def label_key(sample: Mapping[str, Any]) -> str | None:
    return next((key for key in _LABEL_KEYS if key in sample), None)


def target_of(sample: Any) -> Any:
    """The second half of a pair, a dict's `labels` or `label`, or a graph's `y`. None if there is none."""
    if isinstance(sample, Mapping):
        return sample[key] if (key := label_key(sample)) else None
    if is_graph(sample):
        return getattr(sample, "y", None)
    return sample[1] if isinstance(sample, tuple | list) and len(sample) == 2 else None

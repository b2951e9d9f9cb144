"""Values as bytes that `torch.load` takes with `weights_only=True`, which runs no code from the file."""

import collections
import io
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor, nn

from exptrain.data.loading.nested import map_leaves

_TAG = "exptrain.type"
_SIMPLE = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, torch.Size)
_NESTING = (dict, collections.OrderedDict, list, tuple)
_NUMPY: list[Any] = [np.ndarray, np.dtype, np.zeros(0).__reduce__()[0], np.int8(0).__reduce__()[0]]
_NUMPY += [type(np.dtype(code)) for code in "?bBhHiIlLefdFDU"]


def write(value: Any, file: BinaryIO, *, plain: bool = False) -> None:
    """Unless it is to stay `plain`, for other programs to read, containers that torch refuses are written as lists."""
    try:
        torch.save(value if plain else _encoded(value), file)
    except RuntimeError as error:  # After a failed write, torch fails to end the file, and that hides the cause.
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise


def to_bytes(value: Any, *, plain: bool = False) -> bytes:
    write(value, stream := io.BytesIO(), plain=plain)
    return stream.getvalue()


def without_surroundings(tensor: Tensor) -> Tensor:
    """A contiguous tensor's own memory, uncopied. Saving a view would save all the storage behind it."""
    start = int(tensor.storage_offset()) * tensor.element_size()
    own = tensor.untyped_storage()[start : start + tensor.nbytes]
    return tensor.new_empty(0).set_(own).view(tensor.shape)


def from_bytes(content: bytes) -> Any:
    return load(io.BytesIO(content))


def load(file: Path | io.BytesIO) -> Any:
    with torch.serialization.safe_globals(_NUMPY):
        return _decoded(torch.load(file, weights_only=True))


def is_data(value: Any) -> bool:
    """Whether it is only tensors, arrays, numbers and text, in Python's own containers."""
    if type(value) in (dict, collections.OrderedDict):
        return all(map(is_data, value)) and all(map(is_data, value.values()))
    if type(value) in (list, tuple, set, collections.deque):
        return all(map(is_data, value))
    is_array = isinstance(value, np.ndarray | np.generic) and type(value.dtype) in _NUMPY
    return is_array or type(value) in _SIMPLE or (isinstance(value, Tensor) and not isinstance(value, nn.Parameter))


def obstacle(value: Any, path: str) -> str | None:
    """Names the innermost part of `value` that would not come back from a file."""
    if isinstance(value, Tensor) or is_data(value):
        return None
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list | tuple) else ()
    if found := next(filter(None, (obstacle(item, f"{path}[{key!r}]") for key, item in items)), None):
        return found
    try:
        from_bytes(to_bytes(map_leaves(value, lambda item: None if isinstance(item, Tensor) else item)))
    except Exception:
        return f"{path}, which is a {type(value).__name__}"
    return None


def _encoded(value: Any) -> Any:
    if isinstance(value, collections.deque):
        return {_TAG: "deque", "items": [_encoded(item) for item in value], "maxlen": value.maxlen}
    if isinstance(value, collections.defaultdict):
        value = dict(value)
    if isinstance(value, Tensor):
        return value.detach() if value.grad_fn else value
    return _mapped(value, _encoded)


def _decoded(value: Any) -> Any:
    if type(value) is dict and value.get(_TAG) == "deque":
        return collections.deque(map(_decoded, value["items"]), value["maxlen"])
    return _mapped(value, _decoded)


def _mapped(value: Any, change: Any) -> Any:
    """One level of a container. A state dict keeps the versions that it carries in an attribute."""
    return map_leaves(value, change, lambda item: item is not value) if type(value) in _NESTING else value

"""Arrays from `.pt`, `.npz` and `.npy` files, read without running any code that they hold."""

import contextlib
import functools
import math
import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import BeforeValidator

from exptrain.errors import ConfigError, suggest
from exptrain.system.memory import free_memory, memory_limit


def _one_name(value: Any) -> Any:
    if isinstance(value, list) and len(value) != 1:
        raise ValueError("should name one array. Join several into one first")
    return value[0] if isinstance(value, list) else value


Name = Annotated[str, BeforeValidator(_one_name)]
"""The name of one array, which may be written as a list of one."""

USUAL_NAMES = {
    "inputs": {"x", "input", "inputs", "data", "features", "image", "images", "signal", "signals", "lr", "arr_0"},
    "targets": {"y", "target", "targets", "label", "labels", "output", "outputs", "hr", "arr_1"},
}
_DEEPEST = 32
_SURELY_FITS = 1 << 24  # Asking how much memory is free takes longer than reading a small file.


@contextlib.contextmanager
def named(what: object) -> Iterator[None]:
    """Prefixes the message of a ConfigError with the name of a file or data set."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{what}: {error}") from None


def load(path: str | Path) -> Any:
    """What the file holds. Its first bytes tell its format, since `torch.save` and `np.savez` take any name."""
    try:
        with open(path, "rb") as file:  # noqa: PTH123  A Path for each of a million files is slow.
            start = file.read(6)
            file.seek(0)
            if start == b"\x93NUMPY":
                return np.load(path, mmap_mode="r", allow_pickle=False)
            if start.startswith(b"PK") and (arrays := _unzipped(file)) is not None:
                return arrays
            file.seek(0)
            with torch.serialization.safe_globals(_numpy_types()):
                return torch.load(file, map_location="cpu", weights_only=True)
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(_why_unreadable(error)) from None


def pick(content: Any, key: str, name: str | None) -> Any:
    """The part of a file's content that `data.inputs` or `data.targets` names, or else the usual one."""
    if isinstance(content, Mapping):
        by_name = {str(own): value for own, value in content.items()}
        return by_name[choose(list(by_name), key, name)]
    count = len(content) if isinstance(content, list | tuple) or getattr(content, "ndim", 0) > 0 else 1
    if name is None and count == 2:
        return content[int(key == "targets")]
    if name is not None and name.isdecimal() and int(name) < count > 1:
        return content[int(name)]
    raise ConfigError(
        f"it holds a {type(content).__name__} of length {count}"
        + (", not a pair (input, target) or a dict. " if name is None else f", which has no data.{key}={name}. ")
        + "In a longer tuple, data.inputs and data.targets name the places, counted from 0."
    )


def choose(names: Sequence[str], key: str, name: str | None) -> str:
    if name in names:
        return str(name)
    wanted = USUAL_NAMES[key] if name is None else {name.strip().lower()}
    found = [own for own in names if own.strip().lower() in wanted]
    if len(found) == 1:
        return found[0]
    if name is None:
        raise ConfigError(f"which array holds the {key}? Set data.{key}. {suggest('', names)}")
    raise ConfigError(f"data.{key}={name} is not in it. {suggest(name, names)}")


def as_array(value: Any, role: str) -> np.ndarray:
    """Numbers or text, from a tensor, an array, a plain value, or lists of them."""
    shape, first = list[int](), value
    while isinstance(first, list | tuple) and first and len(shape) <= _DEEPEST:
        shape.append(len(first))
        first = first[0]
    shape += getattr(first, "shape", ())
    if len(shape) > _DEEPEST or (math.prod(shape) > memory_limit() // 4 and not isinstance(value, np.memmap)):
        raise ConfigError(f"the {role} has over {_DEEPEST} dimensions, or is too large for this machine's memory.")
    try:
        array = np.asarray(_without_tensors(value) if isinstance(first, torch.Tensor) else value)
    except (ValueError, TypeError, RuntimeError):
        raise ConfigError(f"the {role} is no array: its parts differ in length or type.") from None
    if array.dtype.kind not in "biufSU" or not array.size:
        found = "empty" if not array.size else f"a {type(value).__name__} of type {array.dtype}"
        raise ConfigError(f"the {role} is {found}, not an array of real numbers.")
    return array


def as_numbers(array: np.ndarray, dtype: torch.dtype, role: str, rows: Any = None) -> np.ndarray:
    """Floats in `dtype`, and all finite. Whole numbers, such as token ids, stay whole. `rows` names the rows."""
    if array.dtype.kind not in "biuf":
        raise ConfigError(f"the {role} holds {'text' if array.dtype.kind in 'SUO' else array.dtype}, not numbers.")
    if array.dtype.kind != "f":
        is_rare = array.dtype.kind == "u" and array.dtype.itemsize > 1  # torch can do little with these.
        return array.astype(np.int64 if is_rare else array.dtype.newbyteorder("="), copy=False)
    with np.errstate(over="ignore"):
        numbers = array.astype(floats(dtype), copy=False)
    if not np.isfinite(numbers).all():
        place = [int(index) for index in np.argwhere(~np.isfinite(numbers))[0]]
        value = array[tuple(place)]
        row = "" if rows is None else f" in row {rows[place.pop(0)]}"
        raise ConfigError(f"the {role} holds {value}{row}{f' at {place}' if place else ''}. Replace or remove it.")
    return numbers


def floats(dtype: torch.dtype) -> np.dtype:
    return np.dtype(np.float64 if dtype == torch.float64 else np.float32)


def fits(shape: Sequence[int], trained: Sequence[int] | None) -> bool:
    """Whether a sample can be given the shape that a model was built for. A transposed one would be scrambled."""
    if trained is None:
        return True
    ours, theirs = ([size for size in sizes if size != 1] for sizes in (shape, trained))
    return ours == theirs or (len(ours) == 1 and ours[0] == math.prod(trained))


def check_fits(shape: Sequence[int], trained: Sequence[int] | None) -> None:
    if not fits(shape, trained):
        raise ConfigError(f"an input has the shape {list(shape)}, but the model was trained on {trained}.")


def _without_tensors(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_without_tensors(item) for item in value]
    if not isinstance(value, torch.Tensor):
        return value
    return (value.float() if value.dtype == torch.bfloat16 else value).to_dense().numpy(force=True)


def _unzipped(file: Any) -> dict[str, np.ndarray] | None:
    """The arrays of an npz archive, or None for one of torch's, whose checksums `torch.load` would not look at."""
    with zipfile.ZipFile(file) as archive:
        members = archive.infolist()
        _refuse_if_too_large(archive)
        if all(member.filename.endswith(".npy") for member in members):
            read = np.lib.format.read_array
            return {member.filename[:-4]: read(archive.open(member), allow_pickle=False) for member in members}
        for member in members:
            if member.CRC and "/data" in member.filename:
                with archive.open(member) as content:
                    while content.read(1 << 20):
                        pass
    return None


def _refuse_if_too_large(archive: zipfile.ZipFile) -> None:
    """By what the archive says of itself. zipfile holds a member to its stated size, if it is stored or deflated."""
    members = archive.infolist()
    if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
        raise ConfigError("it is packed by a method whose size cannot be checked. Save it with np.savez_compressed.")
    if (unpacked := sum(member.file_size for member in members)) <= _SURELY_FITS:
        return
    # The arrays are copied once more, and bytes become floats of four times their size.
    values = max(_values_in(archive, member) for member in members)
    if (needed := max(2 * unpacked, 4 * values)) > (free := free_memory()):
        raise ConfigError(
            f"it is too large: it unpacks to {unpacked / 1e9:,.1f} GB, which takes {needed / 1e9:,.1f} GB of memory "
            f"to use, and {free / 1e9:,.1f} GB are free. Use HDF5, or smaller files."
        )


def _values_in(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> int:
    if not member.filename.endswith(".npy"):
        return 0
    with archive.open(member) as content:
        # Later versions are for headers of over 64 kB, or names of fields: no array of numbers needs one.
        is_usual = np.lib.format.read_magic(content) == (1, 0)
        return math.prod(np.lib.format.read_array_header_1_0(content)[0]) if is_usual else 0


@functools.cache
def _numpy_types() -> list[Any]:
    """What rebuilds arrays of numbers and text, under the names of numpy 1 and 2. Arrays of objects stay refused."""
    rebuilders: list[Any] = [np.zeros(1).__reduce__()[0], np.float64().__reduce__()[0]]
    renamed = [(call, f"numpy.{core}.multiarray.{call.__name__}") for call in rebuilders for core in ("core", "_core")]
    return [*renamed, np.ndarray, np.dtype, *{type(np.dtype(code)) for code in "?bBhHiIlLqQefdSU"}]


def _why_unreadable(error: Exception) -> str:
    text = str(error)
    if isinstance(error, OSError) and error.filename:
        return f"it cannot be opened ({error.strerror})."
    if kind := re.search(r"GLOBAL (\S+)|(ObjectDType|[Oo]bject arrays|Python objects)", text):
        held = kind[1] or "arrays of Python objects"
        return f"it holds {held}, and loading that could run code. Save tensors, numeric arrays or lists."
    cause = "it is not what torch.save or np.savez writes" if isinstance(error, pickle.UnpicklingError) else text
    return f"it is damaged ({' '.join(cause.split())[:160] or 'it ends too soon'}). Write it again, or remove it."

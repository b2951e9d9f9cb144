"""Tells whether a run that resumes has the data that it had.

It covers the parts' rows, their first samples, the arrays that hold a row for each sample, and the files that the
config names. Floating-point values may differ by rounding, as they do between processors.

A data set lists the attributes that hold its arrays in the class attribute `fingerprinted`. Saved fingerprints depend
on the order of that list, and on the wording of their own keys, so neither may change.
"""

import glob
import itertools
import math
import os
import zlib
from collections.abc import Iterable, Iterator, Sized
from pathlib import Path
from typing import Any

import numpy as np
import torch

from exptrain.config.resolved import flatten
from exptrain.config.settings import Settings
from exptrain.data.base import Data
from exptrain.data.loading.batches import BatchReader
from exptrain.data.loading.generators import attributes
from exptrain.errors import ConfigError
from exptrain.storage.folder import is_file_checksum

Fingerprint = dict[str, Any]

_FIRST_SAMPLES = 3
_MOST_VALUES = 1 << 26
_MOST_LISTED, _MOST_FILES, _PIECES = 200_000, 1000, 16
_FEW_FILES, _BYTES_OF_FEW, _BYTES_OF_MANY = 16, 1 << 25, 1 << 16
_ROUNDING = 2e-6


def fingerprint(settings: Settings, data: Data, readers: dict[str, BatchReader], run_folder: Path) -> Fingerprint:
    marks: Fingerprint = {}
    for name, part in data.parts():
        marks[f"the number or choice of {name} samples"] = _mark([part.rows])
        if not len(part):
            continue
        batch_size = (name != "train" and data.evaluation_batch_size) or settings.trainer.batch_size
        rows = part.rows[: min(_FIRST_SAMPLES, batch_size)]
        first, again = (_mark(attributes(readers[name].read(rows, epoch=-1))) for _ in range(2))
        if first == again:  # Else it draws from a generator that we cannot seed.
            marks[f"the first {name} samples"] = first
        if name == "train" or part.dataset is not data.train.dataset:
            marks[f"the values in the {name} data set"] = _mark(_row_arrays(part.dataset))
    for key, value in flatten(settings.data, "data."):
        if isinstance(value, str) and value and not key.endswith("_target_"):
            marks |= _file_marks(key, value, run_folder)
    return marks


def differences(before: Fingerprint, now: Fingerprint) -> list[str]:
    """New files, such as a cache, do not count: if they are samples, that shows in the number of samples."""
    changed = [what for what in now if what in before and _differ(before[what], now[what])]
    return changed + [f"{what} is missing" for what in before if now and is_file_checksum(what) and what not in now]


def refuse_other_data(before: Fingerprint, now: Fingerprint) -> None:
    if changed := differences(before, now):
        raise ConfigError(
            f"The data has changed since training began: {changed[0]}. Put the old data back, or name where it is "
            "now. If you know that it is the same, add trainer.check_data=false."
        )


def _differ(old: list[float], new: list[float]) -> bool:
    return old[0] != new[0] or abs(old[1] - new[1]) > _ROUNDING * new[2]


def _fingerprinted(value: Any) -> dict[str, Any]:
    """The attributes that an object's own class names in `fingerprinted`, or else all of them."""
    names = vars(type(value)).get("fingerprinted")
    return vars(value) if names is None else {name: getattr(value, name) for name in names}


def _row_arrays(dataset: Any) -> Iterator[Any]:
    held = list(attributes(dataset, _fingerprinted))
    inner = (value for value in held if isinstance(value, torch.utils.data.Dataset))
    lengths = {len(dataset)} | {len(value) for value in inner if isinstance(value, Sized)}
    for value in held:
        is_array = isinstance(value, torch.Tensor) or type(value) is np.ndarray  # A memmap counts as a file.
        if is_array and value.ndim and len(value) in lengths:
            yield value[:: math.prod(value.shape) // _MOST_VALUES + 1]


def _mark(values: Iterable[Any]) -> list[float]:
    """A checksum of all that is exact, and a random projection and the norm of all that is floating point."""
    checksum, projection, squares = 0, 0.0, 0.0
    random = np.random.RandomState(0)  # The legacy generator's values never change.
    direction = torch.from_numpy(random.uniform(-1, 1, 65_521))
    for value in values:
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.dtype.isnative:
            value = torch.from_numpy(np.ascontiguousarray(value))
        if isinstance(value, str | int):
            checksum = zlib.crc32(repr(value).encode(), checksum)
        elif isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_complex():
            flat = value.detach().reshape(-1)
            if not flat.is_floating_point():
                checksum = zlib.crc32(flat.contiguous().numpy().data, checksum)
                continue
            for chunk in flat.split(len(direction)):
                finite = chunk.double().nan_to_num(0.0, 0.0, 0.0).clamp(-1e100, 1e100)
                projection += random.uniform(0.5, 1) * float(finite @ direction[: len(finite)])
                squares += float(finite @ finite)
    return [checksum, projection, math.sqrt(squares)]


def _file_marks(key: str, value: str, run_folder: Path) -> Fingerprint:
    root = Path(value).expanduser()
    if os.path.isdir(root):  # noqa: PTH112  Unlike `Path`'s, these never raise for a value that is no path.
        # A folder that holds the run holds much that is not data, and that changes.
        found = {} if run_folder.resolve().is_relative_to(root.resolve()) else _listed(root)
    elif os.path.isfile(root):  # noqa: PTH113
        found = {"the file": root}
    else:
        matches = map(Path, glob.iglob(str(root))) if key == "data.path" else ()  # noqa: PTH207
        found = {path.name: path for path in sorted(matches) if path.is_file()}
    chosen = list(found.items())[:: len(found) // _MOST_FILES + 1]
    budget, how = (_BYTES_OF_FEW, "") if len(chosen) <= _FEW_FILES else (_BYTES_OF_MANY, ", one of many")
    return {f"{name} in {key}{how}": [_checksum(path, budget), 0.0, 0.0] for name, path in chosen}


def _listed(root: Path) -> dict[str, Path]:
    def walk() -> Iterator[str]:
        for folder, inner, names in os.walk(root):
            inner[:] = sorted(name for name in inner if not name.startswith((".", "__")))
            yield from (f"{folder}/{name}" for name in sorted(names) if not name.startswith("."))

    paths = list(itertools.islice(walk(), _MOST_LISTED))
    return {str(path.relative_to(root)): path for path in map(Path, paths[:: len(paths) // _MOST_FILES + 1])}


def _checksum(path: Path, budget: int) -> int:
    """Of the size and the content, or of evenly spread pieces of it where it is over `budget`."""
    if not path.is_file() or not os.access(path, os.R_OK):
        return 0
    size = path.stat().st_size
    checksum, stride = zlib.crc32(str(size).encode()), max(-(-size // _PIECES), 4096)
    with path.open("rb") as file:
        for start in range(0, size, stride):
            file.seek(start)
            checksum = zlib.crc32(file.read(min(stride, budget // _PIECES)), checksum)
    return checksum

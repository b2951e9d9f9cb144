"""One pass over a folder of samples, which checks each file and keeps them all if they fit."""

import numpy as np
import torch
from torch import Tensor

from exptrain.data.arrays import reading
from exptrain.data.arrays.targets import as_words
from exptrain.data.base import Batched
from exptrain.data.paths import Found
from exptrain.errors import ConfigError

_ROLES = ("input", "target")
_GLIMPSE_BYTES = 1 << 24


class SampleArrays:
    """The inputs or the targets of all samples: one array while their shapes agree, and else a list."""

    fingerprinted = ("held",)

    def __init__(self, first: np.ndarray, count: int, dtype: torch.dtype) -> None:
        self.shape: tuple[int, ...] | None = first.shape
        self.dtype, self._floats, self._count = first.dtype, reading.floats(dtype), count
        self.held: np.ndarray | list[np.ndarray] | None = None
        self.nbytes = first.nbytes * count
        """What holding all would take, as far as is known."""

    def hold(self) -> None:
        assert self.shape is not None
        self.held = np.zeros((self._count, *self.shape), self.dtype)

    def add(self, row: int, array: np.ndarray) -> None:
        if array.dtype != self.dtype:  # A list of whole numbers in one file must not cut off another's fractions.
            dtype = self._floats if "f" in (array.dtype.kind, self.dtype.kind) else np.result_type(self.dtype, array)
            self.nbytes, self.dtype = self.nbytes * dtype.itemsize // self.dtype.itemsize, dtype
            if isinstance(self.held, np.ndarray):
                self.held = self.held.astype(dtype, copy=False)
        if self.shape is not None and array.shape != self.shape:
            self.shape, self.nbytes = None, self.nbytes * row // self._count
            if self.held is not None:
                self.held = [np.array(earlier) for earlier in self.held[:row]]
        self.nbytes += array.nbytes if self.shape is None else 0
        if isinstance(self.held, list):
            self.held.append(array)
        elif self.held is not None:
            self.held[row] = array


class Samples(Batched):
    """Reads and checks all files. Forked workers never write to what is held, so they share one copy of it."""

    fingerprinted = ("inputs", "targets")

    def __init__(
        self, found: Found, inputs: str | None, targets: str | None, dtype: torch.dtype, budget: int, same_shape: bool
    ) -> None:
        self.found, self._input_name, self._target_name, self._dtype = found, inputs, targets, dtype
        first = self._read(0)
        self.inputs, self.targets = (SampleArrays(array, len(self), dtype) for array in first)
        if are_labels := first[1].size == 1:
            self.targets.hold()
        large = [self.inputs] if are_labels else [self.inputs, self.targets]
        if self.nbytes <= budget:
            for column in large:
                column.hold()
        for row in range(len(self)):
            pair = self._read(row)
            for role, column, array, usual in zip(_ROLES, (self.inputs, self.targets), pair, first, strict=True):
                array = array.reshape(usual.shape) if array.size == usual.size == 1 else array
                self._check_alike(row, role, array, usual, same_shape)
                column.add(row, array)
            if self.nbytes > budget:
                for column in large:
                    column.held = None

    @property
    def nbytes(self) -> int:
        return self.inputs.nbytes + self.targets.nbytes

    def __len__(self) -> int:
        return len(self.found.names)

    def path(self, row: int) -> str:
        return f"{self.found.folder}/{self.found.names[row]}"

    def batch(self, rows: Tensor) -> tuple[Tensor, ...]:
        pairs = [self._read(row) for row in rows.tolist()] if self.inputs.held is None else []
        tensors = []
        for place, column in enumerate((self.inputs, self.targets)):
            if isinstance(column.held, np.ndarray):
                values = column.held[rows.numpy()]
            else:
                each = [pair[place] for pair in pairs] if column.held is None else [column.held[row] for row in rows]
                values = np.stack(each).astype(column.dtype, copy=False)
            tensors.append(torch.from_numpy(values))
        return tuple(tensors)

    def held_targets(self) -> Tensor | None:
        return torch.from_numpy(self.targets.held) if isinstance(self.targets.held, np.ndarray) else None

    def replace_targets(self, codes: np.ndarray) -> None:
        self.targets.held, self.targets.shape = codes, ()

    def some_targets(self) -> np.ndarray:
        """All if each is one value; else the first, which are enough to tell the task."""
        if isinstance(self.targets.held, np.ndarray) and self.targets.held[0].size == 1:
            return self.targets.held
        some, spent, held = [], 0, self.targets.held
        for row in range(min(len(self), 1000)):
            some.append(self._read(row)[1] if held is None else held[row])
            if (spent := spent + some[-1].nbytes) > _GLIMPSE_BYTES:
                break
        return np.stack(some) if self.targets.shape else np.concatenate([one.ravel() for one in some])[None]

    def _read(self, row: int) -> tuple[np.ndarray, np.ndarray]:
        with reading.named(path := self.path(row)):
            content = reading.load(path)
            values = reading.as_array(reading.pick(content, "inputs", self._input_name), "input")
            target = reading.as_array(reading.pick(content, "targets", self._target_name), "target")
            is_text = target.dtype.kind in "SU"
            target = as_words(target) if is_text else reading.as_numbers(target, self._dtype, "target")
            return reading.as_numbers(values, self._dtype, "input"), target

    def _check_alike(self, row: int, role: str, array: np.ndarray, usual: np.ndarray, same_shape: bool) -> None:
        if (array.dtype.kind == "U") != (usual.dtype.kind == "U"):
            ours, theirs = ("text" if one.dtype.kind == "U" else "numeric" for one in (array, usual))
            raise ConfigError(f"{self.path(row)}: the {role} is {ours}, but {theirs} in {self.path(0)}.")
        if same_shape and array.shape != usual.shape:
            raise ConfigError(
                f"{self.path(row)}: the {role} has the shape {list(array.shape)}, but {list(usual.shape)} in "
                f"{self.path(0)}. Samples that differ in shape need strategy=pool and a model of your own."
            )

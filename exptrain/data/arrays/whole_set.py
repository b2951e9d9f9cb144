"""Files with a row for each sample: `set.npz`, or `train.pt` and `test.pt`, or `x.npy` and `y.npy`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from exptrain.data.arrays import predictions, reading
from exptrain.data.arrays.names import AUTO, ArrayNames, role_of
from exptrain.data.arrays.targets import as_words, interpret
from exptrain.data.base import Data, Fitted, Tensors
from exptrain.data.parts import parts_in_names
from exptrain.data.paths import Found
from exptrain.data.split import Splitter
from exptrain.errors import ConfigError
from exptrain.system.wording import listed


def is_whole_set(found: Found) -> bool:
    """Whether the files are too few to be samples: one, one for each part, or one for each role in each part."""
    kinds = {(part, role_of(name)) for name, part in zip(found.names, parts_in_names(found.names), strict=True)}
    are_named = len(kinds) == len(found.names) and (None, None) not in kinds
    return len(found.names) == 1 or (are_named and not any("/" in name for name in found.names))


class WholeSet:
    """The arrays of all the files by name. With several files, a name starts with its file's, as `test/x` does."""

    def __init__(self, found: Found) -> None:
        self._arrays: dict[str, Any] = {}
        self._has_several_files = len(found.names) > 1
        for name in found.names:
            with reading.named(found.folder / name):
                content = reading.load(found.folder / name)
            if isinstance(content, tuple | list) and len(content) == 2:
                content = dict(zip(("inputs", "targets"), content, strict=True))
            stem = Path(name).stem
            if isinstance(content, Mapping):
                self._arrays |= {f"{stem}/" * self._has_several_files + str(key): one for key, one in content.items()}
            else:
                self._arrays[stem] = content
        self.path = found.folder / ("" if self._has_several_files else found.names[0])
        self.names = ArrayNames(self.path, list(self._arrays))

    def find(self, key: str, name: str | None) -> str:
        if len(self._arrays) == 1 and key == "inputs":
            return self.names.names[0]
        inside = [own for own in self._arrays if own.endswith(f"/{name}")]
        of_training = [own for own, part in zip(inside, parts_in_names(inside), strict=True) if part == "train"]
        return of_training[0] if of_training and name not in self._arrays else self.names.find(key, name)

    def rows(self, name: str, dtype: torch.dtype, *, may_be_text: bool = False) -> np.ndarray:
        with reading.named(self.path):
            array = np.atleast_1d(reading.as_array(self._arrays[name], f"array {name}"))
            if may_be_text and array.dtype.kind in "SU":
                return as_words(array)
            numbers = reading.as_numbers(array, dtype, f"array {name}", range(len(array)))
            return np.require(numbers, requirements=["C", "W"])


def read_whole_set(
    found: Found,
    split: Splitter,
    named: tuple[str | None, str | None],
    task: str,
    fitted: Fitted | None,
    dtype: torch.dtype,
    model_needs_sizes: bool,
    ignored_label: int,
) -> Data:
    """`named` are `data.inputs` and `data.targets`."""
    whole = WholeSet(found)
    training = [whole.find("inputs", named[0]), whole.find("targets", named[1])]
    names = {"train": training} | {
        part: pair for part in ("val", "test") if (pair := whole.names.pair(part, [AUTO, AUTO], training))
    }
    inputs = {part: whole.rows(pair[0], dtype) for part, pair in names.items()}
    targets = {part: whole.rows(pair[1], dtype, may_be_text=True) for part, pair in names.items()}
    for part, (of_inputs, of_targets) in names.items():
        if len(inputs[part]) != len(targets[part]):
            raise ConfigError(
                f"{whole.path}: {of_inputs} has {len(inputs[part]):,} rows, but {of_targets} has "
                f"{len(targets[part]):,}. The first dimension of both must count the samples."
            )
        for name, usual, arrays in zip(names[part], training, (inputs, targets), strict=True):
            ours, theirs = arrays[part], arrays["train"]
            if ours.shape[1:] != theirs.shape[1:] or (ours.dtype.kind == "U") != (theirs.dtype.kind == "U"):
                raise ConfigError(
                    f"{whole.path}: a row of {name} is {ours.dtype} {list(ours.shape[1:])}, but one of {usual} is "
                    f"{theirs.dtype} {list(theirs.shape[1:])}."
                )
    first = inputs["train"]
    if fitted:
        with reading.named(whole.path):
            reading.check_fits(first.shape[1:], fitted.preprocessing["input_shape"])
    places = [(pair[1], len(targets[part])) for part, pair in names.items()]
    starts = np.cumsum([0, *(count for _, count in places)])

    def place(row: int) -> str:
        part = int(starts.searchsorted(row, "right")) - 1
        return f"row {row - starts[part]} of {places[part][0]} in {whole.path}"

    encoded = interpret(
        np.concatenate(list(targets.values())), task, fitted, ignored_label, place, built_in=model_needs_sizes
    )
    if encoded.codes is not None:
        targets = dict(zip(targets, np.split(encoded.codes, starts[1:-1]), strict=True))
    sets = {part: Tensors(torch.from_numpy(inputs[part]), torch.from_numpy(targets[part])) for part in names}
    cut = split.cut_by_class(len(first), None if encoded.codes is None else targets["train"], own=names)
    record = predictions.input_record(first.shape[1:], first.dtype.kind == "f", is_fixed=model_needs_sizes)
    told = "; ".join(f"{' and '.join(pair)} ({part})" for part, pair in names.items())
    notes = [f"Each row is a sample. Inputs of shape {list(first.shape[1:])} and targets are the arrays {told}."]
    if unused := [name for name in whole.names.names if not any(name in pair for pair in names.values())]:
        notes.append(f"Arrays that are not used: {listed(unused)}.")
    return Data(
        *cut.of(sets["train"], val=sets.get("val"), test=sets.get("test")),
        task=encoded.task,
        classes=encoded.classes,
        preprocessing=record | {"whole_set": True},
        notes=notes,
    )

"""HDF5 files, which may be larger than memory."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
from pydantic import BeforeValidator, Field

from exptrain.config.settings import Positive
from exptrain.data.arrays import predictions, reading
from exptrain.data.arrays.files import find
from exptrain.data.arrays.inspection import inspected
from exptrain.data.arrays.names import AUTO
from exptrain.data.arrays.reading import Name
from exptrain.data.arrays.targets import EncodedTargets, interpret
from exptrain.data.base import Data, Fitted, Groups, is_legacy
from exptrain.data.hdf5.names import DatasetNames
from exptrain.data.hdf5.rows import Blocks, Hdf5Rows, StoredRows
from exptrain.data.hdf5.virtual import refuse_missing_sources
from exptrain.data.parts import parts_in_names
from exptrain.data.queries import Queries
from exptrain.data.split import Splitter
from exptrain.errors import ConfigError
from exptrain.system.wording import listed

REQUEST_FORMAT = "exptrain.export.formats.ArraysInPlaceOfFiles"
RESUMES_AS_FITTED = True
Shape = Annotated[
    list[Annotated[int, Field(ge=-1)]], BeforeValidator(lambda value: [value] if isinstance(value, int) else value)
]
Pairs = dict[str, tuple[StoredRows, StoredRows]]
"""The inputs and the targets of each part."""
Targets = np.ndarray | StoredRows

_SUFFIXES = (".h5", ".hdf5", ".hdf", ".he5")
_GLIMPSE_BYTES = 1 << 24
_FEW_BLOCKS = 8


def read(
    split: Splitter,
    path: str,
    inputs: Name | None = None,
    targets: Name | None = None,
    shape: Shape | None = None,
    val_inputs: Name | None = AUTO,
    val_targets: Name | None = AUTO,
    test_inputs: Name | None = AUTO,
    test_targets: Name | None = AUTO,
    buffer_mb: Positive = 64,
    source: str | None = None,
    *,
    task: str = "auto",
    fitted: Fitted | None = None,
    dtype: torch.dtype = torch.float32,
    model_needs_sizes: bool = False,
    built_in_model: bool = False,
    ignored_label: int = -100,
) -> Data:
    folder, file_names = find(path, _SUFFIXES, source)
    files, buffer_bytes = _files_by_part(folder, file_names), int(buffer_mb * 1e6)
    paths = [folder / name for name in files["train"]]
    contents = DatasetNames(paths[0])
    training = [contents.find("inputs", inputs), contents.find("targets", targets)]
    pairs, notes = {"train": _pair(paths, training, dtype)}, []
    for part, given in (("val", [val_inputs, val_targets]), ("test", [test_inputs, test_targets])):
        if part in files and None not in given:
            own_paths = [folder / name for name in files[part]]
            pairs[part] = _pair(own_paths, _names_in(DatasetNames(own_paths[0]), part, given, training), dtype)
        elif pair := contents.pair(part, given, training):
            pairs[part] = _pair(paths, pair, dtype)
    if len(files) > 1:
        used = "; ".join(f"{part} from {listed(pair[0].paths, 1)}" for part, pair in pairs.items())
        notes.append(f"Parts: {used}.")
    first = pairs["train"][0]
    shape = _sample_shape(first, shape)
    _check_parts_agree(pairs)
    for stored in itertools.chain(*pairs.values()) if not (fitted and is_legacy(fitted.preprocessing)) else ():
        refuse_missing_sources(stored)
    if fitted:
        with reading.named(paths[0]):
            reading.check_fits(shape, fitted.preprocessing["input_shape"])

    # Single values are always held: classes and stratified splits need them all.
    most_bytes = math.inf if math.prod(pairs["train"][1].shape) == 1 else buffer_bytes
    columns = {part: stored.held_within(most_bytes) for part, (_, stored) in pairs.items()}
    encoded = _encoded_targets(pairs, columns, task, fitted, ignored_label, model_needs_sizes)
    if encoded.codes is not None:
        ends = np.cumsum([len(column) for column in columns.values()])
        columns = dict(zip(columns, np.split(encoded.codes, ends[:-1]), strict=True))
    datasets = {
        part: Hdf5Rows(own.held_within(buffer_bytes), columns[part], shape, buffer_bytes)
        for part, (own, _) in pairs.items()
    }
    stems = [str(Path(name).with_suffix("")) for name in files["train"]]
    groups = Groups.of_sizes(stems, np.diff(first.starts).tolist())
    labels = None if encoded.codes is None else encoded.codes[: len(first)]
    cut = split.cut_by_class(len(first), labels, own=pairs, groups=groups)
    told = "; ".join(f"{own.name} and {other.name} ({part})" for part, (own, other) in pairs.items())
    notes.append(f"Inputs of shape {shape} and targets are the data sets {told}.")
    data = Data(
        *cut.of(datasets["train"], val=datasets.get("val"), test=datasets.get("test")),
        task=encoded.task,
        classes=encoded.classes,
        groups=groups,
        preprocessing=predictions.input_record(shape, first.dtype.kind == "f", is_fixed=model_needs_sizes),
        notes=notes + _notes_on_blocks(datasets["train"].blocks),
    )
    return inspected(data, fitted, dtype, built_in_model=built_in_model)


def read_queries(
    source: str,
    output: Path,
    fitted: Fitted,
    inputs: Name | None = None,
    shape: Shape | None = None,
    buffer_mb: Positive = 64,
    *,
    collate: bool = True,
) -> Queries:
    folder, file_names = find(source, _SUFFIXES, key="INPUT")
    paths = [folder / name for name in file_names]
    contents = DatasetNames(paths[0])
    is_alone = inputs is None and len(contents.names) == 1
    stored = StoredRows(paths, contents.names[0] if is_alone else contents.find("inputs", inputs), torch.float64)
    if not is_legacy(fitted.preprocessing):
        refuse_missing_sources(stored)
    sample_shape = _sample_shape(stored, shape)
    with reading.named(f"{paths[0]}, {stored.name}"):
        reading.check_fits(sample_shape, fitted.preprocessing["input_shape"])
    size = Blocks([stored], int(buffer_mb * 1e6)).size

    def batches() -> Iterator[np.ndarray]:
        with contextlib.closing(stored):
            for start, stop in stored.spans(size * math.ceil(predictions.BATCH_SIZE / size)):
                block, rows = stored.read(start, stop), np.arange(start, stop)
                for first in range(0, len(block), predictions.BATCH_SIZE):
                    some = slice(first, first + predictions.BATCH_SIZE)
                    yield stored.numbers(block[some], rows[some]).reshape(-1, *sample_shape)

    names = None
    if len(paths) > 1:
        counts = zip(file_names, np.diff(stored.starts), strict=True)
        names = [f"{name}:{row}" for name, count in counts for row in range(count)]
    note = f"The inputs are the rows of {stored.name}; data.inputs names another data set."
    return predictions.queries(batches(), output, fitted, collate=collate, names=names, notes=[note])


def _files_by_part(folder: Path, names: list[str]) -> dict[str, list[str]]:
    """By the names of the files, such as `test.h5` or `ply_train0.h5`, or of the subfolders that they lie in."""
    files: dict[str, list[str]] = {}
    for name, part in zip(names, parts_in_names(name.partition("/")[0] for name in names), strict=True):
        files.setdefault(part or "", []).append(name)
    if "train" not in files or not files.keys() & {"val", "test"}:
        return {"train": names}
    if "" in files:
        raise ConfigError(
            f"{folder / files[''][0]} lies beside {files['train'][0]}, but is not named after one of the parts "
            "train, val and test. Rename it or move it away."
        )
    return files


def _names_in(contents: DatasetNames, part: str, given: list[str | None], training: list[str]) -> list[str]:
    """The data sets of a file that is a part by itself."""
    return contents.pair(part, given, training) or [
        name if name in contents.names else contents.find(key, None)
        for key, name in zip(("inputs", "targets"), training, strict=True)
    ]


def _pair(paths: list[Path], names: list[str], dtype: torch.dtype) -> tuple[StoredRows, StoredRows]:
    inputs, targets = (StoredRows(paths, name, dtype) for name in names)
    if inputs.dtype.kind not in "biuf":
        raise ConfigError(f"{paths[0]}: {inputs.name} holds {inputs.dtype}, not plain numbers. Check data.inputs.")
    for path, ours, theirs in zip(paths, np.diff(inputs.starts), np.diff(targets.starts), strict=True):
        if ours != theirs:
            raise ConfigError(
                f"{path}: {inputs.name} has {ours:,} rows, but {targets.name} has {theirs:,}. "
                "The first dimension of both must count the samples."
            )
    return inputs, targets


def _sample_shape(inputs: StoredRows, asked: Sequence[int] | None) -> list[int]:
    if asked is None:
        return list(inputs.shape)
    where = f"a row of {inputs.name} in {inputs.paths[0]} has the shape {list(inputs.shape)}"
    try:
        shape = list(np.broadcast_to(0, math.prod(inputs.shape)).reshape(asked).shape)
    except ValueError:
        raise ConfigError(f"data.shape={list(asked)} does not fit: {where}.") from None
    if len(shape) > 1 and shape != list(inputs.shape) and shape[::-1] == list(inputs.shape) and 1 not in shape:
        raise ConfigError(f"data.shape={shape} would scramble the values, not transpose them: {where}.")
    return shape


def _check_parts_agree(pairs: Pairs) -> None:
    for pair in pairs.values():
        for own, model in zip(pair, pairs["train"], strict=True):
            if own.shape != model.shape or (own.dtype.kind in "SO") != (model.dtype.kind in "SO"):
                raise ConfigError(
                    f"{own.paths[0]}: a row of {own.name} is {own.dtype} {list(own.shape)}, "
                    f"but one of {model.name} is {model.dtype} {list(model.shape)}."
                )


def _encoded_targets(
    pairs: Pairs, columns: dict[str, Targets], task: str, fitted: Fitted | None, ignored: int, built_in: bool
) -> EncodedTargets:
    seen = []
    for column in columns.values():
        if isinstance(column, StoredRows):
            start, stop = next(column.spans(max(_GLIMPSE_BYTES // column.row_bytes, 1)))
            seen.append(column.numbers(column.read(start, stop), np.arange(start, stop)))
            column.close()
        else:
            seen.append(column)

    def place(row: int) -> str:
        starts = np.cumsum([0, *map(len, seen)])
        part = int(starts.searchsorted(row, "right")) - 1
        return list(pairs.values())[part][1].place(row - starts[part])

    return interpret(np.concatenate(seen), task, fitted, ignored, place, built_in=built_in)


def _notes_on_blocks(blocks: Blocks | None) -> list[str]:
    if blocks is None:
        return []
    notes = [f"The rows stay on disk, and are shuffled in blocks of {blocks.size:,}, {blocks.capacity:,} at a time."]
    if not blocks.follow_chunks or blocks.capacity < _FEW_BLOCKS:
        harm = "mixes few of them" if blocks.follow_chunks else "reads each of them several times"
        notes.append(f"The file's chunks span so many rows that an epoch {harm}. Raise data.buffer_mb.")
    return notes

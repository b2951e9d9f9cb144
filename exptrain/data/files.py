"""A folder with one `.pt` or `.npz` file for each sample, or such files that hold a whole data set."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import psutil
import torch
from pydantic import Field

from exptrain.data.arrays import predictions, reading
from exptrain.data.arrays.files import find, listed
from exptrain.data.arrays.inspection import inspected
from exptrain.data.arrays.reading import Name
from exptrain.data.arrays.sample_files import Samples
from exptrain.data.arrays.targets import interpret
from exptrain.data.arrays.whole_set import WholeSet, is_whole_set, read_whole_set
from exptrain.data.base import Data, Fitted, Groups, Part
from exptrain.data.labels import as_codes
from exptrain.data.parts import PARTS, parts_by_name
from exptrain.data.queries import Queries
from exptrain.data.split import Cut, Splitter
from exptrain.errors import ConfigError
from exptrain.system.memory import memory_limit

REQUEST_FORMAT = "exptrain.export.formats.ArraysInPlaceOfFiles"
RESUMES_AS_FITTED = True

_SUFFIXES = (".pt", ".pth", ".npz", ".npy")


def read(
    split: Splitter,
    path: str,
    list: str | None = None,
    inputs: Name | None = None,
    targets: Name | None = None,
    memory_mb: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None,
    baseline: Literal["interpolation"] | None = None,
    source: str | None = None,
    *,
    collate: bool = True,
    task: str = "auto",
    fitted: Fitted | None = None,
    dtype: torch.dtype = torch.float32,
    model_needs_sizes: bool = False,
    built_in_model: bool = False,
    ignored_label: int = -100,
) -> Data:
    found, notes = listed(find(path, _SUFFIXES, source), list)
    if fitted.preprocessing.get("whole_set") if fitted else list is None and is_whole_set(found):
        data = read_whole_set(found, split, (inputs, targets), task, fitted, dtype, model_needs_sizes, ignored_label)
        data = dataclasses.replace(data, baselines=_baselines(baseline, data.train, data.test))
        return inspected(data, fitted, dtype, built_in_model=built_in_model)
    spare = min(psutil.virtual_memory().available, memory_limit()) // 2
    budget = spare if memory_mb is None else int(memory_mb * 1e6)
    samples = Samples(found, inputs, targets, dtype, budget, same_shape=collate or model_needs_sizes)
    if fitted and samples.inputs.shape is not None:
        with reading.named(samples.path(0)):
            reading.check_fits(samples.inputs.shape, fitted.preprocessing["input_shape"])
    kept = "read on demand, being over data.memory_mb" if samples.inputs.held is None else "held in memory"
    notes.append(f"{len(samples):,} sample files ({samples.nbytes / 1e6:,.1f} MB) are {kept}.")

    encoded = interpret(samples.some_targets(), task, fitted, ignored_label, samples.path, built_in=model_needs_sizes)
    if encoded.codes is not None:
        samples.replace_targets(encoded.codes)
    parts, groups = _parts(samples, split, encoded.codes, notes)
    baselines = _baselines(baseline, parts[0], parts[2])
    is_float = samples.inputs.dtype.kind == "f"
    record = predictions.input_record(samples.inputs.shape, is_float, is_fixed=model_needs_sizes) | {"list": list}
    data = Data(*parts, encoded.task, encoded.classes, groups, preprocessing=record, baselines=baselines, notes=notes)
    same_shape = None not in (samples.inputs.shape, samples.targets.shape)
    return inspected(data, fitted, dtype, built_in_model=built_in_model, same_shape=same_shape)


def read_queries(
    source: str,
    output: Path,
    fitted: Fitted,
    list: str | None = None,
    inputs: Name | None = None,
    *,
    collate: bool = True,
) -> Queries:
    if fitted.preprocessing.get("whole_set"):
        return _queries_from_rows(WholeSet(find(source, _SUFFIXES, key="INPUT")), inputs, output, fitted, collate)
    # The run's own list names the samples that it trained on, not these.
    found, notes = listed(find(source, _SUFFIXES, key="INPUT"), None if list == fitted.preprocessing["list"] else list)
    shape = fitted.preprocessing["input_shape"]

    def input_in(name: str) -> np.ndarray:
        with reading.named(path := found.folder / name):
            values = reading.as_numbers(_input_of(reading.load(path), inputs, shape), torch.float64, "input")
            reading.check_fits(values.shape, shape)
        return values

    def batches() -> Iterator[np.ndarray]:
        for _, alike in itertools.groupby(map(input_in, found.names), np.shape):
            while batch := tuple(itertools.islice(alike, predictions.BATCH_SIZE)):
                yield np.stack(batch)

    return predictions.queries(batches(), output, fitted, collate=collate, names=found.names, notes=notes)


def _queries_from_rows(whole: WholeSet, inputs: str | None, output: Path, fitted: Fitted, collate: bool) -> Queries:
    rows = whole.rows(name := whole.find("inputs", inputs), torch.float64)
    with reading.named(f"{whole.path}, {name}"):
        reading.check_fits(rows.shape[1:], fitted.preprocessing["input_shape"])
    batches = (rows[start : start + predictions.BATCH_SIZE] for start in range(0, len(rows), predictions.BATCH_SIZE))
    note = f"The inputs are the rows of {name}; data.inputs names another array."
    return predictions.queries(batches, output, fitted, collate=collate, notes=[note])


def _baselines(baseline: str | None, train: Part, test: Part) -> dict[str, dict[str, float]]:
    if not baseline:
        return {}
    from exptrain.data.arrays.interpolation import interpolation_baselines  # Importing scipy is slow.

    return interpolation_baselines(test.dataset, train.rows if train.dataset is test.dataset else test.rows, test.rows)


def _input_of(content: Any, name: str | None, shape: list[int] | None) -> np.ndarray:
    """A file to predict from may hold its input alone."""
    if isinstance(content, Mapping):
        alone = len(content) == 1 and name is None
        return reading.as_array(
            next(iter(content.values())) if alone else reading.pick(content, "inputs", name), "input"
        )
    is_pair = isinstance(content, tuple | list) and len(content) == 2
    is_stacked_pair = shape is not None and tuple(getattr(content, "shape", ())) == (2, *shape)
    if is_pair or is_stacked_pair or (name is not None and isinstance(content, tuple | list)):
        first = reading.as_array(reading.pick(content, "inputs", name), "input")
        # A list of two channels looks like a pair.
        if reading.fits(first.shape, shape) or not reading.fits((len(content), *first.shape), shape):
            return first
    return reading.as_array(content, "input")


def _parts(
    samples: Samples, split: Splitter, codes: np.ndarray | None, notes: list[str]
) -> tuple[tuple[Part, Part, Part], Groups | None]:
    """Subfolders named train, val and test are those parts. Any others are groups."""
    names = samples.found.names
    tops = [name.partition("/")[0].lower() for name in names]
    part_of = list(map(parts_by_name(tops).get, tops))
    if has_parts := "train" in part_of:
        if None in part_of:
            stray = samples.path(part_of.index(None))
            raise ConfigError(f"{stray} is in none of the folders train, val and test. Move it, or set data.list.")
        notes.append(f"The subfolders give the parts: {', '.join(sorted(map(str, set(part_of))))}.")
    of_file = np.array(part_of if has_parts else ["train"] * len(names))
    own = Cut(*(torch.from_numpy(np.flatnonzero(of_file == part)) for part in PARTS))

    folders = [name.rpartition("/")[0] for name in names]
    folders = [folder.partition("/")[2] for folder in folders] if has_parts else folders
    distinct = [folder or "." for folder in dict.fromkeys(folders)]
    groups = Groups(distinct, as_codes(folders, "split=group")) if len(distinct) > 1 else None
    return split.cut_missing_parts(own, codes, groups).of(samples), groups

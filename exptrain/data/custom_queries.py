"""Predicting with a run that trained on the user's own data set."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from exptrain.config.targets import blamed_on
from exptrain.data.arrays import predictions, reading
from exptrain.data.base import Fitted
from exptrain.data.paths import existing
from exptrain.data.prediction_table import check_output
from exptrain.data.queries import Queries, WholeBatch
from exptrain.data.raw_inputs import read_lines
from exptrain.errors import ConfigError

ARRAY_SUFFIXES = (".pt", ".pth", ".npy", ".npz")


def sample_record(sample: Any) -> dict[str, Any]:
    """For samples that begin with no array: that they are pairs, or a dict's entries with the type of each array."""
    if not isinstance(sample, Mapping):
        return {"pairs": True} if isinstance(sample, tuple | list) and len(sample) == 2 else {}
    types = {name: v.dtype if isinstance(v, Tensor | np.ndarray) else "" for name, v in sample.items()}
    return {"entries": {str(name): str(dtype).removeprefix("torch.") for name, dtype in types.items()}}


def read_queries(
    source: str,
    output: Path,
    fitted: Fitted,
    encoding: str | None = None,
    *,
    collate: bool = True,
    prepare_sample: Callable[[Any], Any] | None = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
) -> Queries:
    """`source` holds raw inputs for `data.prepare`, or else the inputs as the data set would return them."""
    check_output(output, predictions.OUTPUT_SUFFIXES)
    path, notes = existing(source, "INPUT"), list[str]()
    entries = fitted.preprocessing.get("entries", {})
    if path.suffix.lower() in ARRAY_SUFFIXES:
        with reading.named(path):
            content = reading.load(path)
        if not prepare_sample and not collate_fn and not _has_entries(content, entries):
            return _array_queries(content, path, output, fitted, collate)
        with reading.named(path):
            inputs = _rows(content)
    elif prepare_sample or (entries and path.suffix.lower() == ".jsonl"):
        inputs = read_lines(path, encoding, notes)
    else:
        raise ConfigError(
            f"INPUT {source} must be a {'.jsonl, ' * bool(entries)}.pt, .npy or .npz file that holds the inputs, one "
            "a row. For text, add data.prepare=… with a function from one line to a sample."
        )
    if not inputs:
        raise ConfigError(f"INPUT {source} holds no inputs.")

    def sample(place: str) -> Any:
        if not prepare_sample:
            with reading.named(f"{path}, {place}"):
                return _as_in_training(inputs[place], entries)
        with blamed_on(f"{path}, {place}: data.prepare"):
            return _with_target(prepare_sample(inputs[place]), fitted)

    def batches() -> Iterator[tuple[WholeBatch, int | None]]:
        places = list(inputs)
        for start in range(0, len(places), predictions.BATCH_SIZE):
            samples = [sample(place) for place in places[start : start + predictions.BATCH_SIZE]]
            if collate_fn:  # One at a time, since it may sort its samples, and its padding may change a prediction.
                with blamed_on("loader.collate_fn, which needs samples like the data set's, with any target,"):
                    yield from [(WholeBatch(collate_fn([one])), 1) for one in samples]
            else:
                yield from _stacked(samples) if collate else ((WholeBatch(one), None) for one in samples)

    return predictions.counted_queries(batches(), output, fitted, notes=notes)


def _has_entries(content: Any, entries: Mapping[str, str]) -> bool:
    first = content[0] if isinstance(content, list) and content else content
    return isinstance(first, Mapping) and any(name in entries for name in first)


def _rows(content: Any) -> dict[str, Any]:
    """The rows of an array or a list, or of a dict of those, each by its place."""
    columns = content.values() if isinstance(content, Mapping) else [content]
    are_rows = all(isinstance(column, list | tuple) or getattr(column, "ndim", 0) for column in columns)
    if not are_rows or len({len(column) for column in columns}) != 1:
        raise ConfigError("it must hold an array or a list with one input a row, or a dict of those of one length.")
    if isinstance(content, Mapping):
        content = [dict(zip(content, row, strict=True)) for row in zip(*columns, strict=True)]
    return {f"row {number}": row.copy() if isinstance(row, np.ndarray) else row for number, row in enumerate(content)}


def _as_in_training(sample: Any, entries: Mapping[str, str]) -> dict[str, Any]:
    """A dict with tensors where the data set had arrays, and with Python's own values elsewhere."""
    if not _has_entries([sample], entries):
        raise ConfigError(f"an input must be a dict with the model's inputs, of {', '.join(entries)}.")
    converted = {}
    for name in (name for name in entries if name in sample):
        value, dtype = sample[name], getattr(torch, entries[name], None)
        if isinstance(dtype, torch.dtype):
            numbers = reading.as_numbers(reading.as_array(value, name), torch.float64, name)
            converted[name] = torch.tensor(numbers).to(dtype)
        else:
            converted[name] = value.tolist() if hasattr(value, "tolist") else value
    return converted


def _with_target(prepared: Any, fitted: Fitted) -> Any:
    """Where samples are pairs, `data.prepare` may give the input alone. `float_inputs` marks pairs of arrays."""
    are_pairs = fitted.preprocessing.get("pairs", "float_inputs" in fitted.preprocessing)
    return (prepared, torch.tensor(0)) if are_pairs and not isinstance(prepared, tuple) else prepared


def _stacked(samples: list[Any]) -> list[tuple[WholeBatch, int]]:
    try:
        return [(WholeBatch(default_collate(samples)), len(samples))]
    except RuntimeError:  # They differ in length.
        return [(WholeBatch(default_collate([sample])), 1) for sample in samples]


def _array_queries(content: Any, path: Path, output: Path, fitted: Fitted, collate: bool) -> Queries:
    with reading.named(path):
        if isinstance(content, Mapping):
            usual = [
                name for name in content if len(content) == 1 or str(name).lower() in reading.USUAL_NAMES["inputs"]
            ]
            if len(usual) != 1:
                raise ConfigError("it must hold one array, or have the inputs under the name `inputs`.")
            content = content[usual[0]]
        elif isinstance(content, tuple) and len(content) == 2:  # Inputs and targets, as in a TensorDataset.
            content = content[0]
        is_list = isinstance(content, list) and bool(content)
        # Unbatched samples may differ in shape.
        pieces = [[sample] for sample in content] if is_list and not collate else [content]
        stacks = [np.atleast_1d(reading.as_array(piece, "array of inputs")) for piece in pieces]
        for stack in stacks:
            reading.check_fits(stack.shape[1:], fitted.preprocessing.get("input_shape"))

    def batches() -> Iterator[np.ndarray]:
        done = 0
        for stack in stacks:
            for start in range(0, len(stack), predictions.BATCH_SIZE):
                batch = stack[start : start + predictions.BATCH_SIZE]
                with reading.named(path):
                    batch = reading.as_numbers(batch, torch.float64, "input", range(done, done + len(batch)))
                done += len(batch)
                yield batch

    return predictions.queries(batches(), output, fitted, collate=collate)

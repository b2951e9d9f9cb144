"""The user's own data sets."""

import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch.utils.data import ConcatDataset, IterableDataset, Subset, TensorDataset

from exptrain.config.settings import Count
from exptrain.data.arrays import predictions as array_answers
from exptrain.data.arrays import reading as arrays
from exptrain.data.base import Batched, Data, Fitted, Groups, Tensors
from exptrain.data.labels import as_codes, as_label, find_classes, read_labels, relabelled
from exptrain.data.loading.spool import Spool
from exptrain.data.paths import existing
from exptrain.data.queries import Queries
from exptrain.data.split import Splitter
from exptrain.errors import ConfigError
from exptrain.system.process import isolated


def read(
    split: Splitter,
    train: Any,
    val: Any = None,
    test: Any = None,
    classes: Literal["scan"] | list[Any] | None = None,
    *,
    task: str = "auto",
    fitted: Fitted | None = None,
    model_needs_sizes: bool = False,
    ignored_label: int = -100,
    cache: bool = False,
    max_samples: Count | None = None,
) -> Data:
    """`cache` is only checked here. It is filled once the trial has shown that the samples are not random."""
    notes: list[str] = []

    def usable(given: Any, key: str) -> Any:
        is_stream = isinstance(given, IterableDataset)
        return _usable(Spool(given, key, max_samples, split.settings.seed, notes) if is_stream else given, key)

    several = _is_list_of_sets(train)
    members = [usable(one, f"data.train.{n}") for n, one in enumerate(train)] if several else []
    train = _joined(members) if several else usable(train, "data.train")
    val, test = (None if one is None else usable(one, key) for one, key in ((val, "data.val"), (test, "data.test")))
    if max_samples and not notes:
        raise ConfigError("data.max_samples applies to an IterableDataset. For other data, set split.train.")
    (label, is_whole), record = isolated(lambda: _first_sample(train, model_needs_sizes))
    if task == "auto":
        task = "classification" if is_whole else "regression"

    train_labels = functools.cache(lambda: read_labels(train))
    cut = split.cut(
        len(train),
        labels=lambda: as_codes(train_labels(), "split=stratified"),
        groups=(groups := _groups(members)),
        own_val=val is not None,
        own_test=test is not None,
    )
    datasets, classes = [train, val, test], fitted.classes if fitted else classes
    # A model of the user's own gets whole numbers as they are, as it would in plain PyTorch.
    must_scan = not fitted and classes is None and label is not None and (model_needs_sizes or isinstance(label, str))
    if task != "classification" and classes is not None:
        raise ConfigError(f"data.classes does not apply to task={task}.")
    if task == "classification" and (must_scan or classes == "scan"):
        others = [label for part in (val, test) if part is not None for label in read_labels(part)]
        classes = find_classes(train_labels() + others, ignored_label)
    if isinstance(classes, list):
        datasets = [None if part is None else relabelled(part, classes, ignored_label) for part in datasets]
    return Data(
        *cut.of(datasets[0], val=datasets[1], test=datasets[2]),
        task=task,
        classes=classes if isinstance(classes, list) else None,
        groups=groups,
        preprocessing=record,
        notes=notes,
    )


REQUEST_FORMAT = "exptrain.export.formats.Arrays"
GUESSES_TASK = True  # From the first sample, which says little if the run has its own `task.step`.


def read_queries(source: str, output: Path, fitted: Fitted, *, collate: bool = True) -> Queries:
    """`source` holds the inputs as the data set would return them, one a row."""
    array_answers.check_output(output)
    path = existing(source, "INPUT")
    if path.suffix.lower() not in (".pt", ".pth", ".npy", ".npz"):
        raise ConfigError(f"INPUT {source} must be a .pt, .npy or .npz file that holds the inputs, one a row.")
    with arrays.named(path):
        content = arrays.load(path)
        if isinstance(content, Mapping):
            usual = [name for name in content if len(content) == 1 or str(name).lower() in arrays.USUAL_NAMES["inputs"]]
            if len(usual) != 1:
                raise ConfigError("it must hold one array, or have the inputs under the name `inputs`.")
            content = content[usual[0]]
        elif isinstance(content, tuple) and len(content) == 2:  # Inputs and targets, as in a TensorDataset.
            content = content[0]
        is_list = isinstance(content, list) and bool(content)
        # Unbatched samples may differ in shape.
        pieces = [[sample] for sample in content] if is_list and not collate else [content]
        stacks = [np.atleast_1d(arrays.as_array(piece, "array of inputs")) for piece in pieces]
        for stack in stacks:
            arrays.check_fits(stack.shape[1:], fitted.preprocessing.get("input_shape"))

    def batches() -> Iterator[np.ndarray]:
        done = 0
        for stack in stacks:
            for start in range(0, len(stack), array_answers.BATCH_SIZE):
                batch = stack[start : start + array_answers.BATCH_SIZE]
                with arrays.named(path):
                    batch = arrays.as_numbers(batch, torch.float64, "input", range(done, done + len(batch)))
                done += len(batch)
                yield batch

    return array_answers.queries(batches(), output, fitted, collate=collate)


def _is_list_of_sets(value: Any) -> bool:
    """A plain list may also be a data set itself: of pairs, or of dicts."""
    is_sample = (tuple, list, dict, torch.Tensor, np.ndarray)
    items = value if isinstance(value, list) else []
    return bool(items) and all(
        isinstance(item, IterableDataset) or (_is_set(item) and not isinstance(item, is_sample)) for item in items
    )


def _is_set(value: Any) -> bool:
    return hasattr(value, "__getitem__") and hasattr(value, "__len__")


def _usable(dataset: Any, key: str) -> Any:
    if isinstance(dataset, dict | str):
        raise ConfigError(f"{key} needs a class to build, such as {key}._target_=mine.Signals.")
    if not _is_set(dataset):
        raise ConfigError(
            f"{key} is a {type(dataset).__name__}; it must be a Dataset with __len__ and __getitem__, or an "
            "IterableDataset."
        )
    if len(dataset) == 0:
        raise ConfigError(f"{key} ({type(dataset).__name__}) has no samples. Check its arguments and paths.")
    if type(dataset) is Subset and isinstance(whole := _usable(dataset.dataset, key), Tensors):
        return Rows(whole, torch.as_tensor(dataset.indices))
    # A subclass that leaves these two alone is as plain as TensorDataset itself.
    kind = type(dataset)
    is_plain = kind.__getitem__ is TensorDataset.__getitem__ and kind.__len__ is TensorDataset.__len__
    return Tensors(*dataset.tensors) if is_plain else dataset


class Rows(Batched):
    """A `Subset` of tensors, without a copy."""

    def __init__(self, whole: Tensors, rows: torch.Tensor) -> None:
        self.whole, self.rows = whole, rows % len(whole)

    def __len__(self) -> int:
        return len(self.rows)

    def batch(self, rows: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self.whole.batch(self.rows[rows])


def _joined(members: list[Any]) -> Any:
    return members[0] if len(members) == 1 else ConcatDataset(members)


def _groups(members: list[Any]) -> Groups | None:
    if len(members) <= 1:
        return None
    of_row = torch.arange(len(members)).repeat_interleave(torch.tensor([len(member) for member in members]))
    return Groups([str(index) for index in range(len(members))], of_row)


def _first_sample(dataset: Any, shape_is_fixed: bool) -> tuple[tuple[Any, bool], dict[str, Any]]:
    """What its target is, and what `read_queries` must know of its input."""
    sample = dataset[0]
    value = sample[0] if isinstance(sample, tuple | list) and sample else None
    if not isinstance(value, torch.Tensor | np.ndarray):
        return _first_target(sample), {}
    is_float = value.is_floating_point() if isinstance(value, torch.Tensor) else value.dtype.kind == "f"
    return _first_target(sample), array_answers.input_record(value.shape, is_float, is_fixed=shape_is_fixed)


def _first_target(sample: Any) -> tuple[Any, bool]:
    """The first target's label, if it is one, and whether its type is that of classes."""
    if not isinstance(sample, tuple | list) or len(sample) != 2:
        return None, False
    target = sample[1]
    if isinstance(target, torch.Tensor):
        return as_label(target), not target.is_floating_point() and not target.is_complex()
    is_plain = isinstance(target, int | float | str | np.ndarray | np.generic)
    return as_label(target), is_plain and np.asarray(target).dtype.kind in "biuU"

"""The user's own data sets."""

import copy
import functools
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import torch
from torch.utils.data import ConcatDataset, IterableDataset, Subset, TensorDataset

from exptrain.config.settings import Count, Split
from exptrain.config.targets import locate
from exptrain.data.arrays import predictions
from exptrain.data.base import Batched, Data, Fitted, Groups, Tensors
from exptrain.data.custom_queries import read_queries as read_queries
from exptrain.data.custom_queries import sample_record
from exptrain.data.labels import as_codes, as_label, find_classes, guess_task, read_labels, relabelled
from exptrain.data.loading.spool import Spool
from exptrain.data.samples import is_graph, target_of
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
    prepare: Any = None,
    encoding: str | None = None,
) -> Data:
    """`cache` is only validated here. The cache is filled later, once the samples are known not to be random.

    `prepare` and `encoding` are for predicting. A mistake in the former's name shows now, not after training.
    """
    if prepare is not None and not callable(prepare):
        locate(str(prepare), "data.prepare")
    notes: list[str] = []

    def usable(given: Any, key: str) -> Any:
        given = [given] if is_graph(given) else given
        is_stream = isinstance(given, IterableDataset)
        return _usable(Spool(given, key, max_samples, split.settings.seed, notes) if is_stream else given, key)

    members = {
        part: {key: usable(one, key) for key, one in sets.items()} for part, sets in _members(train, val, test).items()
    }
    train, val, test = (_joined(list(sets.values())) for sets in members.values())
    if max_samples and not any(isinstance(one, Spool) for sets in members.values() for one in sets.values()):
        raise ConfigError("data.max_samples applies to an IterableDataset. For other data, set split.train.")
    if len(train) == 1:
        train, val, test = _parts_by_masks(train, val, test, split.settings, notes)
    sizes = {part: {key: len(one) for key, one in sets.items()} for part, sets in members.items()}
    sites = {part: Groups.of_sizes([*map(str, range(len(own)))], [*own.values()]) for part, own in sizes.items()}
    groups = sites.pop("train")
    (label, guessed), record = isolated(lambda: _first_sample(train, model_needs_sizes))
    task = guessed if task == "auto" else task

    train_labels = functools.cache(lambda: read_labels(train))
    if groups and split.settings.kind == "chronological" and split.settings.per_site:
        cut = split.cut_sites(sizes["train"], own_val=val is not None, own_test=test is not None)
    else:
        cut = split.cut(
            len(train),
            labels=lambda: as_codes(train_labels(), "split=stratified"),
            groups=groups,
            own_val=val is not None,
            own_test=test is not None,
        )
    if val is not None and test is None and split.settings.test is None and len(cut.test):
        notes.append(
            f"There is no data.test, so {len(cut.test):,} samples of data.train are held out as the test part. "
            "To train on them too, set split.test=0."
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
        own_groups={part: own.of_row for part, own in sites.items() if own},
        preprocessing=record,
        notes=notes,
        can_cache=True,
    )


REQUEST_FORMAT = "exptrain.export.formats.Arrays"
GUESSES_TASK = True  # From the first sample, which says little if the run has its own `task.step`.


def _parts_by_masks(train: Any, val: Any, test: Any, sizes: Split, notes: list[str]) -> tuple[Any, Any, Any]:
    """One graph cannot be cut by rows. If it has masks, it is each part that is neither given nor sized."""
    parts = {"train": train, "val": val, "test": test}
    missing = [name for name in ("val", "test") if parts[name] is None and getattr(sizes, name) is None]
    masks = isolated(lambda: [name for name in parts if is_graph(train[0]) and f"{name}_mask" in train[0]])
    if "train" not in masks or not (missing := [name for name in missing if name in masks]):
        return train, val, test
    notes.append(
        f"The data is one graph, which is also the {' and '.join(missing)} part. `part_mask` is each part's mask."
    )
    parts |= dict.fromkeys(missing, train)
    train, val, test = (None if part is None else MaskedGraphs(part, name) for name, part in parts.items())
    return train, val, test


class MaskedGraphs:
    """Graphs that have one part's mask as `part_mask`, since a step cannot tell validation from testing."""

    def __init__(self, graphs: Any, part: str) -> None:
        self.graphs, self.mask = graphs, f"{part}_mask"

    def __len__(self) -> int:
        return len(self.graphs)

    def __getitem__(self, row: int) -> Any:
        graph = copy.copy(self.graphs[row])
        for store in (store for store in graph.stores if self.mask in store):
            store.part_mask = store[self.mask]
        return graph


def _members(train: Any, val: Any, test: Any) -> dict[str, dict[str, Any]]:
    """Each part's data sets, by their config keys. Where `train` lists sites, the other parts may list them too."""
    members, has_sites = dict[str, dict[str, Any]](), _is_list_of_sets(train)
    for part, given in (("train", train), ("val", val), ("test", test)):
        if not (has_sites and _is_list_of_sets(given)):
            members[part] = {} if given is None and part != "train" else {f"data.{part}": given}
        elif len(given) == len(train):
            members[part] = {f"data.{part}.{number}": one for number, one in enumerate(given)}
        else:
            raise ConfigError(
                f"data.train lists {len(train)} data sets, but data.{part} lists {len(given)}. "
                "Give one for each site, in the same order, or a single data set for all."
            )
    return members


def _joined(members: list[Any]) -> Any:
    return ConcatDataset(members) if len(members) > 1 else next(iter(members), None)


def _is_list_of_sets(value: Any) -> bool:
    """A plain list may also be a data set itself: of pairs, or of dicts."""
    is_sample = (tuple, list, Mapping, torch.Tensor, np.ndarray)
    items = value if isinstance(value, list) else []
    return bool(items) and all(
        isinstance(item, IterableDataset) or (_is_set(item) and not isinstance(item, is_sample) and not is_graph(item))
        for item in items
    )


def _is_set(value: Any) -> bool:
    return hasattr(value, "__getitem__") and hasattr(value, "__len__")


def _usable(dataset: Any, key: str) -> Any:
    if isinstance(dataset, dict) and type(dataset).__module__.startswith("datasets."):
        raise ConfigError(
            f"{key} holds the splits {list(dataset)}. Choose one, as with {key}.split={next(iter(dataset))}."
        )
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
        return TensorSubset(whole, torch.as_tensor(dataset.indices))
    # A subclass that leaves these two alone is as plain as TensorDataset itself.
    kind = type(dataset)
    is_plain = kind.__getitem__ is TensorDataset.__getitem__ and kind.__len__ is TensorDataset.__len__
    return Tensors(*dataset.tensors) if is_plain else dataset


class TensorSubset(Batched):
    """A `Subset` of tensors, without a copy."""

    fingerprinted = ("whole", "rows")

    def __init__(self, whole: Tensors, rows: torch.Tensor) -> None:
        self.whole, self.rows = whole, rows % len(whole)

    def __len__(self) -> int:
        return len(self.rows)

    def batch(self, rows: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self.whole.batch(self.rows[rows])


def _first_sample(dataset: Any, shape_is_fixed: bool) -> tuple[tuple[Any, str], dict[str, Any]]:
    """The result of `_first_target`, and what `read_queries` must know of the input."""
    sample = dataset[0]
    value = sample[0] if isinstance(sample, tuple | list) and sample else None
    if not isinstance(value, torch.Tensor | np.ndarray):
        return _first_target(sample), sample_record(sample)
    is_float = value.is_floating_point() if isinstance(value, torch.Tensor) else value.dtype.kind == "f"
    return _first_target(sample), predictions.input_record(value.shape, is_float, is_fixed=shape_is_fixed)


def _first_target(sample: Any) -> tuple[Any, str]:
    """The target's label, if it is one, and the task that its type suggests."""
    target = target_of(sample)
    if isinstance(sample, Mapping) or is_graph(sample):
        if target is None and "input_ids" in sample:  # A language model's collator makes the labels.
            return None, "classification"
        while isinstance(target, list) and target:
            target = target[0]
        return None, _first_target((None, target))[1]  # Without a label, they are mapped only if data.classes asks.
    if isinstance(target, torch.Tensor):
        typed = 0.0 if target.is_floating_point() or target.is_complex() else 0
    else:
        typed = target if isinstance(target, int | float | str | np.ndarray | np.generic) else 0.0  # type: ignore[assignment]
    return as_label(target), guess_task(np.ravel(typed)[:1])

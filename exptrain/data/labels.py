"""Class labels: reading them from a data set, and one mapping from them to outputs for all parts."""

import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset

from exptrain.data.base import Batched, Tensors, samples_of
from exptrain.data.samples import is_graph, label_key, target_of
from exptrain.errors import ConfigError
from exptrain.system.process import isolated

MOST_CLASSES = 100_000
FEW_CLASSES = 20


def as_label(target: Any) -> Any:
    """The plain value of a target that is one label, or else None."""
    if isinstance(target, torch.Tensor | np.ndarray | np.generic):
        target = target.item() if np.prod(target.shape) == 1 else None
    if isinstance(target, float) and target.is_integer():
        return int(target)
    return target if isinstance(target, int | str) else None


def guess_task(distinct: np.ndarray, most_classes: float = math.inf) -> str:
    """For `task=auto`, from the distinct values of a target. Over `most_classes` whole numbers are quantities."""
    if distinct.dtype.kind == "f":
        return "binary" if distinct.tolist() == [0, 1] else "regression"
    are_labels = distinct.dtype.kind == "U" or (distinct.dtype.kind in "biu" and len(distinct) <= most_classes)
    return "classification" if are_labels else "regression"


def read_labels(dataset: Any) -> list[Any]:
    """Every row's label. A data set that does not list them is read once, in a process of its own."""
    if isinstance(dataset, Tensors):
        return [as_label(value) for value in dataset.tensors[-1].reshape(len(dataset), -1).squeeze(1).tolist()]
    if type(dataset) is ConcatDataset:
        return [label for member in dataset.datasets for label in read_labels(member)]
    return isolated(lambda: [as_label(target) for target in _targets_of(dataset)], may_take_long=True)


def find_classes(labels: Iterable[Any], ignored: int) -> list[Any]:
    found = set(labels) - {ignored}
    if None in found:
        raise ConfigError("task=classification needs a whole number or a text as each target. Try task=regression.")
    if len(found) > MOST_CLASSES:
        raise ConfigError(f"The targets have over {MOST_CLASSES:,} different values. Try task=regression.")
    classes = sorted(found, key=lambda label: (isinstance(label, str), label))
    # Labels that count from 0 keep their places even if a few never occur, so class weights stay aligned.
    if classes[:1] == [0] and type(classes[-1]) is int and classes[-1] < 2 * len(classes):
        return list(range(classes[-1] + 1))
    return classes


def as_codes(labels: Sequence[Any], key: str) -> torch.Tensor:
    """A number for each row that is equal where the labels are."""
    if None in labels:
        raise ConfigError(f"{key} needs one class for each sample, but row {labels.index(None)} has none.")
    codes = {label: code for code, label in enumerate(dict.fromkeys(labels))}
    return torch.tensor([codes[label] for label in labels])


class Relabelled(Dataset[Any]):
    """A data set whose labels are replaced by their indices in `classes`."""

    fingerprinted = ("dataset",)

    def __init__(self, dataset: Any, classes: Sequence[Any], ignored: int) -> None:
        self.dataset = dataset
        self.places = {label: place for place, label in enumerate(classes)} | {ignored: ignored}

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, row: int) -> Any:
        [sample] = samples_of(self.dataset, [row])
        if isinstance(sample, Mapping):
            return {**sample, label_key(sample): self.place(as_label(target_of(sample)), row)}
        if is_graph(sample):
            return copy.copy(sample).update({"y": torch.tensor([self.place(as_label(target_of(sample)), row)])})
        value, target = sample
        return value, self.place(as_label(target), row)

    def place(self, label: Any, row: int) -> int:
        if label not in self.places:
            raise ConfigError(f"Row {row} has the label {label!r}, which is not in data.classes.")
        return self.places[label]


def relabelled(dataset: Any, classes: Sequence[Any], ignored: int) -> Any:
    if list(classes) == list(range(len(classes))):
        return dataset
    mapped = Relabelled(dataset, classes, ignored)
    if not isinstance(dataset, Tensors):
        return mapped
    places = [mapped.place(label, row) for row, label in enumerate(read_labels(dataset))]
    return Tensors(*dataset.tensors[:-1], torch.tensor(places))


def _targets_of(dataset: Any) -> Iterable[Any]:
    """torchvision's data sets list their `targets`. The list is trusted only for those that change nothing."""
    is_torchvisions = type(dataset).__module__.startswith("torchvision.")
    if is_torchvisions and len(getattr(dataset, "targets", ())) and not getattr(dataset, "target_transform", None):
        return list(dataset.targets)
    if isinstance(dataset, Batched):
        return (target for rows in torch.arange(len(dataset)).split(1024) for target in dataset.batch(rows)[-1].numpy())
    samples = (dataset[row] for row in range(len(dataset)))
    return (target_of(one) if isinstance(one, Mapping) or is_graph(one) else one[-1] for one in samples)

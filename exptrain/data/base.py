"""What every reader returns."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset


def reads_several(dataset: Any) -> bool:
    return callable(getattr(dataset, "__getitems__", None))


def samples_of(dataset: Any, rows: list[int]) -> list[Any]:
    """As a DataLoader fetches them."""
    return dataset.__getitems__(rows) if reads_several(dataset) else [dataset[row] for row in rows]  # type: ignore[no-any-return]


class Batched(Dataset[Any]):
    """A data set that makes a whole batch in one go, and draws no random numbers."""

    def __len__(self) -> int:
        raise NotImplementedError

    def batch(self, rows: Tensor) -> tuple[Tensor, ...]:
        """Fresh tensors, which the model may change in place."""
        raise NotImplementedError

    def __getitem__(self, row: int) -> tuple[Tensor, ...]:
        return tuple(tensor[0] for tensor in self.batch(torch.tensor([row])))

    def shuffled(self, rows: Tensor, generator: torch.Generator) -> Tensor:
        """An epoch's order. Data on disk may prefer one that is kinder to it."""
        return _shuffled(rows, generator)


class Seeded(Dataset[Any]):
    """A data set that draws from torch's generator for each sample, and may know how to do so for a whole batch."""

    @property
    def makes_batches(self) -> bool:
        raise NotImplementedError

    def batch(self, rows: Tensor, seeds: list[int]) -> tuple[Tensor, ...]:
        """The samples that `__getitem__` gives after `torch.manual_seed` with each one's seed."""
        raise NotImplementedError


class Tensors(Batched):
    """Samples that lie ready in memory."""

    def __init__(self, *tensors: Tensor) -> None:
        self.tensors = tensors

    def __len__(self) -> int:
        return len(self.tensors[0])

    def batch(self, rows: Tensor) -> tuple[Tensor, ...]:
        return tuple([tensor.index_select(0, rows) for tensor in self.tensors])


@dataclass(frozen=True)
class Part:
    """Some rows of a map-style data set, in the data's own order."""

    dataset: Any
    rows: Tensor

    @classmethod
    def whole(cls, dataset: Any) -> "Part":
        return cls(dataset, torch.arange(len(dataset)))

    def __len__(self) -> int:
        return len(self.rows)

    def shuffled(self, generator: torch.Generator) -> Tensor:
        if isinstance(self.dataset, Batched):
            return self.dataset.shuffled(self.rows, generator)
        return _shuffled(self.rows, generator)


@dataclass(frozen=True)
class Groups:
    """Who each row of the training data set belongs to: a file, a series, a value of a column."""

    names: list[str]
    of_row: Tensor


@dataclass(frozen=True)
class Scale:
    """How targets were standardised, along their last dimension: `(value - mean) / deviation`."""

    mean: list[float]
    deviation: list[float]


@dataclass(frozen=True)
class Fitted:
    """What a run saved of its `Data`. A reader that is given this applies it, and fits nothing."""

    task: str
    classes: list[Any] | None
    preprocessing: dict[str, Any]


@dataclass(frozen=True)
class Data:
    train: Part
    val: Part
    test: Part
    task: str
    """The task that the targets are prepared for."""
    classes: list[Any] | None = None
    """The user's label behind each output. For `binary` with one label: those behind 0 and 1."""
    groups: Groups | None = None
    sizes: dict[str, Any] = field(default_factory=dict)
    """Values for a model's `from_data` arguments, where the first sample does not tell them."""
    preprocessing: dict[str, Any] = field(default_factory=dict)
    """What was fitted on the training part, as JSON. It is saved with the model."""
    target_scale: Scale | None = None
    baselines: dict[str, dict[str, float]] = field(default_factory=dict)
    """Test metrics of methods that need no training, by name."""
    evaluation_batch_size: int | None = None
    """1 where the samples of the validation and test parts differ in size."""
    notes: list[str] = field(default_factory=list)
    """What the user should know about how the data was read."""

    def parts(self) -> Iterator[tuple[str, Part]]:
        yield from (("train", self.train), ("val", self.val), ("test", self.test))


def _shuffled(rows: Tensor, generator: torch.Generator) -> Tensor:
    return rows[torch.randperm(len(rows), generator=generator)]

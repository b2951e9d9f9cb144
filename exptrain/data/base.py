"""What every reader returns."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

_MOST_COPIED = 1 << 24


def reads_several(dataset: Any) -> bool:
    return callable(getattr(dataset, "__getitems__", None))


def samples_of(dataset: Any, rows: list[int]) -> list[Any]:
    """The samples of `rows`, fetched as a DataLoader would."""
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
        """The rows in an epoch's order. Data on disk overrides this to read nearby rows together."""
        return rows[torch.randperm(len(rows), generator=generator)]

    def held_targets(self) -> Tensor | None:
        """Every row's target, if they are in memory."""
        return None


class Seeded(Dataset[Any]):
    """A data set with random samples. If `makes_batches`, it can make a whole batch with the same random draws."""

    @property
    def makes_batches(self) -> bool:
        raise NotImplementedError

    def batch(self, rows: Tensor, seeds: list[int]) -> tuple[Tensor, ...]:
        """The samples that `__getitem__` gives after `torch.manual_seed` with each one's seed."""
        raise NotImplementedError

    def held_targets(self) -> Tensor | None:
        return None


class Tensors(Batched):
    """Samples that are tensors in memory."""

    fingerprinted = ("tensors",)

    def __init__(self, *tensors: Tensor) -> None:
        self.tensors = tensors

    def __len__(self) -> int:
        return len(self.tensors[0])

    def batch(self, rows: Tensor) -> tuple[Tensor, ...]:
        return tuple([tensor.index_select(0, rows) for tensor in self.tensors])

    def held_targets(self) -> Tensor | None:
        return self.tensors[1] if len(self.tensors) == 2 else None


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

    def held_targets(self) -> Tensor | None:
        """None where only reading every sample would tell them, or where a copy would be large."""
        held = self.dataset.held_targets() if isinstance(self.dataset, Batched | Seeded) else None
        return None if held is None or held.numel() > max(len(held), _MOST_COPIED) else held[self.rows]

    def shuffled(self, generator: torch.Generator) -> Tensor:
        if isinstance(self.dataset, Batched):
            return self.dataset.shuffled(self.rows, generator)
        return self.rows[torch.randperm(len(self), generator=generator)]


@dataclass(frozen=True)
class Groups:
    """The group of each row of the training data set: a file, a series, or a value of a column."""

    names: list[str]
    of_row: Tensor

    @classmethod
    def of_sizes(cls, names: list[str], sizes: list[int]) -> "Groups | None":
        """Consecutive groups of these sizes, or None if there is only one."""
        return cls(names, torch.arange(len(names)).repeat_interleave(torch.tensor(sizes))) if len(names) > 1 else None


@dataclass(frozen=True)
class Scale:
    """How targets were standardised, along their last dimension: `(value - mean) / deviation`."""

    mean: list[float]
    deviation: list[float]


@dataclass(frozen=True)
class Fitted:
    """The preprocessing that a run saved. A reader that is given it applies it, instead of fitting anew."""

    task: str
    classes: list[Any] | None
    preprocessing: dict[str, Any]


RULES = {"rules": 2}
"""A reader of files saves this with its preprocessing. The number grows when the same file would be read otherwise."""


def is_legacy(preprocessing: dict[str, Any]) -> bool:
    """Whether a run was trained by the first rules, and so must go on reading by them, mistakes included."""
    return bool(preprocessing) and "rules" not in preprocessing


@dataclass(frozen=True)
class Data:
    train: Part
    val: Part
    test: Part
    task: str
    """The task that the targets are prepared for."""
    classes: list[Any] | None = None
    """The user's label for each output of the model. For `binary` with one output, the labels for 0 and 1."""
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
    can_cache: bool = False
    """Whether the reader has the key `data.cache`. A run that waits for its data then suggests it."""
    own_groups: dict[str, Tensor] = field(default_factory=dict)
    """For `val` or `test`, if that is another data set than the training part's: which of `groups` each row is in."""
    columns: list[dict[str, Any]] = field(default_factory=list)
    """How each column of a table was read: its name, role and kind, a raw and a read value, and how many it lacks."""

    def group_of_row(self, part: str) -> Tensor | None:
        """For the rows of that part's data set, if it is known."""
        is_shared = getattr(self, part).dataset is self.train.dataset
        return self.own_groups.get(part, self.groups.of_row if self.groups and is_shared else None)

    def parts(self) -> Iterator[tuple[str, Part]]:
        yield from (("train", self.train), ("val", self.val), ("test", self.test))

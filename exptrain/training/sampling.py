"""`loader.sampler`: which training samples an epoch has, and in which order."""

from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from exptrain import seeds
from exptrain.config import targets
from exptrain.config.settings import Function, Settings
from exptrain.data.base import Data, Part
from exptrain.data.labels import Relabelled, as_label, read_labels
from exptrain.data.loading.batches import BatchReader
from exptrain.errors import ConfigError
from exptrain.system.process import isolated

_BATCHES_SORTED_TOGETHER = 50  # More would save a little padding, and bring the same samples together more often.
_ROWS_AT_A_TIME = 256


class Sampler:
    """Each sample once, at random. The tensors of the subclasses have a value for each row of the data set."""

    def order(self, part: Part, generator: torch.Generator) -> Tensor:
        """As many rows as `part` has, in the form that `BatchReader.read` takes."""
        return part.shuffled(generator)

    def drawable(self, part: Part) -> Part:
        return part

    def check(self, part: Part, whose: str) -> None:
        if len(part) and not len(self.drawable(part)):
            raise ConfigError(f"loader.sampler gives the weight 0 to every sample of {whose}. Give some of them more.")


class InOrder(Sampler):
    def order(self, part: Part, generator: torch.Generator) -> Tensor:
        return part.rows


@dataclass(frozen=True)
class Weighted(Sampler):
    weights: Tensor

    def order(self, part: Part, generator: torch.Generator) -> Tensor:
        rows = self.drawable(part).rows
        rows = rows[torch.randperm(len(rows), generator=generator)]
        return _drawn(part, rows, self.weights[rows], generator)

    def drawable(self, part: Part) -> Part:
        return Part(part.dataset, part.rows[self.weights[part.rows] > 0])


@dataclass(frozen=True)
class Balanced(Sampler):
    classes: Tensor

    def order(self, part: Part, generator: torch.Generator) -> Tensor:
        rows = part.rows[torch.randperm(len(part), generator=generator)]
        classes, places = self.classes[rows].sort(stable=True)
        return _drawn(part, rows[places], 1 / classes.bincount()[classes].double(), generator)


@dataclass(frozen=True)
class ByLength(Sampler):
    lengths: Tensor
    batch_size: int

    def order(self, part: Part, generator: torch.Generator) -> Tensor:
        pools = part.shuffled(generator).split(_BATCHES_SORTED_TOGETHER * self.batch_size)
        return torch.cat([self._in_batches(pool, generator) for pool in pools])

    def _in_batches(self, pool: Tensor, generator: torch.Generator) -> Tensor:
        rows = pool[self.lengths[pool].argsort(stable=True)]
        full, rest = divmod(len(rows), self.batch_size)
        # The short batch comes last. It is cut out anywhere, or it would always hold the longest samples.
        start = int(torch.randint(full + 1, (), generator=generator)) * self.batch_size
        batches = torch.cat([rows[:start], rows[start + rest :]]).view(full, self.batch_size)
        return torch.cat([batches[torch.randperm(full, generator=generator)].flatten(), rows[start : start + rest]])


def _drawn(part: Part, rows: Tensor, weights: Tensor, generator: torch.Generator) -> Tensor:
    """Systematic sampling: each row, and each run of rows, comes as often as its weight says, rounded up or down."""
    ends = weights.cumsum(0)
    offset = torch.rand((), dtype=torch.float64, generator=generator)
    points = (torch.arange(len(part), dtype=torch.float64) + offset) * (ends[-1] / len(part))
    drawn = rows[torch.searchsorted(ends[:-1], points, right=True)]
    order = Part(part.dataset, drawn).shuffled(generator)
    rising, places = order.sort(stable=True)
    earlier_draws = torch.arange(len(order)) - torch.searchsorted(rising, rising)
    return order.index_add(0, places, earlier_draws * len(part.dataset))


def build_sampler(settings: Settings, data: Data, reader: BatchReader) -> tuple[Sampler, list[str]]:
    """Returns notes for the user too. Samples are read in a process of their own, which leaves no open file here."""
    chosen, train = settings.loader.sampler, data.train
    if chosen is None:
        return Sampler() if settings.trainer.shuffle else InOrder(), []
    if chosen == "by_length":
        lengths = _of_each_sample(reader, train.rows, length_of)
        note = f"Batches hold samples of like lengths, which run from {min(lengths):,} to {max(lengths):,} values."
        if min(lengths) == max(lengths):
            note = "All training samples have the same length, so loader.sampler=by_length only shuffles them."
        return ByLength(_by_row(train, lengths), settings.trainer.batch_size), [note]
    reader.allow_repeats()
    if chosen == "balanced":
        classes = _classes(settings, data, reader)
        sizes = np.bincount(classes)
        note = f"Each class is drawn equally often. The classes have {sizes.min():,} to {sizes.max():,} samples."
        return Balanced(_by_row(train, classes)), [note]
    sampler = Weighted(torch.from_numpy(isolated(lambda: _weights(chosen, settings, train), may_take_long=True)))
    sampler.check(train, "the training part")
    return sampler, []


def length_of(sample: Any) -> int:
    """The number of values in a sample's input, so it does not matter which dimension varies."""
    value = sample[0] if isinstance(sample, tuple) and len(sample) == 2 else sample
    return _count_values(value.get("input_ids", value) if isinstance(value, Mapping) else value)


def _count_values(value: Any) -> int:
    if isinstance(value, Tensor | np.ndarray):
        return int(np.prod(value.shape))
    if hasattr(value, "num_nodes"):  # A graph of PyTorch Geometric, whose `len` counts its attributes.
        return int(value.num_nodes)
    if isinstance(value, Mapping | list | tuple):
        return sum(map(_count_values, value.values() if isinstance(value, Mapping) else value))
    return len(value) if isinstance(value, Sized) else 1


def _of_each_sample(reader: BatchReader, rows: Tensor, value_of: Callable[[Any], Any]) -> list[Any]:
    def read() -> list[Any]:
        with targets.blamed_on("Reading the training samples for loader.sampler"):
            chunks = (reader.samples(some.tolist(), epoch=-1) for some in rows.split(_ROWS_AT_A_TIME))
            return [value_of(sample) for samples in chunks for sample in samples]

    return isolated(read, may_take_long=True)


def _by_row(part: Part, values: list[int]) -> Tensor:
    return torch.zeros(len(part.dataset), dtype=torch.int64).index_put_((part.rows,), torch.tensor(values))


def _classes(settings: Settings, data: Data, reader: BatchReader) -> list[int]:
    """A number for each training sample that is equal where the labels are."""
    rows, advice = data.train.rows, "Name a function that returns one weight a sample instead."
    if _of_each_sample(reader, rows[:1], lambda sample: isinstance(sample, tuple | list))[0]:
        if data.task not in ("classification", "binary") and not settings.task.has_own_step:
            raise ConfigError(f"loader.sampler=balanced needs classes, but the task is {data.task}. {advice}")
        every = read_labels(data.train.dataset)
        labels = [every[row] for row in rows.tolist()]
    else:
        labels = _of_each_sample(reader, rows, _named_label)
    if None in labels:
        row = int(rows[labels.index(None)])
        raise ConfigError(f"loader.sampler=balanced needs one class for each sample, but row {row} has none. {advice}")
    codes = {label: code for code, label in enumerate(dict.fromkeys(labels))}
    return [codes[label] for label in labels]


def _named_label(sample: Any) -> Any:
    """As Hugging Face's dicts and PyTorch Geometric's graphs name it."""
    is_dict = isinstance(sample, Mapping)
    return as_label(sample.get("labels", sample.get("label")) if is_dict else getattr(sample, "y", None))


def _weights(function: Function, settings: Settings, train: Part) -> np.ndarray:
    """What the user's function gives each row of the data set, checked, and scaled so that no sum overflows."""
    name = f"loader.sampler={function if isinstance(function, str) else function.get('_target_')}"
    if isinstance(function, str) and "." not in function:
        raise ConfigError(f"{name}: should be balanced, by_length, or a function such as mine.weights.")
    dataset = train.dataset.dataset if isinstance(train.dataset, Relabelled) else train.dataset
    seeds.seed_everything(seeds.derive("sampler", settings.seed))
    with targets.blamed_on(f"{name}, which is called with the data set,"):
        returned = targets.callable_of(function, "loader.sampler")(dataset)
    wanted = f"It must return one weight for each of the data set's {len(dataset):,} samples"
    try:
        weights = np.array(returned.tolist() if isinstance(returned, Tensor) else returned, dtype=np.float64)
    except (TypeError, ValueError):
        weights = np.empty(())
    if not weights.ndim:
        raise ConfigError(f"{name} returned a {type(returned).__name__}. {wanted}, as a list or an array of numbers.")
    if weights.shape != (len(dataset),):
        raise ConfigError(f"{name} returned weights of shape {list(weights.shape)}. {wanted}.")
    rows = train.rows.numpy()
    for row in rows[~(np.isfinite(weights[rows]) & (weights[rows] >= 0))][:1]:
        raise ConfigError(f"{name} gives row {row} the weight {weights[row]}. A weight must be finite, and 0 or more.")
    return weights / float(weights[rows].max() or 1)

"""From rows of a data set to a batch that the model can take."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from exptrain import seeds
from exptrain.config.targets import parameters_of
from exptrain.data.base import Batched, Seeded, reads_several, samples_of
from exptrain.data.loading import collators
from exptrain.data.loading.generators import generators_of
from exptrain.data.loading.nested import map_leaves
from exptrain.data.samples import is_graph
from exptrain.errors import ConfigError


class BatchReader:
    """Reads batches whose content is a pure function of seed, epoch and row, whoever reads them."""

    def __init__(
        self,
        dataset: Any,
        name: str,
        seed: int,
        dtype: torch.dtype,
        *,
        collate: bool,
        collate_fn: Callable[..., Any] | None = None,
    ) -> None:
        if collate_fn and "training" in parameters_of(collate_fn):
            collate_fn = functools.partial(collate_fn, training=name == "train")
        self._collate_fn, self.stacks_samples = collate_fn, collate and not collate_fn
        self.dataset, self.name, self.seed, self.dtype, self.collate = dataset, name, seed, dtype, collate
        is_batched = isinstance(dataset, Batched)
        self._in_one_go = is_batched and self.stacks_samples
        self._is_seeded = self.stacks_samples and isinstance(dataset, Seeded) and dataset.makes_batches
        self._generators = {} if is_batched else generators_of(dataset)
        self.drawn_from: set[str] = set()
        """The random generators that the data set has used so far. Seeding all would cost more than loading."""
        self.masks_by_row = False
        """Whether Hugging Face's masking collator draws for each row, so that the masks do not depend on the share."""
        self.cached: Callable[[Tensor, int], Any] | None = None
        self._period = 0

    @property
    def makes_whole_batches(self) -> bool:
        """Whether reading runs no code for single samples, and no collate function."""
        return self._in_one_go

    def allow_repeats(self) -> None:
        """From now on `row + n * len(dataset)` stands for a further draw of `row`, with random numbers of its own."""
        self._period = len(self.dataset)

    def read(self, rows: Tensor, epoch: int) -> Any:
        """The collated batch, or the list of samples if `collate` is off."""
        draws, rows = rows, rows % self._period if self._period else rows
        if self._in_one_go:
            return cast(self.dataset.batch(rows), self.dtype)
        if self._is_seeded:
            return cast(self.dataset.batch(rows, [self._seed(epoch, r, "torch") for r in draws.tolist()]), self.dtype)
        if self.cached:
            return self.cached(rows, epoch)
        return self.batch_of(self.samples(draws.tolist(), epoch), rows, epoch)

    def batch_of(self, samples: list[Any], rows: Tensor, epoch: int) -> Any:
        if self._collate_fn:
            if collators.is_from_transformers(self._collate_fn):
                samples = [collators.without_text(sample) for sample in samples]
                if self.masks_by_row and getattr(self._collate_fn, "mlm", False):
                    return cast(self._masked(self._collate_fn, samples, rows, epoch), self.dtype)
            seeds.seed_everything(self._seed(epoch, int(rows[0]), "collate"))
            return cast(self._collate_fn(samples), self.dtype)
        if not self.collate:
            return [cast(sample, self.dtype) for sample in samples]
        try:
            return cast(default_collate(samples), self.dtype)
        except (RuntimeError, TypeError) as error:
            if is_graph(samples[0]):
                raise ConfigError("Graphs need loader.collate_fn=torch_geometric.data.Batch.from_data_list.") from error
            raise ConfigError(
                f"The {self.name} samples in rows {rows[:8].tolist()}{'…' * (len(rows) > 8)} cannot be stacked "
                f"into a batch ({error}). Return tensors of one shape, or set loader.collate_fn or "
                "loader.collate=false."
            ) from error

    def samples(self, rows: list[int], epoch: int) -> list[Any]:
        """Reads again, with more generators seeded, whenever the data set draws from one that was not."""
        while True:
            idle = [name for name in self._generators if name not in self.drawn_from]
            before = [self._generators[name].state() for name in idle]
            samples = self._fetch(rows, epoch)
            used = {name for name, state in zip(idle, before, strict=True) if self._generators[name].state() != state}
            if not used:
                return samples
            self.drawn_from |= used

    def _masked(self, collator: Any, samples: list[Any], rows: Tensor, epoch: int) -> Any:
        batches = []
        for sample, row in zip(samples, rows.tolist(), strict=True):
            seeds.seed_everything(self._seed(epoch, row, "collate"))
            batches.append(collator([sample]))
        return collators.joined(batches, collator.tokenizer)

    def _seed(self, epoch: int, row: int, generator: str) -> int:
        return seeds.derive("sample", self.seed, self.name, epoch, row, generator)

    def _fetch(self, draws: list[int], epoch: int) -> list[Any]:
        rows = [draw % self._period for draw in draws] if self._period else draws
        if not self.drawn_from and reads_several(self.dataset):
            return self.dataset.__getitems__(rows)  # type: ignore[no-any-return]
        samples = []
        for row, draw in zip(rows, draws, strict=True):
            for name in self.drawn_from:
                self._generators[name].seed(self._seed(epoch, draw, name))
            try:
                samples.append(samples_of(self.dataset, [row])[0])
            except Exception as error:
                error.add_note(f"reading row {row} of the {self.name} data")
                raise
        return samples


def cast(value: Any, dtype: torch.dtype) -> Any:
    """`value` with its floating-point tensors in `dtype`. All else, such as token ids, is left alone."""
    if type(value) is tuple and all(type(item) is Tensor for item in value):  # The usual batch, on every step.
        return tuple([item.to(dtype) if item.is_floating_point() else item for item in value])

    def cast_leaf(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf":
            leaf = torch.from_numpy(leaf.copy())
        return copy.copy(leaf).apply(cast_tensor) if is_graph(leaf) else cast_tensor(leaf)

    def cast_tensor(leaf: Any) -> Any:
        return leaf.to(dtype) if isinstance(leaf, Tensor) and leaf.is_floating_point() else leaf

    return map_leaves(value, cast_leaf)

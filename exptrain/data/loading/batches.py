"""From rows of a data set to a batch that the model can take."""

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
from exptrain.data.loading.generators import generators_of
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
        self._streams = {} if is_batched else generators_of(dataset)
        self.drawn_from: set[str] = set()
        """The streams that the data set has been seen to use. Seeding the others would cost more than loading."""
        self.cached: Callable[[Tensor, int], Any] | None = None

    def read(self, rows: Tensor, epoch: int) -> Any:
        """The collated batch, or the list of samples if `collate` is off."""
        if self._in_one_go:
            return cast(self.dataset.batch(rows), self.dtype)
        if self._is_seeded:
            return cast(self.dataset.batch(rows, [self._seed(epoch, r, "torch") for r in rows.tolist()]), self.dtype)
        if self.cached:
            return self.cached(rows, epoch)
        return self.batch_of(self.samples(rows.tolist(), epoch), rows, epoch)

    def batch_of(self, samples: list[Any], rows: Tensor, epoch: int) -> Any:
        if self._collate_fn:
            seeds.seed_everything(self._seed(epoch, int(rows[0]), "collate"))
            return cast(self._collate_fn(samples), self.dtype)
        if not self.collate:
            return [cast(sample, self.dtype) for sample in samples]
        try:
            return cast(default_collate(samples), self.dtype)
        except (RuntimeError, TypeError) as error:
            raise ConfigError(
                f"The {self.name} samples in rows {rows[:8].tolist()}{'…' * (len(rows) > 8)} cannot be stacked "
                f"into a batch ({error}). Return tensors of one shape, or set loader.collate_fn or "
                "loader.collate=false."
            ) from error

    def samples(self, rows: list[int], epoch: int) -> list[Any]:
        while True:
            idle = [name for name in self._streams if name not in self.drawn_from]
            before = [self._streams[name].state() for name in idle]
            samples = self._fetch(rows, epoch)
            woken = {name for name, state in zip(idle, before, strict=True) if self._streams[name].state() != state}
            if not woken:
                return samples
            self.drawn_from |= woken

    def _seed(self, epoch: int, row: int, stream: str) -> int:
        return seeds.derive("sample", self.seed, self.name, epoch, row, stream)

    def _fetch(self, rows: list[int], epoch: int) -> list[Any]:
        if not self.drawn_from and reads_several(self.dataset):
            return self.dataset.__getitems__(rows)  # type: ignore[no-any-return]
        samples = []
        for row in rows:
            for name in self.drawn_from:
                self._streams[name].seed(self._seed(epoch, row, name))
            try:
                samples.append(samples_of(self.dataset, [row])[0])
            except Exception as error:
                error.add_note(f"reading row {row} of the {self.name} data")
                raise
        return samples


def cast(value: Any, dtype: torch.dtype) -> Any:
    """`value` with its floating-point tensors in `dtype`. All else, such as token ids, is left alone."""
    if isinstance(value, Tensor):
        return value.to(dtype) if value.is_floating_point() else value
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return cast(torch.from_numpy(value.copy()), dtype)
    if type(value) in (tuple, list):
        return type(value)([cast(item, dtype) for item in value])
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(cast(item, dtype) for item in value)
    if type(value) is dict:
        return {name: cast(item, dtype) for name, item in value.items()}
    return value

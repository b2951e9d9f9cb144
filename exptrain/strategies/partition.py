"""Dividing the samples among `fedavg`'s clients."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from exptrain import seeds
from exptrain.data.base import Data, Part
from exptrain.data.labels import read_labels
from exptrain.errors import ConfigError
from exptrain.storage.events import safe_name

Partition = Literal["iid", "contiguous", "dirichlet", "dirichlet_capped", "classes", "group"]
Shares = dict[object, np.ndarray]
"""For each class, the fraction of it that each client gets."""

_LEAST_SAMPLES, _MOST_DRAWS = 10, 1000


@dataclass(frozen=True)
class Client:
    name: str
    train: Part
    val: Tensor
    """Its rows of the validation part, dealt out by the same rule."""
    test: Tensor = field(default_factory=lambda: torch.arange(0))


def make_clients(
    data: Data, partition: Partition, count: int, alpha: float, seed: int, classes_per_client: int = 2
) -> list[Client]:
    names, parts = [str(number) for number in range(count)], (data.train, data.val, data.test)
    if partition == "group":
        assert data.groups
        names = _distinct([safe_name(name) for name in data.groups.names])
        dealt = [_by_group(data, name, count, seed) for name, _ in data.parts()]
    elif partition == "contiguous":
        dealt = [list(part.rows.tensor_split(count)) for part in parts]
    elif partition == "iid":
        dealt = [_iid(part, count, seed) for part in parts]
    else:
        by_class = _ByClass(data, partition, count, seed)
        if partition == "dirichlet":
            dealt = by_class.dirichlet(alpha)
        else:
            dealt = by_class.cut(by_class.few(classes_per_client) if partition == "classes" else by_class.capped(alpha))
    return [
        Client(name, Part(data.train.dataset, train), val, test)
        for name, train, val, test in zip(names, *dealt, strict=True)
    ]


def _by_group(data: Data, name: str, count: int, seed: int) -> list[Tensor]:
    part, of_row = getattr(data, name), data.group_of_row(name)
    if of_row is not None:
        return _by_owner(part.rows, of_row[part.rows], count)
    # A random share would pass for the site's own test result.
    return _iid(part, count, seed) if name == "val" else [part.rows[:0]] * count


def _iid(part: Part, count: int, seed: int) -> list[Tensor]:
    order = torch.randperm(len(part), generator=seeds.generator("partition", seed))
    return [rows.sort().values for rows in part.rows[order].tensor_split(count)]


class _ByClass:
    """Each class is dealt out in proportions that are the same in the training, validation and test parts."""

    def __init__(self, data: Data, partition: Partition, count: int, seed: int) -> None:
        self._data, self._count = data, count
        self._random = np.random.default_rng(seeds.derive("partition", seed))
        self._labels = {id(data.train.dataset): read_labels(data.train.dataset)}
        if None in self._labels_of(data.train):
            raise ConfigError(f"strategy.partition={partition} needs one class for each sample. Use iid or contiguous.")
        places = self._places(data.train)
        self._sizes = {label: len(places[label]) for label in sorted(places, key=lambda x: (isinstance(x, str), x))}

    def dirichlet(self, alpha: float) -> list[list[Tensor]]:
        """After Hsu et al. (2019). The order of the draws is that of stored runs."""
        data, random, count = self._data, self._random, self._count
        known = dict.fromkeys(self._labels_of(data.train) + self._labels_of(data.val))
        shares = {label: random.dirichlet([alpha] * count) for label in known}
        return self._dealt(shares, lambda size, share: random.choice(count, size, p=share))

    def capped(self, alpha: float) -> Shares:
        """As in NIID-Bench (Li et al., 2022): a client that has an even share of all samples gets no further class."""
        even = len(self._data.train) / self._count
        for _ in range(_MOST_DRAWS if even >= _LEAST_SAMPLES else 0):
            shares, held = {}, np.zeros(self._count)
            for label, size in self._sizes.items():
                shares[label], has_room = np.zeros(self._count), held < even
                shares[label][has_room] = self._random.dirichlet([alpha] * int(has_room.sum()))
                held += _counts(size, shares[label])
            if held.min() >= _LEAST_SAMPLES:
                return shares
        raise ConfigError(
            f"strategy.partition=dirichlet_capped found no way to give each of {self._count:,} clients "
            f"{_LEAST_SAMPLES} samples. Lower strategy.clients, raise strategy.alpha, or use dirichlet."
        )

    def few(self, each: int) -> Shares:
        """As in NIID-Bench: the classes go round once, so that each is held, and the others are drawn."""
        classes, count = len(self._sizes), self._count
        if not (least := -(-classes // count)) <= each <= classes:
            raise ConfigError(
                f"strategy.classes_per_client={each}: for {count:,} clients to hold the training part's {classes:,} "
                f"classes, it must be from {least:,} to {classes:,}. Change it, or strategy.clients."
            )
        holds, turns = np.zeros((count, classes), bool), np.arange(max(count, classes))
        holds[turns % count, turns % classes] = True
        for own in holds:
            own[self._random.choice(np.flatnonzero(~own), each - own.sum(), replace=False)] = True
        return dict(zip(self._sizes, (holds / holds.sum(0)).T, strict=True))

    def cut(self, shares: Shares) -> list[list[Tensor]]:
        clients = np.arange(self._count)
        return self._dealt(shares, lambda size, share: self._random.permutation(clients.repeat(_counts(size, share))))

    def _dealt(self, shares: Shares, owners_of: Callable[[int, np.ndarray], np.ndarray]) -> list[list[Tensor]]:
        """For each part, each client's rows. A class without shares goes to none."""
        dealt = []
        for _, part in self._data.parts():
            owners = np.full(len(part), self._count)
            for label, members in self._places(part).items():
                if label in shares:
                    owners[members] = owners_of(len(members), shares[label])
            dealt.append(_by_owner(part.rows, torch.from_numpy(owners), self._count)[: self._count])
        return dealt

    def _places(self, part: Part) -> dict[object, list[int]]:
        labels, places = self._labels_of(part), dict[object, list[int]]()
        for place, row in enumerate(part.rows.tolist()):
            places.setdefault(labels[row], []).append(place)
        return places

    def _labels_of(self, part: Part) -> list[object]:
        """Of its whole data set."""
        if id(part.dataset) not in self._labels:
            self._labels[id(part.dataset)] = read_labels(part.dataset)
        return self._labels[id(part.dataset)]


def _counts(size: int, shares: np.ndarray) -> np.ndarray:
    """Whole numbers that add up to `size`."""
    return np.diff((shares.cumsum() * size).round().astype(np.int64), prepend=0)


def _by_owner(rows: Tensor, owners: Tensor, count: int) -> list[Tensor]:
    return list(rows[owners.argsort(stable=True)].split(owners.bincount(minlength=count).tolist()))


def _distinct(names: list[str]) -> list[str]:
    """Names that differ only in characters that were replaced, or in case, would share a metric or a file."""
    clash = len({name.lower() for name in names}) < len(names)
    return [f"{number}-{name}" for number, name in enumerate(names)] if clash else names

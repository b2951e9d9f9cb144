"""Who gets which rows under `fedavg`."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from exptrain import seeds
from exptrain.data.base import Data, Part
from exptrain.data.labels import read_labels
from exptrain.errors import ConfigError
from exptrain.storage.events import safe_name

Partition = Literal["iid", "contiguous", "dirichlet", "group"]


@dataclass(frozen=True)
class Client:
    name: str
    train: Part
    val: Tensor
    """Its rows of the validation part, dealt out by the same rule."""


def make_clients(data: Data, partition: Partition, count: int, alpha: float, seed: int) -> list[Client]:
    names = [str(number) for number in range(count)]
    if partition == "group":
        assert data.groups
        names = _distinct([safe_name(name) for name in data.groups.names])
        train = _by_owner(data.train.rows, data.groups.of_row[data.train.rows], count)
        has_groups = data.val.dataset is data.train.dataset
        val = (
            _by_owner(data.val.rows, data.groups.of_row[data.val.rows], count)
            if has_groups
            else _iid(data.val, count, seed)
        )
    elif partition == "dirichlet":
        train, val = _dirichlet(data, count, alpha, seed)
    elif partition == "contiguous":
        train, val = (list(part.rows.tensor_split(count)) for part in (data.train, data.val))
    else:
        train, val = (_iid(part, count, seed) for part in (data.train, data.val))
    return [
        Client(name, Part(data.train.dataset, rows), held) for name, rows, held in zip(names, train, val, strict=True)
    ]


def _iid(part: Part, count: int, seed: int) -> list[Tensor]:
    order = torch.randperm(len(part), generator=seeds.generator("partition", seed))
    return [rows.sort().values for rows in part.rows[order].tensor_split(count)]


def _dirichlet(data: Data, count: int, alpha: float, seed: int) -> tuple[list[Tensor], list[Tensor]]:
    """Each class is dealt out in proportions drawn from Dirichlet(alpha), after Hsu et al. (2019)."""
    labels = read_labels(data.train.dataset)
    if None in labels:
        raise ConfigError("strategy.partition=dirichlet needs one class for each sample. Use iid or contiguous.")
    val_labels = labels if data.val.dataset is data.train.dataset else read_labels(data.val.dataset)
    random = np.random.default_rng(seeds.derive("partition", seed))
    shares = {label: random.dirichlet([alpha] * count) for label in dict.fromkeys(labels + val_labels)}

    def dealt(part: Part, labels: list[object]) -> list[Tensor]:
        places: dict[object, list[int]] = {}
        for place, row in enumerate(part.rows.tolist()):
            places.setdefault(labels[row], []).append(place)
        owners = np.zeros(len(part), np.int64)
        for label, members in places.items():
            owners[members] = random.choice(count, len(members), p=shares[label])
        return _by_owner(part.rows, torch.from_numpy(owners), count)

    return dealt(data.train, labels), dealt(data.val, val_labels)


def _by_owner(rows: Tensor, owners: Tensor, count: int) -> list[Tensor]:
    return list(rows[owners.argsort(stable=True)].split(owners.bincount(minlength=count).tolist()))


def _distinct(names: list[str]) -> list[str]:
    """Names that differ only in characters that were replaced, or in case, would share a metric or a file."""
    clash = len({name.lower() for name in names}) < len(names)
    return [f"{number}-{name}" for number, name in enumerate(names)] if clash else names

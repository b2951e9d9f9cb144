"""Any Dataset of (input, target) will do. exptrain cuts the validation and test parts from it."""

import math

import torch
from torch import Tensor
from torch.utils.data import Dataset


class Spirals(Dataset[tuple[Tensor, Tensor]]):
    """Noisy points on the arms of a spiral, each labelled with its arm."""

    def __init__(self, count: int, arms: int) -> None:
        self.labels, radii = torch.randint(arms, (count,)), 0.2 + torch.rand(count)
        angles = 2 * math.pi * self.labels / arms + 4 * radii + 0.2 * torch.randn(count)
        self.points = radii[:, None] * torch.stack([angles.cos(), angles.sin()], 1)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, row: int) -> tuple[Tensor, Tensor]:
        return self.points[row], self.labels[row]

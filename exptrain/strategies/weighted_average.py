"""Averaging the clients' copies of the weights, which all start from the same values."""

import torch
from torch import Tensor

from exptrain.world.base import World
from exptrain.world.flat import flat_zeros_like


class WeightedAverage:
    """Averages the changes from the common start, the `anchor`, so that an unchanged value keeps its exact bits."""

    def __init__(self, tensors: list[Tensor], *, precise: bool = False) -> None:
        """`precise` sums in 64 bits."""
        self._tensors = tensors
        self.anchor = [tensor.detach().clone() for tensor in tensors]
        least = torch.float64 if precise else torch.float32
        self._buffers, self.change = flat_zeros_like(self.anchor, lambda t: torch.promote_types(t.dtype, least))

    @torch.no_grad()
    def add(self, weight: float) -> None:
        """Counts the tensors as they are now, with `weight` out of 1."""
        for change, tensor, anchor in zip(self.change, self._tensors, self.anchor, strict=True):
            change.add_(tensor - anchor, alpha=weight)

    def sum_over(self, world: World) -> None:
        for buffer in self._buffers:
            world.sum(buffer)

    def move_anchor(self) -> None:
        for anchor, change in zip(self.anchor, self.change, strict=True):
            anchor.add_(change)

    @torch.no_grad()
    def rewind(self) -> None:
        for tensor, anchor in zip(self._tensors, self.anchor, strict=True):
            tensor.copy_(anchor)

    def clear(self) -> None:
        for buffer in self._buffers:
            buffer.zero_()

"""Averaging the ranks' or clients' copies of some tensors, which all start from the same values."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from exptrain.world.base import World
from exptrain.world.flat import flat_zeros_like


class WeightedAverage:
    """Averages the changes from the common start, the `anchor`, so that an unchanged value keeps its exact bits."""

    def __init__(self, tensors: Callable[[], list[Tensor]], *, precise: bool = False) -> None:
        """`tensors` is asked each time, since a module may replace its own. `precise` sums in 64 bits."""
        self._tensors = tensors
        self.anchor = [tensor.detach().clone() for tensor in tensors()]
        least = torch.float64 if precise else torch.float32
        self._buffers, self.change = flat_zeros_like(self.anchor, lambda t: torch.promote_types(t.dtype, least))

    @torch.no_grad()
    def add(self, weight: float) -> None:
        """Counts the tensors as they are now, with `weight` out of 1."""
        for change, tensor, anchor in zip(self.change, self._tensors(), self.anchor, strict=True):
            moved = tensor - anchor
            # A constant mask may hold infinities, whose difference is NaN.
            change.add_(moved if tensor.requires_grad else moved.masked_fill_(tensor == anchor, 0), alpha=weight)

    def sum_over(self, world: World) -> None:
        for buffer in self._buffers:
            world.sum(buffer)

    def move_anchor(self) -> None:
        for anchor, change in zip(self.anchor, self.change, strict=True):
            anchor.add_(change)

    @torch.no_grad()
    def rewind(self) -> None:
        for tensor, anchor in zip(self._tensors(), self.anchor, strict=True):
            tensor.copy_(anchor)

    def clear(self) -> None:
        for buffer in self._buffers:
            buffer.zero_()

    def average(self, world: World, weight: float) -> None:
        """The whole merge, where each rank holds one copy."""
        if self.anchor:
            self.add(weight)
            self.sum_over(world)
            self.move_anchor()
            self.rewind()
            self.clear()


def saved_buffers(model: nn.Module, *, floating: bool) -> Callable[[], list[Tensor]]:
    """A getter for the buffers in the model's state dict: statistics if `floating`, else counters."""
    saved = model.state_dict().keys()
    places = [
        (module, name)
        for prefix, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if f"{prefix}.{name}".lstrip(".") in saved
        and not buffer.is_sparse
        and (buffer.is_floating_point() or buffer.is_complex()) == floating
    ]
    return lambda: [getattr(module, name) for module, name in places]


def statistics_of(model: nn.Module, moving_names: Iterable[str]) -> Callable[[], list[Tensor]]:
    """A getter for what training changes without a gradient, and a merge therefore averages."""
    buffers = saved_buffers(model, floating=True)
    moving = [tensor for name in moving_names if (tensor := model.get_parameter(name)).is_floating_point()]
    return lambda: buffers() + moving

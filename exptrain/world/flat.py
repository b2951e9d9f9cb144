"""Many tensors laid end to end in one buffer, so that one operation serves them all."""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from exptrain.errors import TrainingError
from exptrain.world.memory import shared_zeros

ALIGNMENT = 16
"""Elements. Tensors and slices start on cache lines, so no two ranks write to one."""


class FlatLayout:
    """Where each of some tensors lies in a flat buffer. Each keeps its order in memory, such as channels-last."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._forms = [(tensor.shape, torch.empty_like(tensor, device="meta").stride()) for tensor in tensors]
        padded = (-(-tensor.numel() // ALIGNMENT) * ALIGNMENT for tensor in tensors)
        *self.starts, self.size = itertools.accumulate(padded, initial=0)

    def views(self, flat: Tensor) -> list[Tensor]:
        return [self.shaped(index, flat[start:]) for index, start in enumerate(self.starts)]

    def shaped(self, index: int, flat: Tensor) -> Tensor:
        """The start of `flat`, seen as the tensor at `index`."""
        return flat.as_strided(*self._forms[index])


def flat_zeros_like(
    tensors: Sequence[Tensor], dtype_of: Callable[[Tensor], torch.dtype] = lambda tensor: tensor.dtype
) -> tuple[list[Tensor], list[Tensor]]:
    """A flat buffer for each type among the tensors, and in those a view for each tensor."""
    buffers = []
    views: dict[int, Tensor] = {}
    for dtype in dict.fromkeys(map(dtype_of, tensors)):
        indices = [index for index, tensor in enumerate(tensors) if dtype_of(tensor) == dtype]
        layout = FlatLayout([tensors[index] for index in indices])
        buffers.append(torch.zeros(layout.size, dtype=dtype, device=tensors[0].device))
        views.update(zip(indices, layout.views(buffers[-1]), strict=True))
    return buffers, [views[index] for index in range(len(tensors))]


def move_to_shared_memory(tensors: Sequence[Tensor]) -> Tensor:
    """Moves tensors of one type into one buffer that forked processes share, and returns the buffer."""
    layout = FlatLayout(tensors)
    flat = shared_zeros(layout.size, dtype=tensors[0].dtype)
    for tensor, view in zip(tensors, layout.views(flat), strict=True):
        tensor.data = view.copy_(tensor.data)
    return flat


class Addresses:
    """Notices a model that gives a parameter new data, and so silently leaves the shared weights."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors, self._addresses = tensors, [tensor.data_ptr() for tensor in tensors]

    def check(self) -> None:
        if [tensor.data_ptr() for tensor in self._tensors] != self._addresses:
            raise TrainingError(
                "the model replaced a parameter's data while it trained, so its weights cannot be shared. "
                "Use strategy=ddp_cpu"
            )

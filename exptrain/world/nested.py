"""Collectives for values that hold a model's worth of tensors, of which pickling would make several copies.

The value travels as an outline, and its large tensors apart from that, straight into their place.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from exptrain.data.loading.nested import map_leaves
from exptrain.world.base import World

_LARGE_BYTES = 1 << 16
_PIECE_BYTES = 1 << 22


@dataclass(frozen=True)
class _Gap:
    shape: torch.Size
    dtype: torch.dtype


def broadcast_nested(world: World, value: Any) -> Any:
    """Rank 0's value, which that rank gets back uncopied."""
    if world.size == 1:
        return value
    outline, pieces = _taken_apart(value if world.rank == 0 else None)
    outline = world.broadcast(outline)
    if world.rank:
        value, pieces = _with_room(outline)
    for piece in pieces:
        world.broadcast_tensor(piece)
    return value


def gather_nested(world: World, value: Any) -> list[Any]:
    """Every rank's value on rank 0, whose own is uncopied. Empty on the others."""
    outline, pieces = _taken_apart(value if world.rank else None)
    gathered = [_with_room(outline) for outline in world.gather(outline)][1:]
    for number in range(max(world.all_gather(len(pieces)))):
        sent = world.gather(pieces[number].numpy() if number < len(pieces) else None)
        for (_, rooms), piece in zip(gathered, sent[1:], strict=True):
            if piece is not None:
                rooms[number].numpy()[:] = piece
    return [] if world.rank else [value, *(of_rank for of_rank, _ in gathered)]


def _taken_apart(value: Any) -> tuple[Any, list[Tensor]]:
    """The outline, and the bytes that it lacks."""
    pieces: list[Tensor] = []

    def take_out(item: Any) -> Any:
        is_plain = type(item) is Tensor and item.layout is torch.strided and item.is_cpu and not item.is_quantized
        if not is_plain or item.requires_grad or item.nbytes < _LARGE_BYTES:
            return item
        pieces.extend(_pieces_of(item.resolve_conj().contiguous()))
        return _Gap(item.shape, item.dtype)

    return map_leaves(value, take_out), pieces


def _with_room(outline: Any) -> tuple[Any, list[Tensor]]:
    """The value, and its bytes that have yet to be filled."""
    pieces: list[Tensor] = []

    def make_room(item: Any) -> Any:
        if isinstance(item, _Gap):
            pieces.extend(_pieces_of(item := torch.empty(item.shape, dtype=item.dtype)))
        return item

    return map_leaves(outline, make_room), pieces


def _pieces_of(tensor: Tensor) -> tuple[Tensor, ...]:
    return tensor.view(-1).view(torch.uint8).split(_PIECE_BYTES)

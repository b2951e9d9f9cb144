"""Averages what training changes without the shared optimizer: buffers, and weights that start to train late."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from exptrain.training import sync_batch_norm
from exptrain.training.state.tensors import assign
from exptrain.world.base import World


class StatisticsAverage:
    """Floating-point tensors are averaged. Others, such as counters, are those of rank 0's first turn.

    It averages the changes since the last merge, so a value that nobody changed keeps its exact bits.
    """

    def __init__(
        self, model: nn.Module, names: Iterable[str], note: Callable[[str], None], *, precise: bool = False
    ) -> None:
        """`precise` sums in 64 bits."""
        self._model, self._note, self._least = model, note, torch.float64 if precise else torch.float32
        self._owners: dict[str, tuple[nn.Module, str]] = {}
        self._start: dict[str, Tensor] = {}
        self._changes: dict[str, Tensor] = {}
        for name in names:
            self.include(name)
        self._untold = (
            self._start.keys() - sync_batch_norm.statistics(model).keys() - dict(model.named_parameters()).keys()
        )
        self._known = set(self._start)
        self.may_grow = False
        """Whether some ranks may `include` a tensor that the others do not."""

    def include(self, name: str) -> None:
        """From now on, which is before its first change."""
        if name not in self._start:
            path, _, key = name.rpartition(".")
            self._owners[name] = self._model.get_submodule(path), key
            self._start[name] = self._now(name).detach().clone()

    def restart(self) -> None:
        """Takes the present values, which all ranks have, for those of the last merge."""
        self._start = {name: self._now(name).detach().clone() for name in self._start}

    @torch.no_grad()
    def add(self, share: float, *, is_first: bool) -> None:
        """Counts the tensors as they are now, with `share` out of 1."""
        for name in self._start if share or is_first else ():
            now = self._now(name)
            if not _is_averaged(now):
                change = now.long() - self._base(name, now.shape).long() if is_first else torch.zeros_like(now).long()
            elif share:
                change = (now - self._base(name, now.shape)).to(torch.promote_types(now.dtype, self._least)) * share
            else:
                continue
            earlier = self._changes.get(name)
            self._changes[name] = change if earlier is None or earlier.shape != change.shape else earlier + change

    def has_changed(self) -> bool:
        return not all(torch.equal(self._now(name), start) for name, start in self._start.items())

    def rewind(self) -> None:
        for name, start in self._start.items():
            assign(self._now(name), start)

    @torch.no_grad()
    def merge(self, world: World, add_up: Callable[[Tensor], Any] | None = None) -> None:
        if not self._start and not self.may_grow:
            return
        shapes = self._agreed_shapes(world)
        changes = {name: self._change(name, shape) for name, shape in shapes.items()}
        for dtype in dict.fromkeys(change.dtype for change in changes.values()):
            some = {name: change for name, change in changes.items() if change.dtype == dtype}
            flat = torch.cat([change.flatten() for change in some.values()])
            (add_up or world.sum)(flat)
            for name, total in zip(some, flat.split([change.numel() for change in some.values()]), strict=True):
                self._move(name, total.view(shapes[name]))
        self._changes = {}
        self.rewind()

    def average(self, world: World, share: float, add_up: Callable[[Tensor], Any] | None = None) -> None:
        """The whole merge, where each rank holds one copy."""
        self.add(share, is_first=world.rank == 0)
        self.merge(world, add_up)

    def _agreed_shapes(self, world: World) -> dict[str, torch.Size]:
        """An observer resizes its buffers on first use, and a layer may have been unfrozen on only some ranks."""
        shapes = {name: start.shape for name, start in self._start.items()}
        new = {n: c.shape for n, c in self._changes.items() if n not in self._known or c.shape != shapes[n]}
        if world.any(bool(new)):
            shapes |= {name: shape for some in world.all_gather(new) for name, shape in some.items()}
            for name in shapes:
                self.include(name)
            self._known = set(shapes)
        return dict(sorted(shapes.items()))

    def _change(self, name: str, shape: torch.Size) -> Tensor:
        start, change = self._start[name], self._changes.get(name)
        dtype = torch.promote_types(start.dtype, self._least) if _is_averaged(start) else torch.int64
        return change if change is not None and change.shape == shape else start.new_zeros(shape, dtype=dtype)

    def _move(self, name: str, change: Tensor) -> None:
        start = self._start[name]
        self._start[name] = (self._base(name, change.shape) + change).to(start.dtype)
        if name in self._untold and not torch.equal(start, self._start[name]):
            # One note for each kind of buffer is enough, however many layers have it.
            self._untold = {other for other in self._untold if other.rpartition(".")[2] != name.rpartition(".")[2]}
            how = "is averaged by samples" if _is_averaged(start) else "takes the value of the first worker or client"
            self._note(f"The model changes its buffer {name}, which {how} at each merge.")

    def _base(self, name: str, shape: torch.Size) -> Tensor:
        """Zero where there is no finite value to start from, so that the values themselves are averaged."""
        start = self._start[name]
        if start.shape != shape:
            return start.new_zeros(shape)
        return start.nan_to_num(0, 0, 0) if _is_averaged(start) else start

    def _now(self, name: str) -> Tensor:
        return getattr(*self._owners[name])  # type: ignore[no-any-return]


def for_whole_model(
    model: nn.Module, moving: Collection[str], note: Callable[[str], None], *, precise: bool = False
) -> StatisticsAverage:
    """Of the buffers in the model's state dict, and the frozen parameters that it is `moving` itself."""
    saved = model.state_dict().keys()
    buffers = (name for name, buffer in model.named_buffers() if name in saved and not buffer.is_sparse)
    average = StatisticsAverage(model, [*buffers, *moving], note, precise=precise)
    average.may_grow = not all(tensor.requires_grad for tensor in model.parameters())
    return average


def _is_averaged(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()

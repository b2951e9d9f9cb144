"""Notices which of a model's tensors have changed since a mark, and can put their values back."""

import collections
import contextlib
import operator
from collections.abc import Collection, Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn

from exptrain.training.speedups import write_trap
from exptrain.training.speedups.write_trap import WriteTrap

_requires_grad = operator.attrgetter("requires_grad")


class TensorWatch:
    """A tensor lies in a write trap until it is first written. From then on it is compared with a copy."""

    def __init__(self, named: Mapping[str, Tensor], trappable: Collection[str] = ()) -> None:
        self.named, self.traps = dict(named), list[WriteTrap]()
        self._trappable, self._copies = set(trappable), dict[str, Tensor]()
        self.accept()

    def names_of(self, tensors: Iterable[Tensor]) -> list[str]:
        names = {id(tensor): name for name, tensor in self.named.items()}
        return [names[id(tensor)] for tensor in tensors if id(tensor) in names]

    def trap(self, names: Collection[str]) -> list[WriteTrap]:
        """Moves those of these tensors that allow it into new traps, one for each type."""
        self.release(names)
        free = {name: self.named[name] for name in names if name in self._trappable}
        made = []
        for dtype in dict.fromkeys(tensor.dtype for tensor in free.values() if write_trap.is_available()):
            with contextlib.suppress(OSError):  # A limit on the size of files applies to a trap too.
                made.append(WriteTrap({name: tensor for name, tensor in free.items() if tensor.dtype == dtype}))
        self.traps += made
        self.accept()
        return made

    def release(self, names: Collection[str]) -> None:
        for trap in self.traps:
            for name in trap.tensors.keys() & names:
                trap.release(name)
        self.traps = [trap for trap in self.traps if trap.tensors]

    def follow(self, named: Mapping[str, Tensor]) -> None:
        """For a model that has added, removed or replaced tensors."""
        gone = {name for name, tensor in self.named.items() if named.get(name) is not tensor}
        self.release(gone)
        self._trappable -= gone
        self.named = dict(named)

    def accept(self) -> None:
        """Takes the present places and flags for the right ones. `mark` does that for the values."""
        self._tensors = list(self.named.values())
        self._trapped = [tensor for trap in self.traps for tensor in trap.tensors.values()]
        self._addresses = list(map(Tensor.data_ptr, self._trapped))
        self._flags = list(map(_requires_grad, self._tensors))
        trapped = {name for trap in self.traps for name in trap.tensors}
        self._copies = {name: self._copies.get(name, torch.empty(0)) for name in self.named if name not in trapped}

    def mark(self) -> None:
        for name, copy in self._copies.items():
            assign(copy, self.named[name])

    def may_have_changed(self) -> bool:
        """Cheap enough for every step."""
        return (
            list(map(Tensor.data_ptr, self._trapped)) != self._addresses
            or list(map(_requires_grad, self._tensors)) != self._flags
            or any(map(WriteTrap.is_sprung, self.traps))
            or (bool(self._copies) and not all(_has_same_bits(self.named[n], copy) for n, copy in self._copies.items()))
        )

    def changed(self) -> list[str]:
        """Those whose values or `requires_grad` differ from the mark."""
        for trap in self.traps:
            self._copies |= (written := trap.release_written())
            self._trappable -= written.keys()
        flags = zip(self.named.items(), self._flags, strict=True)
        return [
            name
            for (name, tensor), flag in flags
            if tensor.requires_grad != flag or (name in self._copies and not _has_same_bits(tensor, self._copies[name]))
        ]

    def before(self, name: str) -> Tensor:
        """A changed tensor's value at the mark."""
        return self._copies.get(name, self.named[name].detach())

    def rewind(self) -> None:
        changed = set(self.changed())
        for (name, tensor), flag in zip(self.named.items(), self._flags, strict=True):
            if name in changed and name in self._copies:
                assign(tensor, self._copies[name])
            if tensor.requires_grad != flag and tensor.is_leaf:
                tensor.requires_grad_(flag)

    def write(self, name: str, value: Tensor) -> None:
        self.release([name])
        self._trappable.discard(name)
        assign(self.named[name], value)

    @contextlib.contextmanager
    def open(self, traps: list[WriteTrap]) -> Iterator[None]:
        """For writes that are no side effect, such as the optimizer's."""
        with contextlib.ExitStack() as stack:
            for trap in traps:
                stack.enter_context(trap.open())
            yield


def own_their_memory(named: Mapping[str, Tensor]) -> set[str]:
    """Those that could be moved. Moving a view of another would untie the two."""
    starts = {name: tensor.untyped_storage().data_ptr() for name, tensor in named.items()}
    users = collections.Counter(starts.values())
    return {name for name, tensor in named.items() if users[starts[name]] == 1 and tensor.is_leaf and tensor.nbytes}


def is_plain_tensor(value: object) -> bool:
    return type(value) in (Tensor, nn.Parameter) and value.layout is torch.strided and not value.is_quantized  # type: ignore[attr-defined]


def assign(tensor: Tensor, value: Tensor) -> None:
    """In place, also where the shape has changed, as that of a quantisation observer does."""
    if tensor.shape == value.shape and tensor.dtype == value.dtype and tensor.device == value.device:
        tensor.data.copy_(value.data)
    else:
        tensor.data = value.data.clone()


def bits_of(tensor: Tensor) -> Tensor:
    return tensor.detach().resolve_conj().contiguous().view(-1).view(torch.uint8)


def _has_same_bits(tensor: Tensor, copy: Tensor) -> bool:
    if tensor.shape != copy.shape or tensor.dtype != copy.dtype:
        return False
    return torch.equal(tensor, copy) or (tensor.numel() > 0 and torch.equal(bits_of(tensor), bits_of(copy)))  # NaN

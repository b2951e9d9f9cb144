"""All the side effects that a pass through the model has on it: on its tensors and on its Python attributes."""

import zlib
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from exptrain.training import storable
from exptrain.training.state.objects import Missing, ObjectWatch, Place
from exptrain.training.state.scratch import Scratch
from exptrain.training.state.tensors import TensorWatch, bits_of, is_plain_tensor, own_their_memory

_MOST_COPIED = 1 << 20
"""Elements. A larger tensor outside the model's modules is not watched: it is data, most likely."""


class Change(NamedTuple):
    value: Any
    in_place: bool
    """A tensor that is still the same object."""

    def digest(self) -> Any:
        """Small, and equal for equal values in any process."""
        return _digest(self.value, 0)

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """Of a tensor, or of those in a tuple such as an LSTM's state."""
        return tuple(tuple(tensor.shape) for tensor in self._tensors())

    @property
    def has_graph(self) -> bool:
        return any(tensor.grad_fn for tensor in self._tensors())

    def _tensors(self) -> list[Tensor]:
        items = self.value if isinstance(self.value, tuple | list) else [self.value]
        return [item for item in items if isinstance(item, Tensor)]

    @property
    def can_be_sent(self) -> bool:
        return self.in_place or self.value is Missing or storable.is_data(self.value)


class StateWatch:
    def __init__(self, roots: Mapping[str, Any], ignored: Collection[Tensor], *, traps: bool) -> None:
        """The model is the root called "". Changes to `ignored` tensors are somebody else's to handle."""
        self.objects, self.scratch = ObjectWatch(roots), Scratch()
        self.guesses_scratch = True
        """Whether an attribute with a graph, such as a pruned weight, counts as scratch without a trial."""
        self._ignored = set(map(id, ignored))
        movable = own_their_memory(self.objects.tensors()) & self.objects.in_modules if traps else ()
        self.tensors = TensorWatch(self._tensors(), movable)

    def mark(self) -> None:
        self.tensors.mark()
        self.scratch.mark()

    def has_changed(self) -> bool:
        """Cheap enough for every step, as long as nothing has."""
        if self.tensors.may_have_changed() or self.scratch.carried:
            return True
        return self.objects.may_have_changed() and bool(self.changes())

    def changes(self) -> dict[str, Change]:
        """By name, the new values. Scratch attributes are left out."""
        changes = {name: Change(self.tensors.named[name], in_place=True) for name in self.tensors.changed()}
        for name in self.objects.changed():
            place = self.objects.places[name]
            changes[name] = change = Change(place.get(), in_place=False)
            if self.guesses_scratch and place.owner is not None and change.has_graph:
                self.treat_as_scratch(name)
        return {name: change for name, change in changes.items() if name not in self.scratch_names}

    @property
    def scratch_names(self) -> Collection[str]:
        return self.scratch.names.values()

    def treat_as_scratch(self, name: str) -> None:
        if place := self.attribute(name):
            self.scratch.add(name, place)

    def attribute(self, name: str) -> Place | None:
        """Also one that only another process has set so far."""
        path, _, key = name.rpartition(".")
        owner = self.objects.owners.get(path)
        return self.objects.places.get(name) or (None if owner is None else Place(vars(owner), key, owner))

    def rewind(self) -> None:
        self.objects.rewind()
        self.tensors.rewind()

    def packed(self, names: Collection[str]) -> bytes:
        """The present values, for `unpack` in another process."""
        changes, objects, packed = self.changes(), self.objects, []
        for name in names:
            value: Any = objects.places[name].get() if name in objects.places else Missing
            in_place = changes[name].in_place if name in changes else name in self.tensors.named
            address = objects.address_of(name) if name in objects.places else (name, 0)
            values = [] if value is Missing else [value.detach().clone() if in_place else value]
            packed.append((address, values, in_place, getattr(value, "requires_grad", False)))
        return storable.to_bytes(packed)

    def unpack(self, packed: bytes) -> bool:
        """Returns whether this process's model has a place for each value."""
        for address, values, in_place, requires_grad in storable.from_bytes(packed):
            name, place = address[0], self.objects.place_at(address)
            if place is None or (in_place and name not in self.tensors.named):
                return False
            place.set(self.tensors.named[name] if in_place else next(iter(values), Missing))
            if in_place:
                if not torch.equal(place.get(), values[0]):
                    self.tensors.write(name, values[0])
                if place.get().is_leaf:
                    place.get().requires_grad_(requires_grad)
        return True

    def accept(self) -> None:
        """Takes the present state for the right one."""
        self.tensors.changed()
        if self.objects.accept(self.objects.changed()):
            self.tensors.follow(self._tensors())
        self.tensors.accept()

    def _tensors(self) -> dict[str, Tensor]:
        return {
            name: tensor
            for name, tensor in self.objects.tensors().items()
            if id(tensor) not in self._ignored
            and name not in self.scratch_names
            and (name in self.objects.in_modules or tensor.numel() <= _MOST_COPIED)
        }


def _digest(value: Any, depth: int) -> Any:
    if is_plain_tensor(value):
        checksum = zlib.crc32(bits_of(value.cpu()).numpy().data) if value.numel() else 0
        return tuple(value.shape), checksum, value.requires_grad
    if isinstance(value, np.ndarray | np.generic):
        return value.shape, zlib.crc32(value.tobytes())
    if isinstance(value, bool | int | float | complex | str | bytes | None):
        return repr(value)
    if depth > 3 or isinstance(value, type) or (callable(value) and not isinstance(value, nn.Module)):
        return getattr(value, "__qualname__", type(value).__name__)
    if isinstance(value, dict):  # The keys of a module's hooks count up, also through an attempt that was undone.
        return [(callable(item) or _digest(key, depth + 1), _digest(item, depth + 1)) for key, item in value.items()]
    if isinstance(value, Collection) and not isinstance(value, Tensor):
        return [_digest(item, depth + 1) for item in value]
    return type(value).__name__, _digest(getattr(value, "__dict__", None), depth + 1)

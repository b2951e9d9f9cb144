"""Placeholders do not share memory, as a view and its base do. This notices where that would make a difference."""

import weakref
from collections.abc import Iterable

from torch import Tensor

from exptrain.training.speedups.autobatch.pending import OneAtATime, Pending


class _Memory:
    def __init__(self) -> None:
        self.placeholders: list[weakref.ref[Pending]] = []
        self.has_other_holder = False


def is_alone(pending: Pending) -> bool:
    """Whether no tensor that is still alive would see a change of it in place."""
    if (memory := pending.memory) is None:
        return True
    return not memory.has_other_holder and sum(one() is not None for one in memory.placeholders) == 1


class Views:
    def __init__(self) -> None:
        self._unchanging: dict[int, tuple[Tensor, int]] = {}
        """By id, the real tensors that would share memory with a placeholder, and their versions."""

    def add(self, bases: list[Tensor], views: Iterable[Pending]) -> None:
        memory = _Memory()
        for base in bases:
            if type(base) is Pending and base.own is None:
                if base.memory is None:
                    base.memory = _Memory()
                    base.memory.placeholders.append(weakref.ref(base))
                memory = base.memory
            else:
                self._watch(base.settle() if type(base) is Pending else base)
                memory.has_other_holder = True
            memory.has_other_holder |= len(bases) > 1
        for view in views:
            view.memory = memory
            memory.placeholders.append(weakref.ref(view))

    def settle(self, pending: Pending) -> Tensor:
        if pending.own is None and not is_alone(pending):
            pending.memory.has_other_holder = True  # The real tensor may outlive its placeholder.
            self._watch(pending.settle())
        return pending.settle()

    def check(self, tensors: Iterable[object] | None = None) -> None:
        """Of these tensors, or of all."""
        watched = self._unchanging
        for key in watched if tensors is None else watched.keys() & map(id, tensors):
            if watched[key][0]._version != watched[key][1]:
                raise OneAtATime("a tensor is changed in place while a view of it, or its base, is still in use")

    def _watch(self, tensor: Tensor) -> None:
        self._unchanging.setdefault(id(tensor), (tensor, tensor._version))

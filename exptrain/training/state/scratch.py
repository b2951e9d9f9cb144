"""Tells an attribute that a model only writes to, or writes before it reads, from one that it carries along."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from exptrain.training.state.objects import Missing, Place


class Scratch:
    """Attributes such as `self.last_attention`, whose old value is never used, so each rank may keep its own."""

    def __init__(self) -> None:
        self.names: dict[tuple[int, str], str] = {}
        self.written: set[tuple[int, str]] = set()
        self.carried: set[str] = set()
        """Those that were read before they were written."""

    def add(self, name: str, place: Place) -> bool:
        """Returns whether its reads can be seen. A built-in class, such as SimpleNamespace, takes no descriptor."""
        assert place.key is not None
        kind = type(place.owner)
        if not isinstance(spy := vars(kind).get(place.key), _Spy):
            try:
                setattr(kind, place.key, spy := _Spy(place.key, getattr(kind, place.key, Missing)))
            except TypeError:
                return False
        spy.listener, self.names[id(place.owner), place.key] = self, name
        return True

    @contextlib.contextmanager
    def on_trial(self, places: Mapping[str, Place]) -> Iterator[set[str]]:
        """Around a pass. Afterwards the set holds those of the attributes whose old value it may have used."""
        known, used = dict(self.names), set[str]()
        used.update(name for name, place in places.items() if not self.add(name, place))
        self.mark()
        yield used
        used |= self.carried & places.keys()
        self.names, self.carried = known, self.carried - used

    def mark(self) -> None:
        self.written.clear()
        self.carried.clear()


class _Spy:
    """A descriptor that leaves the value where it was, in the object's `__dict__`."""

    listener: Scratch

    def __init__(self, key: str, default: Any) -> None:
        self._key, self._default = key, default

    def __get__(self, owner: Any, kind: type | None = None) -> Any:
        value = self._default
        if owner is not None:
            value, place = vars(owner).get(self._key, value), (id(owner), self._key)
            if place in self.listener.names and place not in self.listener.written:
                self.listener.carried.add(self.listener.names[place])
        if value is Missing:
            raise AttributeError(self._key)
        return value

    def __set__(self, owner: Any, value: Any) -> None:
        self.listener.written.add((id(owner), self._key))
        vars(owner)[self._key] = value

    def __delete__(self, owner: Any) -> None:
        self.listener.written.add((id(owner), self._key))
        if vars(owner).pop(self._key, Missing) is Missing:
            raise AttributeError(self._key)

"""Notices which Python attributes of a model have changed, and can put them back.

It follows the model's modules, the small containers and the user's objects that they hold, and the globals and
closures that the user's functions name. It does not see into other libraries' objects, or into large containers.
"""

import collections
import functools
import inspect
import itertools
import operator
import sys
import types
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from exptrain.system.failure import is_users_file
from exptrain.training.state.tensors import is_plain_tensor

_MOST_ITEMS, _DEEPEST = 256, 6
_COLLECTIONS = (dict, list, set, collections.deque)
_SCALARS = (bool, int, float, complex, str, bytes, type(None))
_OF_EVERY_MODULE = vars(nn.Module()).keys() - {"training"}

Address = tuple[str, int]


class Missing:
    """The value of an attribute that does not exist."""


class Place(NamedTuple):
    """Where a value is kept: under a key of a dict or in an attribute. Without a key, it is the whole container."""

    container: Any
    key: str | None
    owner: Any = None
    """The object whose `__dict__` the container is."""

    def get(self) -> Any:
        return _copy(self.container) if self.key is None else self.container.get(self.key, Missing)

    def set(self, value: Any) -> None:
        if self.key is None:
            self.container.clear()
            getattr(self.container, "extend", getattr(self.container, "update", None))(value)  # type: ignore[misc]
        elif value is Missing:
            self.container.pop(self.key, None)
        else:
            self.container[self.key] = value


class _Attributes(NamedTuple):
    """A class, or a closure's cell, with the methods of a dict."""

    of: Any

    def get(self, key: str, default: Any) -> Any:
        return getattr(self.of, key, default)

    def __setitem__(self, key: str, value: Any) -> None:
        setattr(self.of, key, value)


class ObjectWatch:
    def __init__(self, roots: Mapping[str, Any], *, follows_functions: bool = True) -> None:
        """Names start with their root's, so those of a root called "" are as in a state dict."""
        self._roots, self._follows_functions = roots, follows_functions
        self.scan()

    def scan(self) -> None:
        self.places: dict[str, Place] = {}
        self.in_modules: set[str] = set()
        """The places that are a module's own parameter, buffer or attribute."""
        self.owners: dict[str, Any] = {}
        """The objects whose attributes are watched."""
        self._dicts: list[tuple[str, dict[str, Any], Any]] = []
        self._seen: set[int] = set()
        self._of_hooks: set[int] = set()
        for name, root in self._roots.items():
            self._visit(name, root, 0)
        self.before = {name: place.get() for name, place in self.places.items()}
        keyed = [place for place in self.places.values() if place.key is not None]
        whole = [place.container for place in self.places.values() if place.key is None]
        self._getters, self._keys = [place.container.get for place in keyed], [place.key for place in keyed]
        self._items = [_items(container) for container in whole if container]
        self._sized = [*whole, *(container for _, container, _ in self._dicts)]
        # Most containers are a module's empty tables of hooks. They stay so until a hook is registered anywhere.
        self._busy = [one for one in self._sized if one or id(one) not in self._of_hooks]
        self._busy_sizes, self._hooks_so_far = list(map(len, self._busy)), RemovableHandle.next_id
        self._known = [set(container) for _, container, _ in self._dicts]
        self._values, self._sizes = list(self._current()), list(map(len, self._sized))

    def tensors(self) -> dict[str, torch.Tensor]:
        """Each under the first of its names."""
        found = {id(value): (name, value) for name, value in reversed(self.before.items()) if is_plain_tensor(value)}
        return dict(reversed(found.values()))

    def address_of(self, name: str) -> Address:
        """Leads to the place also in a copy of the model in which it does not exist yet."""
        place, path = self.places[name], name.rpartition(".")[0]
        siblings = [container for other, container, _ in self._dicts if other == path]
        return name, next((number for number, container in enumerate(siblings) if container is place.container), 0)

    def place_at(self, address: Address) -> Place | None:
        (name, number), (path, _, key) = address, address[0].rpartition(".")
        siblings = [Place(container, key, owner) for other, container, owner in self._dicts if other == path]
        return self.places.get(name) or (siblings[number] if number < len(siblings) else None)

    def may_have_changed(self) -> bool:
        """Cheap enough for every step."""
        if self._hooks_so_far != RemovableHandle.next_id and list(map(len, self._sized)) != self._sizes:
            return True
        return list(map(len, self._busy)) != self._busy_sizes or not all(
            map(operator.is_, self._current(), self._values)
        )

    def changed(self) -> list[str]:
        if list(map(len, self._sized)) != self._sizes:
            for (path, container, owner), known in zip(self._dicts, self._known, strict=True):
                for key in (key for key in container if key not in known):
                    self.places.setdefault(name := _joined(path, key), Place(container, key, owner))
                    self.before.setdefault(name, Missing)
        return [name for name, place in self.places.items() if not _is_same(place.get(), self.before[name], place)]

    def rewind(self) -> None:
        for name in self.changed():
            self.places[name].set(self.before[name])

    def accept(self, changed: Iterable[str]) -> bool:
        """Takes the present values for the right ones. Returns whether more than numbers and text were replaced."""
        values = {name: self.places[name].get() for name in changed}
        if not all(type(value) in _SCALARS and type(self.before[name]) in _SCALARS for name, value in values.items()):
            self.scan()
            return True
        self.before |= values
        self._values = list(self._current())
        return False

    def _current(self) -> Iterable[Any]:
        return itertools.chain(map(operator.call, self._getters, self._keys, itertools.repeat(Missing)), *self._items)

    def _visit(self, path: str, value: Any, depth: int) -> None:
        if type(value) in _SCALARS or isinstance(value, torch.Tensor) or id(value) in self._seen or depth > _DEEPEST:
            return
        self._seen.add(id(value))
        if isinstance(value, nn.Module):
            self._visit_object(path, value, 0)
        elif isinstance(value, (*_COLLECTIONS, tuple)):
            self._visit_collection(path, value, depth)
        elif isinstance(value, functools.partial):
            self._visit(path, value.func, depth)
            self._visit(path, value.keywords, depth)
        elif inspect.ismethod(value):
            self._visit(path, value.__self__, depth)
        elif inspect.isfunction(value):
            self._visit_function(value, depth)
        elif isinstance(value, type):
            self._visit_class(value, depth)
        elif isinstance(value, torch.optim.Optimizer | types.SimpleNamespace) or _is_users(type(value)):
            self._visit_object(path, value, depth)

    def _visit_object(self, path: str, value: Any, depth: int) -> None:
        attributes, is_module = getattr(value, "__dict__", {}), isinstance(value, nn.Module)
        self._dicts.append((path, attributes, value))
        self.owners[path] = value
        for key, item in attributes.items():
            if not (is_module and key in _OF_EVERY_MODULE):
                self._add(_joined(path, key), Place(attributes, key, value), depth, in_module=is_module)
            elif type(item) is dict:  # The module's parameters, buffers or submodules.
                self._dicts.append((path, item, None))
                for name in item:
                    self._add(_joined(path, name), Place(item, name), depth, in_module=True)
            elif isinstance(item, set) or (key.endswith("_hooks") and "state_dict" not in key):
                self.places[_joined(path, key)] = Place(item, None)
                self._of_hooks.add(id(item))
                for hook in _items(item):
                    self._visit(_joined(path, key), hook, depth + 1)
        self._visit(path, type(value), depth)

    def _visit_collection(self, path: str, value: Any, depth: int) -> None:
        if len(value) > _MOST_ITEMS:
            return
        if not isinstance(value, tuple):
            self.places[f"{path}[…]"] = Place(value, None)
        for number, item in enumerate(_items(value)):
            if is_plain_tensor(item):
                self.places[f"{path}[{number}]"] = Place({"": item}, "")
            self._visit(f"{path}[{number}]", item, depth + 1)

    def _visit_class(self, kind: type, depth: int) -> None:
        for base in filter(_is_users, kind.__mro__ if self._follows_functions else ()):
            for key, item in vars(base).items():
                if inspect.isfunction(item) and key != "__init__":
                    self._visit(key, item, depth)
                elif not key.startswith("__") and isinstance(item, _SCALARS + _COLLECTIONS):
                    self._add(f"{base.__module__}.{base.__name__}.{key}", Place(_Attributes(base), key), depth)

    def _visit_function(self, function: Any, depth: int) -> None:
        code, module = function.__code__, function.__module__
        if not self._follows_functions or not is_users_file(code.co_filename):
            return
        for key in (key for key in code.co_names if key in function.__globals__):
            self._add(f"{module}.{key}", Place(function.__globals__, key), depth)
        for key, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if cell != types.CellType():  # It has a value.
                self._add(f"{module}.{code.co_name}.{key}", Place(_Attributes(cell), "cell_contents"), depth)

    def _add(self, name: str, place: Place, depth: int, *, in_module: bool = False) -> None:
        self.places[name] = place
        if in_module:
            self.in_modules.add(name)
        self._visit(name, place.get(), depth + 1)


def _is_users(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    return kind.__module__ == "__main__" or is_users_file(getattr(module, "__file__", None))


def _joined(path: str, key: str) -> str:
    return f"{path}.{key}" if path else key


def _items(container: Any) -> Any:
    return container.values() if isinstance(container, dict) else container


def _copy(container: Any) -> Any:
    return dict(container) if isinstance(container, dict) else list(container)


def _is_same(now: Any, before: Any, place: Place) -> bool:
    if place.key is None:
        return len(now) == len(before) and all(map(_is_equal, _items(now), _items(before)))
    return _is_equal(now, before)


def _is_equal(now: Any, before: Any) -> bool:
    return now is before or (type(now) is type(before) and type(now) in _SCALARS and now == before)

"""Which data sets of an HDF5 file hold the inputs and the targets of each part."""

import re
from pathlib import Path

import h5py

from exptrain.data.arrays import reading
from exptrain.data.hdf5.rows import open_file
from exptrain.data.parts import PART_OF_NAME
from exptrain.errors import ConfigError, suggest

AUTO = "auto"
# Inside a file, `dev` has never marked a part, and saved runs must resume on the same rows.
_PART_OF_WORD = {word: part for word, part in PART_OF_NAME.items() if word != "dev"}
_MOST_NAMES = 10_000


class DatasetNames:
    def __init__(self, path: Path) -> None:
        self.path, self.names = path, list[str]()
        with open_file(path) as file:
            self._visit(file, "", set())

    def find(self, key: str, name: str | None) -> str:
        """The data set that `data.<key>` names, or else the only one with a usual name."""
        with reading.named(self.path):
            if name is not None:
                with open_file(self.path) as file:
                    is_there = isinstance(file.get(name), h5py.Dataset)
                return name.strip("/") if is_there else reading.choose(self.names, key, name.strip("/"))
            usual = [own for own in self.names if _role(own) == key]
            usual = [own for own in usual if _part(own) in (None, "train")] or usual
            if len(usual) != 1:
                raise ConfigError(f"which data set holds the {key}? Set data.{key}. {suggest('', self.names)}")
            return usual[0]

    def pair(self, part: str, given: list[str | None], training: list[str]) -> list[str] | None:
        """The data sets of `val` or `test`. `auto` takes those named like the training pair, if there are such."""
        keys = [f"{part}_inputs", f"{part}_targets"]
        found = [
            self._counterpart(trained, part) if name == AUTO else name and self.find(key, name)
            for key, name, trained in zip(keys, given, training, strict=True)
        ]
        if found[0] and found[1]:
            return [found[0], found[1]]
        if set(given) - {AUTO, None}:
            raise ConfigError(f"data.{keys[0]} and data.{keys[1]} go together. Set both.")
        return None

    def _counterpart(self, name: str, part: str) -> str | None:
        def rest(name: str) -> list[str]:
            return [word for word in _words(name) if word not in _PART_OF_WORD]

        matches = [own for own in self.names if own != name and _part(own) == part and rest(own) == rest(name)]
        return matches[0] if len(matches) == 1 else None

    def _visit(self, group: h5py.Group, prefix: str, seen: set[h5py.Group]) -> None:
        """Unlike `visit`, this follows links."""
        seen.add(group)
        for name in group:
            if len(self.names) + len(seen) > _MOST_NAMES:
                return
            member = group.get(name)
            if isinstance(member, h5py.Dataset):
                self.names.append(prefix + name)
            elif isinstance(member, h5py.Group) and member not in seen and prefix.count("/") < 32:
                self._visit(member, f"{prefix}{name}/", seen)


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def _part(name: str) -> str | None:
    return next((part for word, part in _PART_OF_WORD.items() if word in _words(name)), None)


def _role(name: str) -> str | None:
    roles = [key for word in _words(name) for key, usual in reading.USUAL_NAMES.items() if word in usual]
    return roles[-1] if roles else None

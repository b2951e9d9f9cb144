"""The names of an HDF5 file's data sets."""

from pathlib import Path

import h5py

from exptrain.data.arrays.names import ArrayNames
from exptrain.data.hdf5.rows import open_file
from exptrain.data.parts import PART_OF_NAME

_MOST_NAMES = 10_000


class DatasetNames(ArrayNames):
    called = "data set"

    def __init__(self, path: Path) -> None:
        super().__init__(path, [])
        # Inside an HDF5 file, `dev` and `eval` mark no part: saved runs must resume on the same rows.
        self._part_of_word = {word: part for word, part in PART_OF_NAME.items() if word != "dev"}
        with open_file(path) as file:
            self._visit(file, "", set())

    def find(self, key: str, name: str | None) -> str:
        """A name need not be among those that were listed, which are at most `_MOST_NAMES`."""
        with open_file(self.path) as file:
            is_there = name is not None and isinstance(file.get(name), h5py.Dataset)
        return name.strip("/") if name and is_there else super().find(key, name)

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

"""Files that are named after the training, validation and test parts."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from exptrain.data.parts import PART_OF_NAME, PARTS, parts_by_name, parts_in_names
from exptrain.data.split import Cut
from exptrain.data.tabular.cells import Table
from exptrain.errors import ConfigError
from exptrain.system.wording import listed


def parts_named(paths: Sequence[Path], *, legacy: bool) -> list[str | None]:
    """By the name of each file, or of the subfolder that it lies in.

    A part's name may be one word of several, as in `adult_test.csv`, only if all the files are named so.
    """
    root = Path(os.path.commonpath([path.absolute().parent for path in paths]))
    folders = [path.absolute().relative_to(root).parts[0] for path in paths]
    are_parts = all(parts_in_names(folders)) or any(folder.lower() in parts_by_name(()) for folder in folders)
    names = folders if are_parts and not legacy else [path.name for path in paths]
    stems = [Path(name.lower().removesuffix(".gz")).stem for name in names]
    if not legacy and all(by_word := parts_in_names(names)) and "train" in by_word:
        return by_word
    return list(map((PART_OF_NAME if legacy else parts_by_name(stems)).get, stems))


class PartFiles:
    """`paths` are the files to read."""

    def __init__(self, paths: Sequence[Path], *, legacy: bool) -> None:
        named = dict(zip(paths, parts_named(paths, legacy=legacy), strict=True))
        is_held_out = [part in PARTS[1:] for part in named.values()]
        self._is_cut = any(is_held_out) and not all(is_held_out)
        has_training_file = self._is_cut and "train" in named.values()
        self._others = [path.name for path, part in named.items() if has_training_file and not part]
        kept = {path: part for path, part in named.items() if part or not has_training_file}
        self._part_of = {path: part if part and self._is_cut else "train" for path, part in kept.items()}
        self.paths = list(kept)

    def leave_out_unlabelled(self, table: Table, targets: Sequence[str]) -> None:
        """A contest's test file has no targets."""
        for path in self.files(table, "test"):
            if len(table.paths) > 1 and not any(table.has_values(path, name) for name in targets):
                table.leave_out(path, f"Left out {path}, which has no {listed(targets)}. `exptrain predict` takes it.")

    def files(self, table: Table, part: str) -> list[Path]:
        return [path for path in table.paths if self._part_of[path] == part]

    def notes(self, table: Table) -> list[str]:
        parts = [f"{part} from {names}" for part in PARTS if (names := self._names(table, part))]
        others = [f"Left out, as named after no part: {', '.join(self._others)}."] * bool(self._others)
        return [f"Parts: {'; '.join(parts)}."] * self._is_cut + others

    def rows_by_part(self, table: Table, rows: np.ndarray) -> Cut:
        """Places in `rows`. A part that has no file of its own is empty."""
        of_file = np.array([PARTS.index(self._part_of[path]) for path in table.paths])
        places = [torch.from_numpy(np.flatnonzero(of_file[table.file_of_row[rows]] == part)) for part in range(3)]
        for part in set(of_file.tolist()):
            if not len(places[part]):
                names = self._names(table, PARTS[part])
                raise ConfigError(f"data.path: {names} has no row with a target. Name only the others.")
        return Cut(*places)

    def _names(self, table: Table, part: str) -> str:
        return listed([path.name for path in self.files(table, part)], 20)

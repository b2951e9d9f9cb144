"""Files that are named after the training, validation and test parts."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from exptrain.data.base import Groups
from exptrain.data.split import Cut, Splitter
from exptrain.errors import ConfigError

_PARTS = {"train": 0, "training": 0, "val": 1, "valid": 1, "validation": 1, "dev": 1, "test": 2, "testing": 2}


def part_named(path: Path) -> int | None:
    return _PARTS.get(Path(path.name.lower().removesuffix(".gz")).stem)


class OwnParts:
    def __init__(self, paths: Sequence[Path]) -> None:
        named = [part_named(path) for path in paths]
        is_cut = any(named) and not all(named)
        kept = [not (is_cut and 0 in named and part is None) for part in named]
        self.paths = [path for path, keep in zip(paths, kept, strict=True) if keep]
        self.of_file = np.array([part or 0 for part in named])[kept] * is_cut
        self.notes = []
        if is_cut:
            files = [self._names(part) for part in range(3)]
            parts = [f"{part} from {names}" for part, names in zip(Cut._fields, files, strict=True) if names]
            self.notes.append(f"Parts: {'; '.join(parts)}.")
        if others := [path.name for path, keep in zip(paths, kept, strict=True) if not keep]:
            self.notes.append(f"Left out, as named after no part: {', '.join(others)}.")

    def cut(
        self, split: Splitter, file_of_row: np.ndarray, suggested: str, labels: np.ndarray | None, groups: Groups | None
    ) -> Cut:
        """A part that has no file of its own is cut from the training files."""
        rows = [torch.from_numpy(np.flatnonzero(self.of_file[file_of_row] == part)) for part in range(3)]
        for part in set(self.of_file.tolist()):
            if not len(rows[part]):
                raise ConfigError(f"data.path: {self._names(part)} has no row with a target. Name only the others.")
        pool = rows[0]
        cut = split.cut(
            len(pool),
            suggested=suggested,
            labels=None if labels is None else lambda: torch.from_numpy(labels)[pool],
            groups=None if groups is None else Groups(groups.names, groups.of_row[pool]),
            own_val=bool(len(rows[1])),
            own_test=bool(len(rows[2])),
        )
        return Cut(pool[cut.train], torch.cat([pool[cut.val], rows[1]]), torch.cat([pool[cut.test], rows[2]]))

    def _names(self, part: int) -> str:
        return ", ".join(self.paths[file].name for file in np.flatnonzero(self.of_file == part))

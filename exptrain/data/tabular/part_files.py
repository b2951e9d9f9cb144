"""Files that are named after the training, validation and test parts."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from exptrain.data.parts import PART_OF_NAME, PARTS
from exptrain.data.split import Cut
from exptrain.errors import ConfigError


def part_named(path: Path) -> int | None:
    part = PART_OF_NAME.get(Path(path.name.lower().removesuffix(".gz")).stem)
    return None if part is None else PARTS.index(part)


class PartFiles:
    """`paths` are the files to read, and `of_file` holds each one's index in PARTS."""

    def __init__(self, paths: Sequence[Path]) -> None:
        named = [part_named(path) for path in paths]
        is_cut = any(named) and not all(named)
        kept = [not (is_cut and 0 in named and part is None) for part in named]
        self.paths = [path for path, keep in zip(paths, kept, strict=True) if keep]
        self.of_file = np.array([part or 0 for part in named])[kept] * is_cut
        self.notes = []
        if is_cut:
            files = [self._names(part) for part in range(3)]
            parts = [f"{part} from {names}" for part, names in zip(PARTS, files, strict=True) if names]
            self.notes.append(f"Parts: {'; '.join(parts)}.")
        if others := [path.name for path, keep in zip(paths, kept, strict=True) if not keep]:
            self.notes.append(f"Left out, as named after no part: {', '.join(others)}.")

    def rows_by_part(self, file_of_row: np.ndarray) -> Cut:
        """A part that has no file of its own is empty."""
        rows = [torch.from_numpy(np.flatnonzero(self.of_file[file_of_row] == part)) for part in range(3)]
        for part in set(self.of_file.tolist()):
            if not len(rows[part]):
                raise ConfigError(f"data.path: {self._names(part)} has no row with a target. Name only the others.")
        return Cut(*rows)

    def _names(self, part: int) -> str:
        return ", ".join(self.paths[file].name for file in np.flatnonzero(self.of_file == part))

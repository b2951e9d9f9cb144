"""Large files, which rank 0 writes under a hidden name and the runner then makes durable and puts in place.

So no pipe carries them and no process holds their bytes, and training does not wait for the disk.
"""

import filecmp
import os
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from exptrain.system.files import link_or_copy

_SUFFIX = ".draft.tmp"


@dataclass(frozen=True)
class Draft:
    path: Path
    error: OSError | None = None
    """Why it could not be written. The runner raises it, as if it had met it itself."""

    @classmethod
    def write(cls, folder: Path, kind: str, fill: Callable[[BinaryIO], None]) -> "Draft":
        """Waits while the last draft of this `kind` is there, so that they cannot pile up before a slow disk."""
        path = folder / f".{kind}{_SUFFIX}"
        while path.exists():
            time.sleep(0.001)
        try:
            with path.open("wb") as file:
                fill(file)
        except OSError as error:
            path.unlink(missing_ok=True)
            return cls(path, error)
        return cls(path)

    def move_to(self, target: Path, twins: Iterable[Path] = ()) -> None:
        """Atomically. If one of `twins` has the same bytes, `target` becomes a hard link to that."""
        if self.error:
            raise self.error
        filecmp.clear_cache()  # It would take two drafts of one size and time for the same.
        if twin := next((path for path in twins if path.exists() and filecmp.cmp(self.path, path, False)), None):
            link_or_copy(twin, target)
            self.path.unlink()
            return
        with self.path.open("r+b") as file:
            os.fsync(file.fileno())
        self.path.replace(target)


def remove_drafts(folder: Path) -> None:
    for path in folder.glob(f".*{_SUFFIX}"):
        path.unlink(missing_ok=True)

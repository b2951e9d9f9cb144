"""Finding the files that `data.path` names. Each reader picks its own kind from them, and orders them."""

import glob
import os
from pathlib import Path
from typing import NamedTuple

from exptrain.errors import ConfigError, suggest


class Found(NamedTuple):
    folder: Path
    names: list[str]
    """Relative to the folder."""


def find_files(
    path: str, key: str = "data.path", source: str | None = None, *, subfolders: bool = True, loops: bool = True
) -> Found:
    """One file, the files of a folder without the hidden ones, or the matches of a glob, in no particular order.

    A folder that links lead to twice is read once, or is an error if `loops` is false.
    """
    given = Path(path).expanduser()
    if given.exists() or not glob.has_magic(path):
        is_folder = existing(path, key, source).is_dir()
        folder, matches = (given, [""]) if is_folder else (given.parent, [given.name])
    else:
        folder = next(parent for parent in given.parents if not glob.has_magic(str(parent)))
        matches = glob.glob(str(given.relative_to(folder)), root_dir=folder, recursive=True)  # noqa: PTH207

    def unreadable(error: OSError) -> None:
        raise ConfigError(f"Cannot read {error.filename}: {error.strerror}.")

    names: list[str] = []
    for match in matches:
        if not (folder / match).is_dir():
            names.append(match)
        elif subfolders or not match:
            seen: dict[str, str] = {}
            for place, inner, files in os.walk(folder / match, onerror=unreadable, followlinks=True):
                is_new = (first := seen.setdefault(os.path.realpath(place), place)) == place
                if not is_new and not loops:
                    raise ConfigError(f"{place} and {first} are the same folder. Remove the link.")
                inner[:] = [name for name in inner if is_new and subfolders and not name.startswith(".")]
                prefix = f"{Path(place).relative_to(folder)}/".removeprefix("./")
                names += [prefix + name for name in files if is_new and not name.startswith(".")]
    return Found(folder, names)


def existing(path: str, key: str = "data.path", source: str | None = None) -> Path:
    """`source` says where the data is published, for when it is absent."""
    found = Path(path).expanduser()
    if found.exists():
        return found
    missing = next(step for step in (found, *found.parents) if step.parent.exists())
    neighbours = [entry.name for entry in missing.parent.iterdir()] if missing.parent.is_dir() else []
    hint = suggest(missing.name, neighbours)
    advice = " ".join(filter(None, [hint if hint.endswith("?") else None, source]))
    raise ConfigError(f"{key}={path}: there is no {missing.absolute()}. {advice}".strip())


def download_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "exptrain"

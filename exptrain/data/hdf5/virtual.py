"""Virtual data sets, whose rows lie in other files. HDF5 reads the rows of a missing file as fill values."""

import os
from pathlib import Path

import h5py

from exptrain.data.hdf5.rows import StoredRows, open_file
from exptrain.errors import ConfigError

_DEEPEST = 8


def refuse_missing_sources(stored: StoredRows) -> None:
    for path in stored.paths:
        _check(path, stored.name, 0)


def _check(path: Path, name: str, depth: int) -> None:
    with open_file(path) as file:
        dataset = file.get(name)
        if not isinstance(dataset, h5py.Dataset):
            raise ConfigError(f"{path} has no {name}, which a virtual data set takes its rows from. Put it back.")
        if depth > _DEEPEST:
            raise ConfigError(f"{path}: {name} lies below over {_DEEPEST} virtual data sets. Copy it into a plain one.")
        mappings = dataset.virtual_sources() if dataset.is_virtual else []
    for source, inner in dict.fromkeys((one.file_name, one.dset_name) for one in mappings):
        if "%b" in source + inner:  # A pattern, whose data set ends where the files do.
            continue
        if not (found := path if source == "." else _located(source.replace("%%", "%"), path.parent)):
            raise ConfigError(
                f"{path}: {name} is a virtual data set, and some of its rows lie in {source}, which is missing. "
                f"Put that file beside {path.name}."
            )
        _check(found, inner, depth + 1)


def _located(source: str, beside: Path) -> Path | None:
    """Where HDF5 looks, in its order."""
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", str(beside)).split(os.pathsep)
    given = Path(source)
    relative = Path(given.name) if given.is_absolute() else given
    places = [Path(folder, relative) for folder in (*filter(None, prefixes), str(beside), ".")]
    return next(filter(Path.is_file, [given] * given.is_absolute() + places), None)

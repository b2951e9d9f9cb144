"""Finding array files: in a folder, by a glob, or from a list of names."""

import codecs
import glob
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from exptrain.data.paths import existing
from exptrain.errors import ConfigError, suggest

_LONGEST_LIST = 1 << 30
_MOST_COMPARED = 2000


class Found(NamedTuple):
    folder: Path
    names: list[str]
    """Relative to the folder."""


def find(path: str, suffixes: tuple[str, ...], source: str | None = None, key: str = "data.path") -> Found:
    """The files that `path` names, with 2 before 10. `source` says where to get them if they are absent."""
    given = Path(path).expanduser()
    if given.is_file():
        return Found(given.absolute().parent, [given.name])
    if not given.exists() and glob.has_magic(path):
        folder = next(parent for parent in given.parents if not glob.has_magic(str(parent)))
        matches = glob.iglob(str(given.relative_to(folder)), root_dir=folder, recursive=True)  # noqa: PTH207
        names = [name for match in matches for name in _below(folder, match, suffixes, set())]
    else:
        folder = existing(path, key, source)
        names = list(_below(folder, "", suffixes, set()))
    if not names:
        raise ConfigError(f"{key}={path} has no file that ends in {', '.join(suffixes)}. {source or ''}")
    return Found(folder.absolute(), sorted(set(names), key=_natural))


def listed(found: Found, list_name: str) -> tuple[Found, str]:
    """The files that the list names, in its order, and a note that says so."""
    beside = found.folder / list_name
    file = beside if beside.exists() and not Path(list_name).exists() else existing(list_name, "data.list")
    known, lines = _Spellings(found), dict[str, int]()
    for number, line in enumerate(_text(file).splitlines(), 1):
        if (name := line.strip()) and (known.has(name) or not name.startswith("#")) and name.strip(",;"):
            where = f"data.list: {file}, line {number}"
            if (earlier := lines.setdefault(known.file(name, where), number)) != number:
                raise ConfigError(f"{where}: {name} is also on line {earlier}. List each sample once.")
    if not lines:
        raise ConfigError(f"data.list: {file} has no names. Write one a line.")
    return Found(found.folder, list(lines)), f"{file} names {len(lines):,} of the {len(found.names):,} sample files."


class _Spellings:
    """A file may be listed by its path or its name, with or without the suffix, and in another letter case."""

    def __init__(self, found: Found) -> None:
        self._found = found
        self._exact = {name.rpartition(".")[0]: name for name in found.names}
        if len(self._exact) < len(found.names):  # Two files differ only in their suffixes.
            self._exact = {}
        self._exact.update(zip(found.names, found.names, strict=True))
        self._loose: dict[str, list[str]] = {}

    def has(self, name: str) -> bool:
        return name in self._exact

    def file(self, name: str, where: str) -> str:
        if name in self._exact:
            return self._exact[name]
        plain = name.strip(",; \t").strip("\"'").strip().replace("\\", "/").removeprefix("./")
        files = self._loosely(_folded(plain.removeprefix(f"{self._found.folder}/")))
        files = files or self._loosely(_folded(plain.removeprefix(f"{self._found.folder.name}/")))
        if len(files) > 1:
            raise ConfigError(f"{where}: {name} may be {files[0]} or {files[1]}. Write the whole name.")
        if not files:
            hint = suggest(name[:200], self._found.names[:_MOST_COMPARED])
            hint = hint if hint.endswith("?") else "The list holds one name a line, and no header."
            raise ConfigError(f"{where}: there is no sample {name[:200]!r} in {self._found.folder}. {hint}")
        return files[0]

    def _loosely(self, spelling: str) -> list[str]:
        if not self._loose:
            for name in self._found.names:
                path = PurePosixPath(_folded(name))
                for key in {str(path), str(path.with_suffix("")), path.name, path.stem}:
                    self._loose.setdefault(key, []).append(name)
        return self._loose.get(spelling, [])


def _folded(name: str) -> str:
    """macOS stores an accent apart from its letter, and editors do not."""
    return unicodedata.normalize("NFKC", name).casefold()


def _text(file: Path) -> str:
    if not file.is_file() or file.stat().st_size > _LONGEST_LIST:
        raise ConfigError(f"data.list={file} must be a text file of at most 1 GB, with one name a line.")
    content = file.read_bytes()
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", errors="replace")
    if b"\0" in content[:2]:
        return content.decode("utf-16-le" if content[0] else "utf-16-be", errors="replace")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        return content.decode("cp1252", errors="replace")


def _below(folder: Path, name: str, suffixes: tuple[str, ...], seen: set[Path]) -> Iterator[str]:
    """Hidden files, such as the `._` twins that macOS leaves, are no samples."""
    path = folder / name
    if not path.is_dir():
        yield from [name] if name.lower().endswith(suffixes) else []
    elif (real := path.resolve()) not in seen:
        seen.add(real)
        with os.scandir(path) as entries:
            for entry in entries:
                inner = f"{name}/{entry.name}" if name else entry.name
                if entry.name.startswith("."):
                    continue
                if entry.is_dir():
                    yield from _below(folder, inner, suffixes, seen)
                elif inner.lower().endswith(suffixes):
                    yield inner


def _natural(name: str) -> tuple[str, str]:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name

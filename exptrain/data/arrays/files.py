"""Finding array files: in a folder, by a glob, or from a list of names."""

import functools
import re
import unicodedata
from pathlib import Path, PurePosixPath

from exptrain.data.paths import Found, existing, find_files
from exptrain.errors import ConfigError, suggest
from exptrain.system.text import open_text

_LONGEST_LIST = 1 << 30
_MOST_COMPARED = 2000


def find(path: str, suffixes: tuple[str, ...], source: str | None = None, key: str = "data.path") -> Found:
    """The files that `path` names, with 2 before 10. `source` says where to get them if they are absent."""
    folder, names = find_files(path, key, source)
    if not Path(path).expanduser().is_file():
        names = [name for name in names if name.lower().endswith(suffixes)]
    if not names:
        raise ConfigError(f"{key}={path} has no file that ends in {', '.join(suffixes)}. {source or ''}")
    return Found(folder.absolute(), sorted(set(names), key=_natural))


def listed(found: Found, list_name: str | None) -> tuple[Found, list[str]]:
    """The files that the list names, in its order, and a note that says so. Without a list, all."""
    if list_name is None:
        return found, []
    beside = found.folder / list_name
    file = beside if beside.exists() and not Path(list_name).exists() else existing(list_name, "data.list")
    known, lines = _Spellings(found), dict[str, int]()
    if not file.is_file() or file.stat().st_size > _LONGEST_LIST:
        raise ConfigError(f"data.list={file} must be a text file of at most 1 GB, with one name a line.")
    with file.open("rb") as raw, open_text(raw, file, None, [], errors="replace") as opened:
        text = opened.read()
    for number, line in enumerate(text.splitlines(), 1):
        if (name := line.strip()) and (name in known.exact or not name.startswith("#")) and name.strip(",;"):
            where = f"data.list: {file}, line {number}"
            if (earlier := lines.setdefault(known.file(name, where), number)) != number:
                raise ConfigError(f"{where}: {name} is also on line {earlier}. List each sample once.")
    if not lines:
        raise ConfigError(f"data.list: {file} has no names. Write one a line.")
    return Found(found.folder, list(lines)), [f"{file} names {len(lines):,} of the {len(found.names):,} sample files."]


class _Spellings:
    """A file may be listed by its path or its name, with or without the suffix, and in another letter case."""

    def __init__(self, found: Found) -> None:
        self._found = found
        stems = {name.rpartition(".")[0]: name for name in found.names}
        are_distinct = len(stems) == len(found.names)  # Two files may differ only in their suffixes.
        self.exact = (stems if are_distinct else {}) | {name: name for name in found.names}

    def file(self, name: str, where: str) -> str:
        if name in self.exact:
            return self.exact[name]
        plain = name.strip(",; \t").strip("\"'").strip().replace("\\", "/").removeprefix("./")
        files = self._loose.get(_folded(plain.removeprefix(f"{self._found.folder}/")))
        files = files or self._loose.get(_folded(plain.removeprefix(f"{self._found.folder.name}/")), [])
        if len(files) > 1:
            raise ConfigError(f"{where}: {name} may be {files[0]} or {files[1]}. Write the whole name.")
        if not files:
            hint = suggest(name[:200], self._found.names[:_MOST_COMPARED])
            hint = hint if hint.endswith("?") else "The list holds one name a line, and no header."
            raise ConfigError(f"{where}: there is no sample {name[:200]!r} in {self._found.folder}. {hint}")
        return files[0]

    @functools.cached_property
    def _loose(self) -> dict[str, list[str]]:
        files: dict[str, list[str]] = {}
        for name in self._found.names:
            path = PurePosixPath(_folded(name))
            for key in {str(path), str(path.with_suffix("")), path.name, path.stem}:
                files.setdefault(key, []).append(name)
        return files


def _folded(name: str) -> str:
    """macOS stores an accent apart from its letter, and editors do not."""
    return unicodedata.normalize("NFKC", name).casefold()


def _natural(name: str) -> tuple[str, str]:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name

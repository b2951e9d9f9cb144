"""Finding the files of a table, and reading each as text cells, whatever its format."""

import gzip
import re
import zipfile
import zlib
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

import pyarrow as pa

from exptrain.data.parts import parts_by_name
from exptrain.data.paths import find_files
from exptrain.data.tabular.delimited import read_delimited
from exptrain.data.tabular.options import FileOptions
from exptrain.data.tabular.parquet import is_partition, read_parquet
from exptrain.data.tabular.records import holds_records, read_records
from exptrain.data.tabular.sheet import Sheet
from exptrain.data.tabular.workbook import read_workbook
from exptrain.errors import ConfigError
from exptrain.system.text import open_text

_TABLES = (".csv", ".tsv", ".parquet", ".pq", ".xlsx", ".xlsm", ".csv.gz", ".tsv.gz")
_JSON_LINES = (".jsonl", ".ndjson", ".jsonl.gz")
_KINDS = (_TABLES, (".txt", ".dat", ".data"), _JSON_LINES, (".json",))
# Excel keeps a lock file ~$NAME beside an open workbook, and Spark leaves the last three.
_NO_TABLES = (".", "~$", "_SUCCESS", "_metadata", "_common_metadata")


def find_tables(path: str, key: str = "data.path", source: str | None = None, *, legacy: bool = False) -> list[Path]:
    given, advice = Path(path).expanduser(), f" {source}" if source else ""
    folder, names = find_files(path, key, source, subfolders=False)
    if given.exists() and not given.is_dir():
        return [given]
    names = _visible(folder, names)
    if not given.exists() and not names:
        raise ConfigError(f"{key}={path} matches no file.{advice}")
    if given.exists() and not (names := _tables(names) if legacy else _tables_and_parts(folder, names)):
        raise ConfigError(f"{key}={path} holds no file that ends in {', '.join(_TABLES + _JSON_LINES)}.{advice}")
    return sorted(folder / name for name in names)


def _visible(folder: Path, names: Iterable[str]) -> list[str]:
    return [name for name in names if (file := folder / name).is_file() and not file.name.startswith(_NO_TABLES)]


def _tables(names: list[str]) -> list[str]:
    """Of the likeliest kind that is there."""
    names = [name for name in names if name.lower() not in ("readme.txt", "license.txt")]
    kinds = ([name for name in names if name.lower().endswith(endings)] for endings in _KINDS)
    return next(filter(None, kinds), [])


def _tables_and_parts(folder: Path, names: list[str]) -> list[str]:
    """Subfolders and files of JSON lines count if there is no other table, or if they complete a set of parts."""

    def part_of(name: str) -> str | None:
        return parts_by_name(()).get(re.split("[./]", name.lower())[0])

    subfolders = (entry.name for entry in folder.iterdir() if entry.is_dir())
    kept = [name for name in subfolders if is_partition(name) or name.lower() in parts_by_name(())]
    inner = _tables(
        _visible(folder, (f"{name}/{file}" for name in kept for file in find_files(str(folder / name)).names))
    )
    top, lines = _tables(names), [name for name in names if name.lower().endswith(_JSON_LINES)]
    taken = {None, *map(part_of, top)}
    further = [name for name in lines + inner if part_of(name) not in taken]
    parts = {*taken, *map(part_of, further)} - {None}
    return top + further if "train" in parts and len(parts) > 1 else top or inner


def read_sheet(path: Path, wanted: Collection[str], options: FileOptions, *, legacy: bool) -> Sheet:
    """By the file's content, whatever its name."""
    try:
        with path.open("rb") as file:
            start = file.read(4)
        if start == b"\xd0\xcf\x11\xe0":
            raise ConfigError(f"{path} is an old .xls workbook, or has a password. Save it as .xlsx or .csv.")
        if start == b"PK\x03\x04":
            return read_workbook(path, wanted, options, legacy=legacy)
        if start == b"PAR1":
            return read_parquet(path, legacy=legacy)
        return _read_text(path, wanted, options, legacy)
    except (OSError, EOFError, zlib.error, zipfile.BadZipFile, ParseError, pa.ArrowException, UnicodeError) as error:
        raise ConfigError(f"{path} cannot be read: {error}") from None


def _read_text(path: Path, wanted: Collection[str], options: FileOptions, legacy: bool) -> Sheet:
    notes: list[str] = []
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rb") as raw, open_text(raw, path, options.encoding, notes) as file:
        is_json = holds_records(path, file)
        sheet = read_records(path, file) if is_json else read_delimited(path, file, wanted, options, legacy=legacy)
    sheet.notes += notes
    return sheet

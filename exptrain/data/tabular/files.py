"""Finding the files of a table, and reading each as text cells, whatever its format."""

import gzip
import zipfile
import zlib
from collections.abc import Collection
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
_MAYBE_TABLES = (".txt", ".dat", ".data")
# Excel keeps a lock file ~$NAME beside an open workbook, and Spark leaves the last three.
_NO_TABLES = (".", "~$", "_SUCCESS", "_metadata", "_common_metadata")


def find_tables(path: str, key: str = "data.path", source: str | None = None, *, legacy: bool = False) -> list[Path]:
    given, advice = Path(path).expanduser(), f" {source}" if source else ""
    folder, names = find_files(path, key, source, subfolders=False)
    if given.exists() and not given.is_dir():
        return [given]
    if given.is_dir() and not legacy and not any(map(_may_be_table, names)):
        names += _in_subfolders(given)
    entries = sorted(
        file for name in names if (file := folder / name).is_file() and not file.name.startswith(_NO_TABLES)
    )
    if not given.exists():
        if not entries:
            raise ConfigError(f"{key}={path} matches no file.{advice}")
        return entries
    for endings in (_TABLES, _MAYBE_TABLES, _JSON_LINES, (".json",)):
        if found := [entry for entry in entries if _may_be_table(entry.name, endings)]:
            return found
    raise ConfigError(f"{key}={path} holds no file that ends in {', '.join(_TABLES + _JSON_LINES)}.{advice}")


def _may_be_table(name: str, endings: tuple[str, ...] = _TABLES + _MAYBE_TABLES + _JSON_LINES) -> bool:
    return name.lower().endswith(endings) and name.lower() not in ("readme.txt", "license.txt")


def _in_subfolders(folder: Path) -> list[str]:
    """Of those that are partitions, or are named after a part."""
    inner = [entry.name for entry in folder.iterdir() if entry.is_dir()]
    kept = [name for name in inner if is_partition(name) or name.lower() in parts_by_name(())]
    return [f"{name}/{file}" for name in kept for file in find_files(str(folder / name)).names]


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

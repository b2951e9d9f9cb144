"""Finding the files of a table, and reading each as text cells: CSV, Parquet or xlsx."""

import datetime
import decimal
import re
import warnings
import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from exptrain.data.paths import find_files
from exptrain.data.tabular.delimited import read_delimited
from exptrain.data.tabular.options import FileOptions, name_key, tidy
from exptrain.data.tabular.sheet import Sheet, sheet_of
from exptrain.errors import ConfigError, suggest

_TABLES = (".csv", ".tsv", ".parquet", ".pq", ".xlsx", ".xlsm", ".csv.gz", ".tsv.gz")
_MAYBE_TABLES = (".txt", ".dat", ".data")
_LARGEST_WORKBOOK = 4 << 30
_LITERAL = re.compile(r'"[^"]*"|[\\_*].')
_THREE_DECIMALS = re.compile(r"\.\d{3}(?!\d)")


def find_tables(path: str, key: str = "data.path", source: str | None = None) -> list[Path]:
    given, advice = Path(path).expanduser(), f" {source}" if source else ""
    folder, names = find_files(path, key, source, subfolders=False)
    if given.exists() and not given.is_dir():
        return [given]
    # Excel keeps a lock file ~$NAME beside an open workbook.
    entries = sorted(
        file for name in names if (file := folder / name).is_file() and not file.name.startswith((".", "~$"))
    )
    if not given.exists():
        if not entries:
            raise ConfigError(f"{key}={path} matches no file.{advice}")
        return entries
    for endings in (_TABLES, _MAYBE_TABLES):
        if found := [entry for entry in entries if entry.name.lower().endswith(endings)]:
            return found
    raise ConfigError(f"{key}={path} holds no file that ends in {', '.join(_TABLES)}.{advice}")


def read_sheet(path: Path, wanted: Collection[str], options: FileOptions) -> Sheet:
    """By the file's content, whatever its name."""
    try:
        with path.open("rb") as file:
            start = file.read(4)
        if start == b"\xd0\xcf\x11\xe0":
            raise ConfigError(f"{path} is an old .xls workbook, or has a password. Save it as .xlsx or .csv.")
        if start == b"PK\x03\x04":
            return _read_workbook(path, wanted, options)
        if start == b"PAR1":
            return _read_parquet(path)
        return read_delimited(path, wanted, options)
    except (OSError, EOFError, zlib.error, zipfile.BadZipFile, ParseError, pa.ArrowException) as error:
        raise ConfigError(f"{path} cannot be read: {error}") from None


def _read_parquet(path: Path) -> Sheet:
    import pyarrow.parquet as pq

    with pq.ParquetFile(path, pre_buffer=False) as file:
        table = file.read(use_threads=False)
    if not len(table):
        raise ConfigError(f"{path} has no rows.")
    sheet = Sheet(str(path), [], [], np.arange(1, len(table) + 1), marks={"."})
    for name, column in zip(table.column_names, table.columns, strict=True):
        try:
            sheet.columns.append(pc.fill_null(column.cast(pa.large_string()), ""))
            sheet.names.append(tidy(name))
        except pa.ArrowException:
            sheet.notes.append(f"{path}: column {name} holds {column.type}, and is left out.")
    return sheet


def _read_workbook(path: Path, wanted: Collection[str], options: FileOptions) -> Sheet:
    import openpyxl

    with zipfile.ZipFile(path) as archive:
        if "xl/workbook.xml" not in archive.namelist():
            raise ConfigError(f"{path} is a zip archive, but no xlsx workbook. Unpack it, or save it as .xlsx.")
        if sum(member.file_size for member in archive.infolist()) > _LARGEST_WORKBOOK:
            raise ConfigError(f"{path} unpacks to more than {_LARGEST_WORKBOOK >> 30} GB. Save it as .csv.")
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        pages = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
        for page in pages:
            page.reset_dimensions()  # Some programs state a wrong size, which would cut the table short.
        page = _choose_page(path, pages, wanted, options.sheet)
        rows = ([_cell_text(cell) for cell in row] for row in page.iter_rows())
        sheet = sheet_of(str(path), enumerate(rows, 1), wanted, options, None)
    if len(pages) > 1 and not options.sheet:
        sheet.notes.append(f"{path}: read the sheet {page.title}, of {len(pages)}. data.sheet names another.")
    return sheet


def _choose_page(path: Path, pages: list[Any], wanted: Collection[str], title: str | None) -> Any:
    if title is not None:
        for page in pages:
            if name_key(page.title) == name_key(title):
                return page
        raise ConfigError(f"data.sheet: {path} has no sheet {title}. {suggest(title, [page.title for page in pages])}")
    keys = set(map(name_key, wanted))

    def score(page: Any) -> tuple[int, bool]:
        cells = {name_key(_as_text(value)) for row in page.iter_rows(max_row=50, values_only=True) for value in row}
        return len(keys & cells), bool(cells - {""})

    return max(pages, key=score)


def _cell_text(cell: Any) -> str:
    """A workbook holds 80% as 0.8, and a text file that is saved from it as 80%."""
    value = cell.value
    if type(value) in (int, float) and "%" in (style := cell.number_format) and "%" in _LITERAL.sub("", style):
        return _unmistakable(f"{decimal.Decimal(f'{value:.15g}').scaleb(2):f}%")
    return _as_text(value)


def _unmistakable(number: str) -> str:
    """Only a cell of text leaves open whether 1.234 has a thousands mark."""
    return _THREE_DECIMALS.sub(r"\g<0>0", number)


def _as_text(value: Any) -> str:
    if isinstance(value, datetime.datetime):
        # A workbook keeps times as fractions of a day, which miss the second by a little.
        value = (value + datetime.timedelta(milliseconds=2)) if value.microsecond >= 998_000 else value
        return value.isoformat(" ", "seconds" if value.microsecond <= 2000 else "milliseconds")
    if isinstance(value, float):
        return _unmistakable(str(value))
    return "" if value is None else str(value)

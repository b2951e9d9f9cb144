"""Which files `data.path` names, and each one's table."""

import datetime
import decimal
import glob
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

from exptrain.data.paths import existing
from exptrain.data.tabular.delimited import read_delimited
from exptrain.data.tabular.layout import Sheet, sheet_of
from exptrain.data.tabular.options import Reading, name_key, tidy
from exptrain.errors import ConfigError, suggest

_TABLES = (".csv", ".tsv", ".parquet", ".pq", ".xlsx", ".xlsm", ".csv.gz", ".tsv.gz")
_MAYBE_TABLES = (".txt", ".dat", ".data")
_LARGEST_WORKBOOK = 4 << 30
_LITERAL = re.compile(r'"[^"]*"|[\\_*].')
_THREE_DECIMALS = re.compile(r"\.\d{3}(?!\d)")


def find_files(path: str, key: str = "data.path", source: str | None = None) -> list[Path]:
    named = Path(path).expanduser()
    advice = f" {source}" if source else ""
    if not named.exists() and set("*?[") & set(path):
        found = _visible([Path(name) for name in glob.glob(str(named), recursive=True)])  # noqa: PTH207
        if not found:
            raise ConfigError(f"{key}={path} matches no file.{advice}")
        return found
    existing(path, key, source)
    if not named.is_dir():
        return [named]
    entries = _visible(list(named.iterdir()))
    for endings in (_TABLES, _MAYBE_TABLES):
        if found := [entry for entry in entries if entry.name.lower().endswith(endings)]:
            return found
    raise ConfigError(f"{key}={path} holds no file that ends in {', '.join(_TABLES)}.{advice}")


def read_sheet(path: Path, wanted: Collection[str], reading: Reading) -> Sheet:
    """By the file's content, whatever its name."""
    try:
        with path.open("rb") as file:
            start = file.read(4)
        if start == b"\xd0\xcf\x11\xe0":
            raise ConfigError(f"{path} is an old .xls workbook, or has a password. Save it as .xlsx or .csv.")
        if start == b"PK\x03\x04":
            return _read_workbook(path, wanted, reading)
        if start == b"PAR1":
            return _read_parquet(path)
        return read_delimited(path, wanted, reading)
    except (OSError, EOFError, zlib.error, zipfile.BadZipFile, ParseError, pa.ArrowException) as error:
        raise ConfigError(f"{path} cannot be read: {error}") from None


def _visible(paths: list[Path]) -> list[Path]:
    return sorted(path for path in paths if path.is_file() and not path.name.startswith((".", "~$")))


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


def _read_workbook(path: Path, wanted: Collection[str], reading: Reading) -> Sheet:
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
        page = _choose_page(path, pages, wanted, reading.sheet)
        rows = ([_cell_text(cell) for cell in row] for row in page.iter_rows())
        sheet = sheet_of(str(path), enumerate(rows, 1), wanted, reading, None)
    if len(pages) > 1 and not reading.sheet:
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

"""Tables in xlsx workbooks."""

import datetime
import decimal
import re
import warnings
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

from exptrain.data.tabular.options import FileOptions, name_key
from exptrain.data.tabular.sheet import Sheet, StoredNumber, sheet_of
from exptrain.errors import ConfigError, suggest

_LARGEST_WORKBOOK = 4 << 30
_LITERAL = re.compile(r'"[^"]*"|[\\_*].')
_THREE_DECIMALS = re.compile(r"\.\d{3}(?!\d)")


def read_workbook(path: Path, wanted: Collection[str], options: FileOptions, *, legacy: bool) -> Sheet:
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
        rows = ([_cell_text(cell, legacy) for cell in row] for row in page.iter_rows())
        sheet = sheet_of(str(path), enumerate(rows, 1), wanted, options, None, legacy=legacy)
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


def _cell_text(cell: Any, legacy: bool) -> str:
    """A workbook holds 80% as 0.8, and a text file that is saved from it as 80%."""
    value = cell.value
    if type(value) not in (int, float):
        return _as_text(value)
    text = str(value)
    if "%" in (style := cell.number_format) and "%" in _LITERAL.sub("", style):
        text = f"{decimal.Decimal(f'{value:.15g}').scaleb(2):f}%"
    # Legacy runs read these as text, with a fourth decimal to rule out a thousands mark.
    return StoredNumber(_THREE_DECIMALS.sub(r"\g<0>0", text) if legacy else text)


def _as_text(value: Any) -> str:
    if isinstance(value, datetime.datetime):
        # A workbook keeps times as fractions of a day, which miss the second by a little.
        value = (value + datetime.timedelta(milliseconds=2)) if value.microsecond >= 998_000 else value
        return value.isoformat(" ", "seconds" if value.microsecond <= 2000 else "milliseconds")
    return "" if value is None else str(value)

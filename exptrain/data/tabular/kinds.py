"""The one place that decides whether a column holds numbers, dates or categories.

Text is a number or a date only if the whole column, in all files, fits that reading and little else would explain it.
Otherwise it is a category. A column that nearly fits is refused. A trained run reads by the saved kinds.
"""

import dataclasses
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow.compute as pc

from exptrain.data.tabular.cells import Column, Table, Texts, flags
from exptrain.data.tabular.numbers import Numbers, read_numbers
from exptrain.data.tabular.times import DAY, DateStyle, holds_dates, holds_times_of_day, read_times

Entry = dict[str, Any]
"""What a run saves of one column."""

_ID_NAME = re.compile(r"(?i:id|idx|index|no\.?|nr\.?|row|#|unnamed:? \d+|__index_level_\d+__|.*[ _.]id)|.*[a-z]I[dD]")
_FEW_NAMES, _FEW_CODES = 20, 10
_RECURRING = 3
_AS_PYTHON_WRITES = r"^-?(0|[1-9]\d*)([.,]0+|\.\d*[1-9])?$"


@dataclasses.dataclass(frozen=True)
class Parsed:
    """A column that has been read as one `kind`: `number`, `date` (as days) or `category`."""

    column: Column
    kind: str
    values: np.ndarray
    texts: Texts | None = None
    unit: str = ""
    marks: frozenset[str] = frozenset()
    date_style: DateStyle | None = None
    spelled: dict[float, str] | None = None
    """For numbers that are labels, if Python would spell them otherwise."""

    @property
    def is_present(self) -> np.ndarray:
        return self.values >= 0 if self.texts else ~np.isnan(self.values)


def parse(column: Column, kind: str | None = None, date_style: DateStyle | None = None) -> Parsed:
    """Without `kind`, the content decides. `amount` is a `number` if it can be one, also where it may be a code."""
    if kind in (None, "amount", "number"):
        numbers = read_numbers(column)
        is_numeric = kind == "number" or (numbers.is_numeric() and (kind == "amount" or not _are_codes(numbers)))
        if is_numeric and (kind == "number" or not holds_dates(column, numbers.values)):
            return Parsed(column, "number", numbers.checked(), unit=numbers.unit, marks=numbers.marks)
        if is_numeric or holds_dates(column, None) or holds_times_of_day(column):
            kind = "date"
    if kind == "date":
        times = read_times([column], date_style)
        if not times.are_dates:
            column.refuse(times.known, "is not a date. Write it like 2020-01-31.")
        return Parsed(column, "date", np.where(times.known, times.wall / DAY, np.nan), date_style=times.style())
    texts = Texts(column)
    return Parsed(column, "category", texts.codes, texts)


def _are_codes(numbers: Numbers) -> bool:
    """A few whole numbers are codes if letters cling to them, as in 1A, or words are about as common, as 5more is."""
    column = numbers.column
    if not numbers.unit and not numbers.bad.any():
        return False
    distinct, counts = np.unique(numbers.values[~np.isnan(numbers.values)], return_counts=True)
    if len(distinct) > _FEW_NAMES or (distinct % 1 != 0).any():
        return False
    may_cling = numbers.unit.isalpha() and len(distinct) <= _FEW_CODES
    if may_cling and pc.any(pc.match_substring_regex(column.plain(), r"\d\pL")).as_py():
        return True
    rows_a_word = numbers.bad.sum() / max(len(np.unique(column.codes[numbers.bad])), 1)
    rows_a_number = np.median(counts) if len(counts) else 0
    return bool(rows_a_number > 2 and rows_a_word >= max(_RECURRING, rows_a_number / _RECURRING))


def as_labels(parsed: Parsed) -> Parsed:
    """Labels such as 007, +1 or 36 months keep their spelling. They are texts if one file has both 07 and 7."""
    column = parsed.column
    if parsed.kind != "number":
        return parsed
    is_kept = flags(pc.match_substring_regex(column.spellings, _AS_PYTHON_WRITES)) | column.is_stored
    if not parsed.unit and is_kept[column.codes[parsed.is_present]].all():
        return parsed
    rows = np.flatnonzero(parsed.is_present)
    files, values = column.table.file_of_row[rows], parsed.values[rows]
    if len(np.unique(values + 1j * files)) == len(np.unique(column.codes[rows] + 1j * files)):
        firsts = rows[np.unique(values, return_index=True)[1]]
        return dataclasses.replace(parsed, spelled={parsed.values[row]: column.cell(row) for row in firsts})
    labels = parse(column, "category")
    # Among texts, `-` is a label, and data.missing=[-9] does not cover -09.
    return labels if (labels.is_present == parsed.is_present).all() else parsed


def parse_saved(table: Table, entries: Iterable[Entry]) -> list[Parsed]:
    """The columns of a trained model, each read as it was in training."""
    columns = []
    for entry in entries:
        column, trained_on = table.column(entry["name"], "The model needs it"), entry.get("unit")
        columns.append(parsed := parse(column, entry["kind"], entry))
        if parsed.unit not in ("", trained_on) and (trained_on or parsed.unit == "%"):
            usual = trained_on or "plain numbers. Write it as they were"
            column.refuse(parsed.is_present, f"is in {parsed.unit}, but the model was trained on {usual}.")
    return columns


def decimal_mark(columns: Iterable[Parsed]) -> str | None:
    """The decimal mark that these columns share. It settles numbers such as 1,234 in later files."""
    marks = {mark for parsed in columns for mark in parsed.marks}
    return marks.pop() if len(marks) == 1 else None


def is_identifier(parsed: Parsed) -> bool:
    """Whether the column holds names or ids, from which a model cannot learn."""
    if parsed.texts:
        kinds, cells = len(parsed.texts.keys), int(parsed.is_present.sum())
        return 2 * kinds > cells and (kinds > _FEW_NAMES or kinds == len(parsed.values))
    if parsed.kind != "number" or not _ID_NAME.fullmatch(parsed.column.name) or (parsed.values % 1 != 0).any():
        return False
    first_file = parsed.values[parsed.column.table.file_of_row == 0]
    return len(np.unique(first_file)) == len(first_file)

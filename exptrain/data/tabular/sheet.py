"""Finds the table among a file's rows: below titles and units, above totals and footnotes."""

import itertools
import re
import statistics
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from exptrain.data.tabular.header import (
    NumberedRow,
    are_numbers,
    find_header,
    holds_units,
    row_of_data,
    with_levels_joined,
)
from exptrain.data.tabular.options import FileOptions, name_key, tidy
from exptrain.data.tabular.totals import sums_up
from exptrain.errors import ConfigError

SAMPLE_ROWS = 300
MOST_COLUMNS = 50_000
_CHUNK_ROWS, _CHUNK_CELLS = 512, 200_000
"""More rows than these would leave the processor's cache, and wake the garbage collector."""
_MOST_FOOTNOTES = 20
_TOTAL = re.compile(r"((grand )?totals?|totale|sum|summe|gesamt|average|mean):?")


class NoRows(ConfigError):
    pass


class StoredNumber(str):
    """A cell that the file stores as a number, as Python spells it. No decimal or thousands mark is in doubt."""

    __slots__ = ()


@dataclass
class Sheet:
    """One file's table, as text."""

    file: str
    names: list[str]
    columns: list[pa.ChunkedArray]
    rows: np.ndarray
    separator: str | None = None
    """None in a workbook, a Parquet file or JSON."""
    notes: list[str] = field(default_factory=list)
    marks: set[str] | None = None
    """The decimal marks that its cells clearly use. They are found only if a column is ambiguous."""
    stored: dict[int, np.ndarray] = field(default_factory=dict)
    """By a column's place, which of its cells are like a `StoredNumber`, if any are."""
    categorical: set[str] = field(default_factory=set)
    """The columns that the file itself declares to be categories."""

    def is_stored(self, place: int) -> np.ndarray:
        return self.stored[place][: len(self.rows)] if place in self.stored else np.zeros(len(self.rows), bool)


def filled(rows: Iterable[NumberedRow]) -> Iterator[NumberedRow]:
    return (row for row in rows if "".join(row[1]).strip())


def sheet_of(
    file: str,
    rows: Iterable[NumberedRow],
    wanted: Collection[str],
    options: FileOptions,
    separator: str | None,
    *,
    legacy: bool,
) -> Sheet:
    """Rows without a separator come from a spreadsheet, which leaves out the empty cells at their ends."""
    rows = filled(rows)
    sample = list(itertools.islice(rows, SAMPLE_ROWS + (options.header or 0)))
    if not sample:
        raise ConfigError(f"{file} is empty.")
    levels, is_open = 1, options.header is None and not legacy
    if is_open:
        sample, levels = with_levels_joined(sample, options)
    if is_open and (start := row_of_data(sample, wanted, options)):
        raise _no_header(file, start, "looks like the rows below it")
    place, matches = find_header(sample, wanted, options)
    number, header = sample[place]
    if len(header) > MOST_COLUMNS:
        raise ConfigError(f"{file}, row {number} has {len(header):,} columns; the limit is {MOST_COLUMNS:,}.")
    if options.header and number != options.header:
        raise ConfigError(f"data.header={options.header}, but that row of {file} is empty.")
    names, body = [tidy(cell) for cell in header], sample[place + 1 :]
    if options.header == 0:
        names = [str(index + 1) for index in range(max(_used(cells) for _, cells in sample))]
        usual = statistics.median_low(len(cells) for _, cells in sample) if separator else 0
        place = next(place for place, (_, cells) in enumerate(sample) if len(cells) >= min(usual, len(names)))
        number, body = sample[place][0], sample[place:]
    elif options.header is None and not matches and are_numbers(names):
        raise _no_header(file, number, "holds numbers, not names")
    sheet = Sheet(file, names, [], np.empty(0), separator)
    if levels > 1:
        sheet.notes.append(f"{file}: the first {levels} rows are one header.")
    if place:
        start_of = "the table starts at" if options.header == 0 else "the header is"
        sheet.notes.append(f"{file}: {start_of} row {number}; what is above it is left out.")
    if options.header != 0 and holds_units(body, options):
        sheet.notes.append(f"{file}: row {body.pop(0)[0]} holds units, and is left out.")
    fill(sheet, itertools.chain(body, rows))
    _drop_total(sheet)
    if len(names) == 1 and (np.diff(sheet.rows) > 1).any():
        sheet.notes.append(f"{file}: empty rows are skipped. If they stand for missing values, write NA in them.")
    return sheet


def _no_header(file: str, row: int, why: str) -> ConfigError:
    return ConfigError(
        f"{file}, row {row} {why}. If the file has no header, set data.header=0, and its columns are called "
        f"1, 2, 3…. If this is the header, set data.header={row}."
    )


def _used(cells: Sequence[str]) -> int:
    return max((index + 1 for index, cell in enumerate(cells) if cell.strip()), default=0)


def fill(sheet: Sheet, rows: Iterator[NumberedRow]) -> None:
    width, least = len(sheet.names), _used(sheet.names) if sheet.separator else 0
    chunks: list[list[pa.Array]] = [[] for _ in sheet.names]
    stored: list[list[np.ndarray]] = [[] for _ in sheet.names]
    numbers: list[np.ndarray] = []
    footnotes: list[NumberedRow] = []

    def fitted(chunk: list[NumberedRow]) -> Iterator[NumberedRow]:
        for row in chunk:
            number, cells = row
            if len(cells) != width or footnotes:
                if len(cells) == 1 < least and len(footnotes) < _MOST_FOOTNOTES:
                    footnotes.append(row)
                    continue
                if footnotes or len(cells) < least or _used(cells) > width:
                    raise _ragged(sheet, *(footnotes[0] if footnotes else row))
                row = number, (cells + [""] * width)[:width]
            yield row

    while chunk := list(itertools.islice(rows, min(max(_CHUNK_CELLS // max(width, 1), 64), _CHUNK_ROWS))):
        is_regular = not footnotes and {len(cells) for _, cells in chunk} == {width}
        if not is_regular and not (chunk := list(fitted(chunk))):
            continue
        numbers.append(np.array([row[0] for row in chunk]))
        for place, cells in enumerate(zip(*[row[1] for row in chunk], strict=True)):
            chunks[place].append(pa.array(cells, pa.large_string()))
            if not sheet.separator:
                stored[place].append(np.array([type(cell) is StoredNumber for cell in cells]))
    if footnotes and not numbers:
        raise _ragged(sheet, *footnotes[0])
    if not numbers:
        raise NoRows(f"{sheet.file} has a header, but no rows below it.")
    if footnotes:
        sheet.notes.append(f"{sheet.file}: the text below the table, from row {footnotes[0][0]}, is left out.")
    sheet.columns, sheet.rows = [pa.chunked_array(column) for column in chunks], np.concatenate(numbers)
    sheet.stored = {place: np.concatenate(some) for place, some in enumerate(stored) if any(map(np.any, some))}


def _ragged(sheet: Sheet, number: int, cells: list[str]) -> ConfigError:
    return ConfigError(
        f"{sheet.file}, row {number} has {len(cells)} cells, but the header has {len(sheet.names)}. Mend the row, "
        "or set data.separator or data.header if they were misjudged."
        + " With data.separator=spaces, it takes two spaces to end a cell."
        * (sheet.separator == " ")
    )


def _drop_total(sheet: Sheet) -> None:
    for column in sheet.columns:
        last = column[-1].as_py()
        if _TOTAL.fullmatch(name_key(last)) and len(column) > 2 and pc.sum(pc.equal(column, last)).as_py() == 1:
            row = f"{sheet.file}: row {sheet.rows[-1]} ({last.strip()})"
            if sums_up([cells for cells in sheet.columns if cells is not column]):
                sheet.notes.append(f"{row} sums up, and is left out.")
                sheet.columns, sheet.rows = [cells[:-1] for cells in sheet.columns], sheet.rows[:-1]
            else:
                sheet.notes.append(f"{row} is kept, since it does not hold the columns' sums or means.")
            return

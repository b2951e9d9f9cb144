"""Finds the table among a file's rows: below titles and units, above totals and footnotes."""

import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from exptrain.data.tabular.options import FileOptions, name_key, tidy
from exptrain.data.tabular.totals import sums_up
from exptrain.errors import ConfigError

NumberedRow = tuple[int, list[str]]
"""A row's number, as an editor shows it, and its cells."""

SAMPLE_ROWS = 300
MOST_COLUMNS = 50_000
_CHUNK_ROWS = 2048
_MOST_FOOTNOTES = 20
_NUMBER = re.compile(r"[-+−(]?[$€£]?[\d.,' ]*\d[\d.,]*(e[-+]?\d+)?[-)%]?", re.IGNORECASE)
_UNIT = re.compile(r"[\[(].*[\])]|\D*[^\d\s]\d?\D*")
_TOTAL = re.compile(r"((grand )?totals?|totale|sum|summe|gesamt|average|mean):?")

NO_TEXT = ("", "na", "n/a", "nan", "null", "#n/a", "<na>", "?", "\\n")
NO_NUMBER = (*NO_TEXT, "none", "nil", "nat", "missing", "n.a.", "#na", "#nv", "-nan", "-", "--", "---", "–", "—", ".")
"""Lower-case spellings of a missing value. Where texts are expected, `none` and `-` may be texts."""


@dataclass
class Sheet:
    """One file's table, as text."""

    file: str
    names: list[str]
    columns: list[pa.ChunkedArray]
    rows: np.ndarray
    separator: str | None = None
    """None in a workbook or a Parquet file."""
    notes: list[str] = field(default_factory=list)
    marks: set[str] | None = None
    """The decimal marks that its cells clearly use. They are found only if a column is ambiguous."""


def filled(rows: Iterable[NumberedRow]) -> Iterator[NumberedRow]:
    return (row for row in rows if "".join(row[1]).strip())


def find_header(sample: Sequence[NumberedRow], wanted: Collection[str], options: FileOptions) -> tuple[int, int]:
    """The header's place in `sample`, and how many of the `wanted` names it holds."""
    keys = {name_key(name) for name in wanted}
    if options.header is not None:
        place = next((place for place, row in enumerate(sample) if row[0] >= options.header), 0)
        return place, len(keys & set(map(name_key, sample[place][1])))
    counts = [sum(bool(cell.strip()) for cell in cells) for _, cells in sample]
    usual = sorted(counts)[len(counts) * 3 // 4]
    best = (-1, False), 0
    for place, (_, cells) in enumerate(sample):
        # A header may lack one name, above an index.
        is_full = counts[place] >= usual - (not cells[0].strip())
        score = len(keys.intersection(map(name_key, cells))), is_full
        if score > best[0]:
            best = score, place
        if score == (len(keys), True):
            break
    return best[1], best[0][0]


def sheet_of(
    file: str, rows: Iterable[NumberedRow], wanted: Collection[str], options: FileOptions, separator: str | None
) -> Sheet:
    """Rows without a separator come from a spreadsheet, which leaves out the empty cells at their ends."""
    rows = filled(rows)
    sample = list(itertools.islice(rows, SAMPLE_ROWS + (options.header or 0)))
    if not sample:
        raise ConfigError(f"{file} is empty.")
    place, matches = find_header(sample, wanted, options)
    number, header = sample[place]
    if len(header) > MOST_COLUMNS:
        raise ConfigError(f"{file}, row {number} has {len(header):,} columns; the limit is {MOST_COLUMNS:,}.")
    if options.header and number != options.header:
        raise ConfigError(f"data.header={options.header}, but that row of {file} is empty.")
    names, body = [tidy(cell) for cell in header], sample[place + 1 :]
    if options.header == 0:
        names, body = [str(index + 1) for index in range(_used(header))], sample
    elif options.header is None and not matches and are_numbers(names):
        raise ConfigError(
            f"{file}, row {number} holds numbers, not names. If the file has no header, set data.header=0, "
            f"and its columns are called 1, 2, 3…. If this is the header, set data.header={number}."
        )
    sheet = Sheet(file, names, [], np.empty(0), separator)
    if place:
        sheet.notes.append(f"{file}: the header is row {number}; what is above it is left out.")
    if options.header != 0 and _holds_units(body, options):
        sheet.notes.append(f"{file}: row {body.pop(0)[0]} holds units, and is left out.")
    _fill(sheet, itertools.chain(body, rows))
    _drop_total(sheet)
    if len(names) == 1 and (np.diff(sheet.rows) > 1).any():
        sheet.notes.append(f"{file}: empty rows are skipped. If they stand for missing values, write NA in them.")
    return sheet


def are_numbers(cells: Iterable[str]) -> bool:
    return all(_NUMBER.fullmatch(cell) for cell in cells if cell)


def _used(cells: Sequence[str]) -> int:
    return max((index + 1 for index, cell in enumerate(cells) if cell.strip()), default=0)


def _holds_units(body: Sequence[NumberedRow], options: FileOptions) -> bool:
    """Whether the first row has words, and no number, above all the columns of numbers."""
    if len(body) < 3:
        return False
    absent = {*NO_NUMBER, *map(name_key, options.missing or [])}
    above = []
    for first, *cells in itertools.zip_longest(*(row[1] for row in body[:12]), fillvalue=""):
        present = [cell.strip() for cell in cells if name_key(cell) not in absent]
        if present and all(map(_NUMBER.fullmatch, present)):
            if _NUMBER.fullmatch(first.strip()):
                return False
            above.append(first.strip())
    units = [cell for cell in above if name_key(cell) not in absent and _UNIT.fullmatch(cell)]
    return len(units) > 1 or any(unit[0] in "[(°%$€£" for unit in units)


def _fill(sheet: Sheet, rows: Iterator[NumberedRow]) -> None:
    width, least = len(sheet.names), _used(sheet.names) if sheet.separator else 0
    chunks: list[list[pa.Array]] = [[] for _ in sheet.names]
    numbers: list[np.ndarray] = []
    footnotes: list[NumberedRow] = []

    def fitted() -> Iterator[NumberedRow]:
        for row in rows:
            number, cells = row
            if len(cells) != width or footnotes:
                if len(cells) == 1 < least and len(footnotes) < _MOST_FOOTNOTES:
                    footnotes.append(row)
                    continue
                if footnotes or len(cells) < least or _used(cells) > width:
                    raise _ragged(sheet, *(footnotes[0] if footnotes else row))
                row = number, (cells + [""] * width)[:width]
            yield row

    whole = fitted()
    while chunk := list(itertools.islice(whole, max(_CHUNK_ROWS * 100 // max(width, 100), 64))):
        numbers.append(np.array([row[0] for row in chunk]))
        for column, cells in zip(chunks, zip(*(row[1] for row in chunk), strict=True), strict=True):
            column.append(pa.array(cells, pa.large_string()))
    if footnotes and not numbers:
        raise _ragged(sheet, *footnotes[0])
    if not numbers:
        raise ConfigError(f"{sheet.file} has a header, but no rows below it.")
    if footnotes:
        sheet.notes.append(f"{sheet.file}: the text below the table, from row {footnotes[0][0]}, is left out.")
    sheet.columns, sheet.rows = [pa.chunked_array(column) for column in chunks], np.concatenate(numbers)


def _ragged(sheet: Sheet, number: int, cells: list[str]) -> ConfigError:
    return ConfigError(
        f"{sheet.file}, row {number} has {len(cells)} cells, but the header has {len(sheet.names)}. Mend the row, "
        "or set data.separator or data.header if they were misjudged."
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

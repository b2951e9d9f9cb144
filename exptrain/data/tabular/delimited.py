"""Text files: their encoding, their separator and their rows."""

import codecs
import csv
import gzip
import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from exptrain.data.tabular.layout import SAMPLE_ROWS, Row, Sheet, are_numbers, filled, find_header, sheet_of
from exptrain.data.tabular.options import Reading
from exptrain.errors import ConfigError

_SEPARATORS = "\t;|, "
"""Where two fit equally, the first wins: commas and spaces also occur inside cells."""
_SPELLED = {"tab": "\t", "\\t": "\t", "space": " "}
_LONGEST_LINE = 1 << 24
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


class _BadQuote(ConfigError):
    pass


def read_delimited(path: Path, wanted: Collection[str], reading: Reading) -> Sheet:
    csv.field_size_limit(_LONGEST_LINE)
    encodings = [reading.encoding] if reading.encoding else _likely_encodings(path)
    for encoding in encodings:
        try:
            sheet = _read(path, encoding, wanted, reading)
        except UnicodeError:
            continue
        except LookupError:
            raise ConfigError(f"data.encoding={encoding} is no known encoding. Try utf-8 or cp1252.") from None
        if encoding != encodings[0]:
            sheet.notes.append(f"{path} is not UTF-8, and is read as Windows-1252. data.encoding names another.")
        return sheet
    raise ConfigError(f"{path} is not text in {' or '.join(encodings)}. Set data.encoding, such as cp1251 or gbk.")


def _open(path: Path, mode: str, **options: Any) -> IO[Any]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, mode, **options)  # type: ignore[no-any-return]


def _likely_encodings(path: Path) -> list[str]:
    with _open(path, "rb") as file:
        start = file.read(4096)
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return [encoding]
    even, odd = start[::2].count(0), start[1::2].count(0)
    if abs(even - odd) > len(start) / 8:
        return ["utf-16-be" if even > odd else "utf-16-le"]
    return ["utf-8", "cp1252"]


def _read(path: Path, encoding: str, wanted: Collection[str], reading: Reading) -> Sheet:
    with _open(path, "rt", encoding=encoding) as file:
        start = list(itertools.islice(_lines(path, file), SAMPLE_ROWS + (reading.header or 0)))
        separator = _SPELLED.get(reading.separator or "", reading.separator) or _sniff(start, wanted, reading)

        def parsed(quoting: Any) -> Sheet:
            file.seek(0)
            return sheet_of(str(path), _rows(path, _lines(path, file), separator, quoting), wanted, reading, separator)

        try:
            return parsed(csv.QUOTE_MINIMAL)
        except _BadQuote:
            # Many programs write tab-separated text without any quoting.
            if separator != "\t" or any(line.startswith('"') for line in start[:1]):
                raise
            return parsed(csv.QUOTE_NONE)


def _lines(path: Path, file: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), ""), 1):
        if len(line) == _LONGEST_LINE:
            raise ConfigError(f"{path}, row {number} is longer than {_LONGEST_LINE:,} characters. Is this a table?")
        if number == 1:
            line = line.removeprefix("\ufeff")
        yield "\n" if line.startswith("```") else line.replace("\0", "")


def _rows(path: Path | str, lines: Iterable[str], separator: str, quoting: Any = csv.QUOTE_MINIMAL) -> Iterator[Row]:
    if separator == " ":
        lines = (line.strip(" \n") + "\n" for line in lines)
    else:
        padded = re.compile(f'" +(?={re.escape(separator)}|$)')
        lines = (padded.sub('"', line) if '" ' in line else line for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True, quoting=quoting)
    number = 1
    try:
        for cells in reader:
            if number > 1 or not cells or not re.fullmatch("sep=.?", cells[0], re.IGNORECASE):
                yield number, cells
            number = reader.line_num + 1
    except csv.Error:
        raise _BadQuote(
            f'{path}, row {number}: a cell opens with " and does not end with it. Inside quotes, write " as "".'
        ) from None


def _sniff(lines: list[str], wanted: Collection[str], reading: Reading) -> str:
    """The separator that gives a header with the wanted names, and rows as wide as it."""
    if lines and (told := re.fullmatch(r'"?sep=(.)"?\n?', lines[0], re.IGNORECASE)):
        return told[1]

    def score(separator: str) -> tuple[bool, int, float]:
        sample: list[Row] = []
        try:
            sample.extend(filled(_rows("", lines, separator)))
        except _BadQuote:
            sample = list(filled(_rows("", lines, separator, csv.QUOTE_NONE)))
        if not sample:
            return False, 0, 0.0
        place, matches = find_header(sample, wanted, reading)
        if place and not matches and reading.header is None and are_numbers(sample[place][1]):
            return False, 0, 0.0  # One column with decimal commas, whose name would pass for a title.
        width = len(sample[place][1])
        fit = sum(len(cells) == width for _, cells in sample) / len(sample)
        return width > 1 and (fit > 0.5 or (matches > 0 and separator != " ")), matches, fit

    text = "".join(lines)
    present = [separator for separator in _SEPARATORS if separator in text]
    absent = [separator for separator in "\t|" if separator not in text]
    # A separator that is absent reads the file as one column.
    return max(absent[:1] + present, key=score)

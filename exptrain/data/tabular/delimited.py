"""CSV and similar text files: finding the separator, and reading the rows."""

import csv
import io
import itertools
import re
import statistics
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from exptrain.data.tabular.header import NumberedRow, are_numbers, find_header
from exptrain.data.tabular.options import FileOptions
from exptrain.data.tabular.sheet import SAMPLE_ROWS, Sheet, filled, sheet_of
from exptrain.errors import ConfigError

_SEPARATORS = "\t;|, "
"""Where two fit equally, the first wins: commas and spaces also occur inside cells."""
_SPELLED = {"tab": "\t", "\\t": "\t", "space": " ", "spaces": "  "}
_LONGEST_LINE, _BLOCK = 1 << 24, 1 << 16
_FENCE = re.compile("^```.*", re.MULTILINE)


class _BadQuote(ConfigError):
    pass


def read_delimited(path: Path, file: IO[str], wanted: Collection[str], options: FileOptions, *, legacy: bool) -> Sheet:
    csv.field_size_limit(_LONGEST_LINE)
    start = list(itertools.islice(_lines(path, file), SAMPLE_ROWS + (options.header or 0)))
    separator = _SPELLED.get(options.separator or "", options.separator) or _sniff(start, wanted, options)

    def parsed(quoting: Any) -> Sheet:
        file.seek(0)
        rows = _rows(path, _lines(path, file), separator, quoting)
        return sheet_of(str(path), rows, wanted, options, separator, legacy=legacy)

    try:
        return parsed(csv.QUOTE_MINIMAL)
    except _BadQuote:
        # Many programs write tab-separated text without any quoting.
        if separator != "\t" or any(line.startswith('"') for line in start[:1]):
            raise
        return parsed(csv.QUOTE_NONE)


def _lines(path: Path, file: IO[str]) -> Iterator[str]:
    """Tidied a block at a time, since a Python step for each line would take as long as parsing it."""

    def blocks() -> Iterator[str]:
        number = 1
        while block := file.read(_BLOCK):
            block, rest = block.removeprefix("\ufeff" * (number == 1)), file.readline(_LONGEST_LINE)
            number += block.count("\n")
            if len(rest) == _LONGEST_LINE:
                raise ConfigError(f"{path}, row {number} is longer than {_LONGEST_LINE:,} characters. Is this a table?")
            number, block = number + 1, block + rest
            yield (_FENCE.sub("", block) if "```" in block else block).replace("\0", "")

    return itertools.chain.from_iterable(map(io.StringIO, blocks()))


def _rows(
    path: Path | str, lines: Iterable[str], separator: str, quoting: Any = csv.QUOTE_MINIMAL
) -> Iterator[NumberedRow]:
    if separator == "  ":
        lines, separator = (re.sub("  +", "\t", line.strip(" \n")) + "\n" for line in lines), "\t"
    elif separator == " ":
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


def _sniff(lines: list[str], wanted: Collection[str], options: FileOptions) -> str:
    """The separator that gives a header with the wanted names, and rows as wide as it."""
    if lines and (told := re.fullmatch(r'"?sep=(.)"?\n?', lines[0], re.IGNORECASE)):
        return told[1]

    def score(separator: str) -> tuple[bool, int, float]:
        try:
            sample = list(filled(_rows("", lines, separator)))
        except _BadQuote:
            sample = list(filled(_rows("", lines, separator, csv.QUOTE_NONE)))
        if not sample:
            return False, 0, 0.0
        place, matches = find_header(sample, wanted, options)
        if place and not matches and options.header is None and are_numbers(sample[place][1]):
            return False, 0, 0.0  # One column with decimal commas, whose name would pass for a title.
        width = len(sample[place][1])
        if options.header == 0 and width > 1:  # The first row may be a title.
            width = max(width, statistics.median_low(len(cells) for _, cells in sample))
        fit = sum(len(cells) == width for _, cells in sample) / len(sample)
        return width > 1 and (fit > 0.5 or (matches > 0 and separator != " ")), matches, fit

    text = "".join(lines)
    present = [separator for separator in _SEPARATORS if separator in text]
    absent = [separator for separator in "\t|" if separator not in text]
    # A separator that is absent reads the file as one column.
    return max(absent[:1] + present, key=score)

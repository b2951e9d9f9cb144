"""Finds the header among a file's first rows, and refuses to take a row of data for it."""

import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Sequence

from exptrain.data.tabular.options import NO_NUMBER, FileOptions, name_key, tidy

NumberedRow = tuple[int, list[str]]
"""A row's number, as an editor shows it, and its cells."""

_NUMBER = re.compile(r"[-+−(]?[$€£]?[\d.,' ]*\d[\d.,]*(e[-+]?\d+)?[-)%]?", re.IGNORECASE)
_UNIT = re.compile(r"[\[(].*[\])]|\D*[^\d\s]\d?\D*")
_ROWS_COMPARED = 12
_MOST_LEVELS = 3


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


def row_of_data(sample: Sequence[NumberedRow], wanted: Collection[str], options: FileOptions) -> int | None:
    """The number of the row at which the table starts, if that row may as well be data as a header.

    A wanted name vouches for the row that holds it, unless it is a column's number, which any row may hold by chance.
    """
    first, (place, matches) = find_header(sample, (), options)[0], find_header(sample, wanted, options)
    width = len(sample[first][1])
    are_places = all(name.isdecimal() and int(name) <= width for name in wanted)
    (_, cells), *body = sample[first if are_places else place :]
    over_numbers = [cell for cell in _above_numbers(cells, body, options) if name_key(cell) not in NO_NUMBER]
    if not over_numbers or not are_numbers(over_numbers):
        return None
    columns = itertools.zip_longest(*(row for _, row in body), fillvalue="")
    recurs = any(cell in below for cell, below in zip(cells, columns, strict=False) if not are_numbers([cell.strip()]))
    # pandas numbers the columns that have no names.
    numbered = [(column, int(cell)) for column, cell in enumerate(cells) if cell.isdecimal() and len(cell) < 6]
    offsets = {number - column for column, number in numbered}
    counts_up = len(numbered) >= max(len(over_numbers), 2) and len(offsets) == 1 and max(offsets) <= 1
    is_vouched_for = counts_up if are_places else matches > 0
    return None if is_vouched_for and not recurs else sample[first][0]


def with_levels_joined(sample: list[NumberedRow], options: FileOptions) -> tuple[list[NumberedRow], int]:
    """pandas writes a row for each level of its columns' names, then one with the index's name alone.

    Returns the rows with one header in place of these, and how many they were.
    """
    for count in range(2, min(_MOST_LEVELS + 1, len(sample) - 1)):
        levels, (index_name, *rest) = [cells for _, cells in sample[:count]], sample[count][1]
        if len(levels[0]) < 2 or any(map(str.strip, rest)) or any(map(str.isdigit, index_name[:1])):
            continue
        is_full = all(len(cells) == len(levels[0]) and cells[1].strip() for cells in levels)
        # A row of units lacks its first cell below a full row of names.
        is_full &= (are_named := [bool(cells[0].strip()) for cells in levels]) == sorted(are_named)
        over_numbers = _above_numbers(levels[-1], sample[count + 1 :], options)
        if is_full and any(name_key(cell) not in NO_NUMBER and not are_numbers([cell]) for cell in over_numbers):
            telling = [levels[0], *(cells for cells in levels[1:] if len(set(cells[1:])) > 1)]
            names = [tidy(" ".join(words)) for words in zip(*telling, strict=True)]
            return [(sample[0][0], [index_name, *names[1:]]), *sample[count + 1 :]], count + 1
    return sample, 1


def holds_units(body: Sequence[NumberedRow], options: FileOptions) -> bool:
    """Whether the first row has words, and no number, above all the columns of numbers."""
    above = list(_above_numbers(body[0][1], body[1:], options)) if len(body) > 2 else []
    if any(map(_NUMBER.fullmatch, above)):
        return False
    units = [cell for cell in above if name_key(cell) not in _absent(options) and _UNIT.fullmatch(cell)]
    return len(units) > 1 or any(unit[0] in "[(°%$€£" for unit in units)


def are_numbers(cells: Iterable[str]) -> bool:
    return all(_NUMBER.fullmatch(cell) for cell in cells if cell)


def _above_numbers(cells: list[str], body: Sequence[NumberedRow], options: FileOptions) -> Iterator[str]:
    """The cells whose columns go on with numbers in `body`."""
    absent = _absent(options)
    for first, *below in itertools.zip_longest(cells, *(row for _, row in body[: _ROWS_COMPARED - 1]), fillvalue=""):
        present = [cell.strip() for cell in below if name_key(cell) not in absent]
        if present and all(map(_NUMBER.fullmatch, present)):
            yield first.strip()


def _absent(options: FileOptions) -> set[str]:
    return {*NO_NUMBER, *map(name_key, options.missing or [])}

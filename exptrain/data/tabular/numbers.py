"""Numbers as people write them: 1,234.5 and 1.234,5 and (12) and 12 kg."""

import contextlib
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from exptrain.data.tabular.cells import Column, flags
from exptrain.data.tabular.options import NO_NUMBER
from exptrain.data.tabular.sheet import Sheet

_PLAIN = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_GROUPED = r"[1-9]\d{{0,2}}(({other}\d{{3}})+|([ '’]\d{{3}})+)|[1-9]\d?({other}\d\d)+{other}\d{{3}}"
_WRITTEN = r"^[-+]?((\d+|" + _GROUPED + r")({mark}\d*)?|{mark}\d+)([eE][-+]?\d+)?$"
_WITH_POINT, _WITH_COMMA = _WRITTEN.format(mark=r"\.", other=","), _WRITTEN.format(mark=",", other=r"\.")
_WITH_UNIT = (
    r"^(?P<sign>[-+]?)(?P<before>\p{Sc}|[A-Z]{1,2}\$|(?:USD|EUR|GBP|CHF) |) ?(?P<number>[-+]?[.,]?\d(?:[\d.,'’ ]*\d)?)"
    r" ?(?P<after>[\pL\p{Sc}%‰°][\pL/°%]{0,9}[23]?|)$"
)
_ORDINAL = r"(?i)^\d*(1st|2nd|3rd|\dth)$"
_FEW_WORDS = 3
_MANY_WORDS = 20


@dataclass(frozen=True)
class Numbers:
    column: Column
    values: np.ndarray
    """NaN where a cell is missing or bad."""
    bad: np.ndarray
    unit: str = ""
    marks: frozenset[str] = frozenset()
    """The decimal marks that it was read with, where that mattered."""

    def is_numeric(self) -> bool:
        """Whether this is a column of numbers, in which any word is a mistake."""
        is_number, codes = ~np.isnan(self.values), self.column.codes
        numbers, words = int(is_number.sum()), int(self.bad.sum())
        if not words:
            return True
        kinds_of_word, kinds_of_number = (np.count_nonzero(np.bincount(codes[rows])) for rows in (self.bad, is_number))
        if kinds_of_word > _MANY_WORDS:  # Codes such as ticket numbers, of which some have letters.
            return numbers >= 4 * words
        return bool(numbers >= words or (kinds_of_word <= _FEW_WORDS and kinds_of_number > 3 * kinds_of_word))

    def checked(self) -> np.ndarray:
        more = int(self.bad.sum()) - 1
        self.column.refuse(
            self.bad,
            f"is not a number{f', like {more:,} more in this column' if more else ''}. Correct it, or add it to "
            "data.missing. If the column holds categories, add its name to data.categorical.",
        )
        return self.values


def read_numbers(column: Column) -> Numbers:
    is_missing, text, unit = column.spelled_as_missing(NO_NUMBER), column.plain(), ""
    is_plain = flags(pc.match_substring_regex(text, _PLAIN))
    if (is_plain | is_missing).all():
        with_point = _cast(text, is_plain)
    else:
        text = _with_leading_minus(text)
        text, unit = _without_unit(column, text, is_missing)
        with_point = _parsed(text, _WITH_POINT, ",")
    if column.is_stored.any():  # Only the other cells have a decimal mark to find.
        text = pc.if_else(column.is_stored, pa.scalar("", text.type), text)
    values, uses_comma = with_point[column.codes], np.zeros(len(column.codes), bool)
    if not _is_surely_with_point(column, text):
        with_comma = np.where(column.is_stored, with_point, _parsed(text, _WITH_COMMA, "."))
        uses_comma = _files_with_commas(column, with_point, with_comma, is_missing)[column.table.file_of_row]
        values = np.where(uses_comma, with_comma[column.codes], values)
    is_absent = is_missing[column.codes] | np.isin(values, _sentinels(column.table.options.missing or []))
    bad = ~np.isfinite(values) & ~is_absent
    values[is_absent | bad] = np.nan
    has_mark = flags(pc.match_substring_regex(text, "[.,]"))[column.codes] & ~np.isnan(values)
    marks = frozenset(mark for mark, rows in ((",", uses_comma), (".", ~uses_comma)) if (rows & has_mark).any())
    return Numbers(column, values, bad, unit, marks)


def _is_surely_with_point(column: Column, text: pa.Array) -> bool:
    """A shortcut for the usual file, which saves reading it both ways."""
    table = column.table
    if table.options.decimal:
        return table.options.decimal == "point"
    if pc.any(pc.match_substring(text, ",")).as_py():
        return False
    if not pc.any(pc.match_substring(text, ".")).as_py():
        return True
    return len(table.sheets) == 1 and _marks_in(text[:100]) == {"."}


def _cast(text: pa.Array, is_number: np.ndarray) -> np.ndarray:
    values = np.full(len(text), np.nan)
    values[is_number] = pc.utf8_ltrim(text.filter(is_number), "+").cast(pa.float64()).to_numpy()
    return values


def _parsed(text: pa.Array, pattern: str, thousands: str) -> np.ndarray:
    is_number = flags(pc.match_substring_regex(text, pattern))
    bare = pc.replace_substring_regex(text, f"[{thousands} '’]", "")
    return _cast(pc.replace_substring(bare, ",", "."), is_number)


def _with_leading_minus(text: pa.Array) -> pa.Array:
    text = pc.replace_substring_regex(text, "[−–]", "-")
    return pc.replace_substring_regex(text, r"^\((.*\d.*)\)$|^(.*\d)-$", r"-\1\2")


def _without_unit(column: Column, text: pa.Array, is_missing: np.ndarray) -> tuple[pa.Array, str]:
    """Takes off a unit that most cells have. A cell with another unit is then no number."""
    found = pc.extract_regex(text, _WITH_UNIT)
    if found.null_count == len(found) or pc.any(pc.match_substring_regex(text, _ORDINAL)).as_py():
        return text, ""
    sign, before, number, after = (pc.fill_null(field, "") for field in found.flatten())
    nothing = pa.scalar("", text.type)
    units = pc.binary_join_element_wise(before, after, nothing).dictionary_encode()
    cells = np.bincount(column.codes, minlength=len(text)) * ~is_missing
    shares = np.bincount(units.indices.to_numpy(), cells)
    unit = units.dictionary[int(shares.argmax())].as_py()
    if not unit or 2 * shares.max() <= cells.sum():
        return text, ""
    has_it = pc.equal(units.indices, int(shares.argmax()))
    return pc.if_else(has_it, pc.binary_join_element_wise(sign, number, nothing), text), unit.strip()


def _files_with_commas(column: Column, point: np.ndarray, comma: np.ndarray, is_missing: np.ndarray) -> np.ndarray:
    """For each file, whether its decimal mark is the comma: by this column, or else by the file's others."""
    table = column.table
    if table.options.decimal:
        return np.full(len(table.sheets), table.options.decimal == "comma")

    def per_file(spellings: np.ndarray) -> np.ndarray:
        return np.bincount(table.file_of_row[(spellings & ~is_missing)[column.codes]], minlength=len(table.sheets))

    fits_point, fits_comma = ~np.isnan(point), ~np.isnan(comma)
    for_point, for_comma = per_file(fits_point & ~fits_comma), per_file(fits_comma & ~fits_point)
    uses_comma = for_comma > for_point
    is_open = fits_point & fits_comma & (point != comma)
    for file in np.flatnonzero((for_point + for_comma == 0) & (per_file(is_open) > 0)):
        start = int(table.file_of_row.searchsorted(file))
        row = start + int(is_open[column.codes[start : start + len(table.sheets[file].rows)]].argmax())
        uses_comma[file] = _mark_of(table.sheets[file], column, row) == ","
    return uses_comma  # type: ignore[no-any-return]


def _mark_of(sheet: Sheet, column: Column, row: int) -> str:
    """The decimal mark of a file in which `row` holds the like of 1.234 or 1,234."""
    if sheet.marks is None:
        texts = (cells[:1000].filter(~sheet.is_stored(place)[:1000]) for place, cells in enumerate(sheet.columns))
        sheet.marks = set().union(*(_marks_in(pc.utf8_trim_whitespace(cells)) for cells in texts))
    if len(sheet.marks) == 1:
        return next(iter(sheet.marks))
    has_point = "." in column.cell(row)
    if (usual := column.table.usual_mark) and not sheet.marks:
        # The separator may speak against the training data's mark.
        if (usual, sheet.separator, has_point) not in ((",", ",", True), (".", ";", False)):
            return usual
    elif has_point and (sheet.separator == "," or not (sheet.marks or sheet.separator == ";")):
        return "."
    raise column.error(row, "may have a decimal mark or a thousands mark. Set data.decimal=point or comma.")


def _marks_in(text: pa.Array) -> set[str]:
    """The decimal marks of which these cells leave no doubt."""
    point, comma = (pc.match_substring_regex(text, pattern) for pattern in (_WITH_POINT, _WITH_COMMA))
    proofs = {".": pc.and_not(point, comma), ",": pc.and_not(comma, point)}
    return {mark for mark, proof in proofs.items() if pc.any(proof).as_py()}


def _sentinels(words: list[str]) -> list[float]:
    values = []
    for word in words:
        with contextlib.suppress(ValueError):
            values.append(float(word.replace(",", ".")))
    return values

"""Dates and times as people write them, in one column or in several."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from exptrain.data.tabular.calendars import century_around, in_one_century, settle_order
from exptrain.data.tabular.cells import Column, flags
from exptrain.data.tabular.numbers import read_numbers
from exptrain.data.tabular.options import NO_NUMBER, name_key
from exptrain.errors import ConfigError

DateStyle = Mapping[str, Any]
"""The training data's `date_order` and `first_year`, which resolve ambiguous dates in later files."""

SECOND = 1_000_000
DAY = 86_400 * SECOND

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = f"(?P<month>{'|'.join(_MONTHS)})[a-z]*\\.?"
_ENGLISH_MONTH = f"(?P<month>{'|'.join(_MONTHS)})(?:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?\\.?"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
_CLOCK = (
    r"(?P<hour>\d\d?)(?:[:.h](?P<minute>\d\d)(?:[:.](?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?)? ?(?P<half>[ap]m)?"
    r" ?(?P<zone>z|utc|gmt)? ?(?:(?P<sign>[-+])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?"
)
_THEN_CLOCK = f"(?:(?:t|_|,? +){_CLOCK})?"
_YEAR = r"(?P<year>\d{4}|\d\d)"
_FORMS = (
    r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)" + _THEN_CLOCK,
    _WEEKDAY + r"(?P<first>\d\d?)(?P<mark>[-/.]) ?(?P<next>\d\d?)[-/.] ?" + _YEAR + _THEN_CLOCK,
    _WEEKDAY + r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?[-/ ]?" + _MONTH + r",?[-/ ]?" + _YEAR + _THEN_CLOCK,
    _WEEKDAY + _MONTH + r"[-/ ](?P<day>\d\d?)(?:st|nd|rd|th)?,?[-/ ]" + _YEAR + _THEN_CLOCK,
    r"(?P<year>\d{4})[-/ ]" + _MONTH + r"(?:[-/ ](?P<day>\d\d?))?" + _THEN_CLOCK,
    r"(?P<year>\d{4})[-/m](?P<month>\d\d?)",
    r"(?P<month>\d\d?)[-/](?P<year>\d{4})",
    _MONTH + r"[-/ ]" + _YEAR,
    r"(?P<year>\d{4})[- ]?q(?P<quarter>[1-4])",
    r"q(?P<quarter>[1-4])[-/ ](?P<year>\d{4})",
    r"(?P<year>(?:19|20)\d\d)(?P<month>[01]\d)(?:(?P<day>[0-3]\d)"
    r"(?:[t _]?(?P<hour>\d\d):?(?P<minute>\d\d)?:?(?P<second>\d\d)?(?P<zone>z)?)?)?",
)
_ORDERS = ("dmy", "mdy", "ymd")
_UNITS = {"year": "y|yr|yyyy", "month": "mo|mon", "day": "d|dd", "hour": "h|hr|hh", "minute": "min", "second": "s|sec"}
_QUARTER = re.compile("quarters?|qtr|q|quartal|trimestre")
_CLOCK_UNITS = {"hour": (3600, 24), "minute": (60, 59), "second": (1, 60)}
_DATE_NAME = re.compile(r"(?<![a-z])(date|datum|datetime|timestamp)(?![a-z])")
_SPREADSHEET_1970 = 25_569
_EXAMPLE = "Write it like 2020-01-31 or 2020-01-31 18:30, or add it to data.missing. data.categorical names categories."


@dataclass(frozen=True)
class Times:
    wall: np.ndarray
    """Microseconds since 1970 as the clock showed them; or plain numbers, where `are_dates` is false."""
    known: np.ndarray
    are_dates: bool = True
    offset: np.ndarray | None = None
    """From UTC, where the file states it."""
    order: str | None = None
    """The order of day, month and year, if it had to be inferred from the file."""

    @property
    def instants(self) -> np.ndarray:
        return self.wall if self.offset is None else self.wall - self.offset

    def style(self) -> dict[str, Any]:
        first_year = century_around(self.wall[self.known] // DAY) if self.are_dates else None
        return {"date_order": self.order, "first_year": first_year}

    def take(self, rows: np.ndarray) -> "Times":
        offset = None if self.offset is None else self.offset[rows]
        return Times(self.wall[rows], self.known[rows], self.are_dates, offset, self.order)


def holds_dates(column: Column, numbers: np.ndarray | None, *, expected: bool = False) -> bool:
    """`numbers` are the column's values, if it holds numbers: then its name must say that they are dates.

    A word that only starts like a month, as Januar and Junior do, is one beside a day and a year, or if `expected`.
    """
    if numbers is not None:
        return bool(_DATE_NAME.search(name_key(column.name))) and (_are_serials(numbers) or are_packed(column))
    forms = [
        form if expected or form.startswith(_WEEKDAY) else form.replace(_MONTH, _ENGLISH_MONTH) for form in _FORMS[:-1]
    ]
    fields = _fields(_some_spellings(column), forms)
    is_date = np.any([_days(_in_order(fields, order))[1] for order in _ORDERS], axis=0) | _days(fields)[1]
    return bool(len(is_date) and is_date.mean() > 0.6)


def holds_times_of_day(column: Column) -> bool:
    fields = _fields(_some_spellings(column), [_CLOCK])
    return "minute" in fields and bool(((fields["minute"] >= 0) & _time_of_day(fields)[1]).all())


def _some_spellings(column: Column) -> pa.Array:
    present = column.plain().filter(~column.spelled_as_missing(NO_NUMBER))
    return pc.utf8_lower(present[:: max(len(present) // 499, 1)])


def _in_order(fields: dict[str, np.ndarray], order: str) -> dict[str, np.ndarray]:
    """The three numbers of cells like 01/02/2020, named as `order` says."""
    absent = np.full_like(fields["year"], -1)
    numbers = dict(zip(order, (fields.get("first", absent), fields.get("next", absent), fields["year"]), strict=True))
    return {"year": numbers["y"], "month": numbers["m"], "day": numbers["d"]}


def read_times(columns: Sequence[Column], usual: DateStyle | None = None) -> Times:
    usual = usual or {}
    if len(columns) == 1:
        return _one_column(columns[0], usual)
    dated = [column for column in columns if holds_dates(column, None, expected=True) or are_packed(column)]
    if not dated and "year" not in map(_unit_of, columns) and _are_serials(read_numbers(columns[0]).values):
        dated = [columns[0]]
    rest = [column for column in columns if column not in dated[:1]]
    units = [_unit_of(column) for column in rest]
    allowed = list(_CLOCK_UNITS if dated else _UNITS)
    if len(set(units).intersection(allowed)) < len(rest):
        units = list(allowed[: len(rest)])
    if len(units) < len(rest) or (not dated and sorted(units) != sorted(allowed[: len(units)])):
        raise ConfigError("data.time must name a date and a time, or year, month, day, hour… with none left out.")
    parts = dict(zip(units, rest, strict=True))
    start = _one_column(dated[0], usual) if dated else _from_parts(parts, usual)
    wall, known, offset = start.wall, start.known, start.offset
    for unit in parts.keys() & _CLOCK_UNITS.keys():
        clock = _clock(parts[unit], unit)
        wall, known, offset = wall + clock.wall, known & clock.known, offset if clock.offset is None else clock.offset
    return Times(wall, known, True, offset, start.order)


def _unit_of(column: Column) -> str:
    key = name_key(column.name)
    if _QUARTER.fullmatch(key) and not column.table.legacy:
        return "month"
    return next((unit for unit, short in _UNITS.items() if re.fullmatch(f"{unit}s?|{short}", key)), "")


def _are_serials(numbers: np.ndarray) -> bool:
    """Whether these could be a spreadsheet's days, from 1927 to 2091."""
    present = numbers[~np.isnan(numbers)]
    return bool(len(present) and present.min() > 10_000 and present.max() < 70_000)


def are_packed(column: Column) -> bool:
    """Whether all cells are like 20200131."""
    text = column.plain().filter(~column.spelled_as_missing(NO_NUMBER))
    if not pc.all(pc.match_substring_regex(text, f"^{_FORMS[-1]}$")).as_py():
        return False
    fields = _fields(text, _FORMS[-1:])
    return bool((_days(fields)[1] & _time_of_day(fields)[1]).all())


def _one_column(column: Column, usual: DateStyle) -> Times:
    if holds_dates(column, None, expected=True) or are_packed(column):
        return _dates(column, usual)
    numbers = read_numbers(column)
    if not numbers.is_numeric():
        return _clock(column, "hour") if holds_times_of_day(column) else _dates(column, usual)
    column.refuse(numbers.bad, "is not a number, as the other times are. Correct it, or add it to data.missing.")
    known, values = ~np.isnan(numbers.values), np.nan_to_num(numbers.values)
    if holds_dates(column, numbers.values):
        return Times(np.round((values - _SPREADSHEET_1970) * 86_400).astype(np.int64) * SECOND, known)
    return Times(values, known, are_dates=False)


def _dates(column: Column, usual: DateStyle) -> Times:
    is_missing = column.spelled_as_missing(NO_NUMBER)
    fields = _fields(pc.utf8_lower(column.plain()), _FORMS)
    clock, is_clock, offset = _time_of_day(fields)
    days, is_date = (values[column.codes] for values in _days(fields))
    order = None
    if "first" in fields:
        told = column.table.options.date_order
        readings = {order: _days(_in_order(fields, order)) for order in ([told] if told else _ORDERS)}
        order = settle_order(column, fields, readings, days, is_date, usual.get("date_order"))
    known = ~is_missing[column.codes]
    column.refuse(known & ~(is_date & is_clock[column.codes]), f"is not a date. {_EXAMPLE}")
    days = in_one_century(days, known & (fields["year"] < 100)[column.codes], usual.get("first_year"))
    return Times(days * DAY + clock[column.codes], known, True, None if offset is None else offset[column.codes], order)


def _fields(text: pa.Array, forms: Sequence[str]) -> dict[str, np.ndarray]:
    """The named groups of the first form that fits each text, as numbers; -1 where there is none."""
    fields: dict[str, np.ndarray] = {}
    left = np.arange(len(text))
    for form in forms:
        found = pc.extract_regex(text.take(left), f"^{form}$")
        fits = flags(found.is_valid())
        if fits.any():
            for group, words in zip(found.type, found.filter(fits).flatten(), strict=True):
                encoded = words.dictionary_encode()
                values = np.array([_meaning(group.name, word) for word in encoded.dictionary.to_pylist()])
                if (values >= 0).any():
                    field = fields.setdefault(group.name, np.full(len(text), -1, np.int32))
                    field[left[fits]] = values[encoded.indices.to_numpy()]
        left = left[~fits]
    return {"year": np.full(len(text), -1, np.int32)} | fields


def _meaning(group: str, word: str) -> int:
    if not word:
        return -1
    if group == "fraction":
        return int(word[:6].ljust(6, "0"))
    if group == "mark":
        return int(word == ".")
    if word in _MONTHS:
        return _MONTHS.index(word) + 1
    return int(word) if word.isdigit() else int(word in ("pm", "-"))


def _days(fields: dict[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Days since 1970, and whether the calendar has them."""
    year = fields["year"].astype(np.int64)
    absent = np.full(len(year), -1)
    month, day, quarter = (fields.get(name, absent) for name in ("month", "day", "quarter"))
    month, day = np.where(quarter > 0, 3 * quarter - 2, month), np.where(day < 0, 1, day)
    full_year = np.where(year >= 100, year, np.where(year < 69, year + 2000, year + 1900))
    months = ((full_year - 1970) * 12 + month - 1).astype("M8[M]")
    days = months.astype("M8[D]") + (day - 1).astype("m8[D]")
    return days.astype(np.int64), (year >= 0) & (month >= 1) & (month <= 12) & (days.astype("M8[M]") == months)


def _time_of_day(fields: dict[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Microseconds since midnight, whether a clock can show them, and the offset from UTC."""

    def value(name: str) -> np.ndarray:
        return fields.get(name, np.zeros_like(fields["year"])).clip(min=0).astype(np.int64)

    hour, minute, second = value("hour"), value("minute"), value("second")
    valid = (hour <= 24) & (minute < 60) & (second <= 60)
    if "half" in fields:
        hour = np.where(fields["half"] < 0, hour, hour % 12 + 12 * fields["half"])
    offset = None
    if "zone" in fields or "sign" in fields:
        offset = (value("zone_hour") * 60 + value("zone_minute")) * 60 * SECOND * (1 - 2 * value("sign"))
    return ((hour * 60 + minute) * 60 + second) * SECOND + value("fraction"), valid, offset


def _clock(column: Column, unit: str) -> Times:
    """A column of times of day, or a count of `unit`."""
    numbers = read_numbers(column)
    known, values = ~np.isnan(numbers.values), np.nan_to_num(numbers.values)
    seconds, most = _CLOCK_UNITS[unit]
    is_whole = (values % 1 == 0).all()
    if numbers.is_numeric() and not numbers.unit and (is_whole or unit == "second" or values.max() < 1):
        if unit == "hour" and is_whole and np.median(values) >= 100:  # 1830 for 18:30.
            values = np.where(values % 100 < 60, values // 100 + values % 100 / 60, -1)
        elif unit == "hour" and not is_whole:  # A spreadsheet's fraction of a day.
            values = np.round(values * 86_400) / 3600
        column.refuse(numbers.bad | (values < 0) | (values > most), f"is no {unit} from 0 to {most}.")
        return Times(np.round(values * seconds * SECOND).astype(np.int64), known)
    fields = _fields(pc.utf8_lower(column.plain()), [f"(?:1899-12-3. |1900-01-01 )?{_CLOCK}"])
    clock, valid, offset = _time_of_day(fields)
    known = ~column.spelled_as_missing(NO_NUMBER)[column.codes]
    valid = valid & (fields.get("hour", fields["year"]) >= 0)
    column.refuse(known & ~valid[column.codes], "is not a time of day. Write it like 18:30 or 18:30:00.")
    return Times(clock[column.codes], known, True, None if offset is None else offset[column.codes])


def _from_parts(parts: dict[str, Column], usual: DateStyle) -> Times:
    fields, known = {}, np.ones(len(parts["year"].codes), bool)
    for unit, most in (("year", 9999), ("month", 12), ("day", 31)):
        if column := parts.get(unit):
            numbers = read_numbers(column)
            values, bad = numbers.values, numbers.bad
            if unit == "month" and (quarters := _quarters(column)) is not None:
                values, bad = 3 * quarters - 2, np.zeros_like(bad)
            elif unit == "month" and bad.any():
                named = _fields(pc.utf8_lower(column.plain()), [_MONTH]).get("month", np.full(len(values), -1))
                values, bad = np.where(bad, named[column.codes], values), np.zeros_like(bad)
            known &= ~np.isnan(values)
            values = np.nan_to_num(values, nan=1)
            column.refuse(bad | (values % 1 != 0) | (values < (unit != "year")) | (values > most), f"is no {unit}.")
            fields[unit] = values.astype(np.int64)
    days, valid = _days({"month": np.ones_like(fields["year"])} | fields)
    parts.get("day", parts["year"]).refuse(known & ~valid, "is no day of that month.")
    return Times(in_one_century(days, known & (fields["year"] < 100), usual.get("first_year")) * DAY, known)


def _quarters(column: Column) -> np.ndarray | None:
    """From 1 to 4, if the column's name and all its cells say that it holds quarters."""
    if column.table.legacy or not _QUARTER.fullmatch(name_key(column.name)):
        return None
    found = _fields(pc.utf8_lower(column.plain()), [r"[q0]?(?P<quarter>[1-4])(?:\.0)?"]).get("quarter")
    is_missing = column.spelled_as_missing(NO_NUMBER)
    if found is None or not ((found > 0) | is_missing).all():
        return None
    return np.where(is_missing, np.nan, found)[column.codes]  # type: ignore[no-any-return]

"""Rows put in order of series and time, and cut into stretches without a gap."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from exptrain.data.tabular.cells import Table
from exptrain.data.tabular.roles import read_groups, rows_with
from exptrain.data.tabular.times import DAY, SECOND, Times, are_packed, holds_dates, read_times
from exptrain.errors import ConfigError
from exptrain.system.wording import counted

_JITTER = 0.25
"""By how much of a step two rows may be early or late, and still follow each other."""
_LONGEST_CLOSURE, _MOST_HOLIDAYS = 6, 0.1
"""In working days, and as a share of them. Chinese markets close for six at the new year."""
_MONTH = 30.436875 * DAY
_SPANS = (("week", 7 * DAY), ("day", DAY), ("hour", 3600 * SECOND), ("minute", 60 * SECOND), ("second", SECOND))


@dataclass(frozen=True)
class Step:
    unit: str
    """`microsecond`, `month`, `business_day`, `trading_day` where holidays are skipped too, or a plain `number`."""
    size: float

    @classmethod
    def found_in(cls, times: Times, same_series: np.ndarray) -> "Step":
        """The median distance between neighbouring rows."""
        distances = np.diff(times.instants)[same_series]
        distances = distances[distances > 0]
        size = float(np.quantile(distances, 0.5, method="lower")) if len(distances) else 1.0
        if not times.are_dates:
            return cls("number", size)
        months = round(size / _MONTH)
        if months and abs(size - months * _MONTH) < 3 * DAY and _keeps_to_months(times.wall, same_series, months):
            return cls("month", months)
        if size == DAY and np.is_busday(_days(times.wall)).all() and (distances > 2.5 * DAY).any():
            skipped = cls("business_day", 1).between(times)[same_series] - 1
            holidays = skipped[(skipped > 0) & (skipped <= _LONGEST_CLOSURE)].sum()
            return cls("trading_day" if 0 < holidays <= max(_MOST_HOLIDAYS * len(skipped), 2) else "business_day", 1)
        return cls("microsecond", size)

    def between(self, times: Times) -> np.ndarray:
        """How many steps each row lies after the one before it."""
        if self.unit == "month":
            return np.diff(_months(times.wall).astype(np.int64)) / self.size
        if self.unit == "trading_day":
            working_days = Step("business_day", 1).between(times)
            return np.where(working_days <= 1 + _LONGEST_CLOSURE, np.sign(working_days), working_days)
        if self.unit == "business_day":
            days = _days(times.wall)
            return np.busday_count(days[:-1], days[1:]) * (np.is_busday(days[:-1]) & np.is_busday(days[1:]))  # type: ignore[no-any-return]
        return np.diff(times.instants) / self.size

    def after(self, wall: np.ndarray, steps: np.ndarray, *, month_ends: bool) -> np.ndarray:
        if self.unit == "number":
            return wall + steps * self.size  # type: ignore[no-any-return]
        if self.unit == "microsecond":
            return wall + steps * int(self.size)  # type: ignore[no-any-return]
        if self.unit in ("business_day", "trading_day"):
            days = np.busday_offset(_days(wall), steps, roll="backward")
        else:
            months = _months(wall) + np.asarray(steps * int(self.size)).astype("m8[M]")
            last = (months + np.timedelta64(1, "M")).astype("M8[D]") - np.timedelta64(1, "D")
            days = last if month_ends else np.minimum(months.astype("M8[D]") + (_days(wall) - _months(wall)), last)
        return days.astype(np.int64) * DAY + wall % DAY  # type: ignore[no-any-return]

    def __str__(self) -> str:
        if self.unit == "number":
            return f"{self.size:g}"
        if self.unit != "microsecond":
            return counted(int(self.size), self.unit.replace("_", " "))
        name, span = next((pair for pair in _SPANS if self.size % pair[1] == 0), ("", 0))
        return counted(int(self.size // span), name) if span else f"{self.size / SECOND:g} seconds"


class Series:
    """All arrays are sorted by series and time. `rows` holds each one's row in the table."""

    def __init__(
        self, table: Table, time: list[str], group: list[str], *, by_row: bool, saved: dict[str, Any] | None = None
    ) -> None:
        self.names, of_row = read_groups(table, group)
        if time:
            times = read_times([table.column(name, "data.time") for name in time], saved)
        else:
            _refuse_newest_first(table, of_row)
            times = Times(_count_within(of_row), np.ones(len(table), bool), are_dates=False)
        kept, self.notes = rows_with(table, {"time": times.known, " or ".join(group): of_row >= 0})
        self.without_time = int((~times.known).sum())
        self.rows = kept[np.lexsort((times.instants[kept], of_row[kept]))]
        self.of_row, self.times = of_row[self.rows], times.take(self.rows)
        same_series = np.diff(self.of_row) == 0
        self.starts = np.flatnonzero(np.r_[True, ~same_series])
        self.lengths = np.diff(np.r_[self.starts, len(self.rows)])
        if not by_row:
            self._refuse_repeats(table, same_series, has_groups=bool(group))
        self.step = Step(**saved["step"]) if saved else Step.found_in(self.times, same_series)
        if (self.step.unit == "number") == self.times.are_dates:
            raise ConfigError(f"{table.place(0)}: the times are dates in only one of this file and the training data.")
        follows = same_series if by_row else same_series & (abs(self.step.between(self.times) - 1) <= _JITTER)
        self.run_starts = np.maximum.accumulate(np.where(np.r_[False, follows], 0, np.arange(len(self.rows))))
        """For each row, the first row of the stretch without gaps that it lies in."""
        self._describe(table, same_series & ~follows, has_time=bool(time), by_row=by_row)

    def __len__(self) -> int:
        return len(self.rows)

    def saved(self) -> dict[str, Any]:
        return {"step": vars(self.step), **self.times.style()}

    def times_at(self, last: np.ndarray, steps: np.ndarray) -> Any:
        """The times some `steps` after the rows `last`: the file's own, as far as its stretch reaches."""
        import pandas as pd

        own = np.minimum(last + steps, self.run_starts.searchsorted(self.run_starts[last], "right") - 1)
        times, beyond = self.times.take(own), last + steps - own
        month_ends = self.step.unit == "month" and (_months(self.times.wall + DAY) != _months(self.times.wall)).all()
        wall = np.where(beyond > 0, self.step.after(times.wall, beyond, month_ends=month_ends), times.wall)
        if not times.are_dates:
            return wall.astype(np.int64) if (wall % 1 == 0).all() else wall
        if times.offset is None:
            return wall.astype("M8[us]")
        # As text, because a workbook cannot hold a time zone.
        return pd.array(np.datetime_as_string((wall - times.offset).astype("M8[us]"), "auto", "UTC"))

    def _refuse_repeats(self, table: Table, same_series: np.ndarray, *, has_groups: bool) -> None:
        repeats = same_series & (np.diff(self.times.instants) == 0)
        if repeats.any():
            first, second = self.rows[int(repeats.argmax()) :][:2]
            advice = "" if has_groups else "If the file holds several series, name their column in data.group. "
            raise ConfigError(
                f"{table.place(second)} has the same time as row {table.row_numbers[first]}"
                f"{f', and {repeats.sum() - 1:,} more rows repeat a time' if repeats.sum() > 1 else ''}. {advice}"
                "If the time of day has a column of its own, add it to data.time. "
                "To take each row as one step, set data.step=row."
            )

    def _describe(self, table: Table, gaps: np.ndarray, *, has_time: bool, by_row: bool) -> None:
        step = f"steps of {self.step}" if has_time and not by_row else "each row one step"
        order = "" if has_time else ", in the file's order since data.time is not set"
        self.notes.append(f"{counted(len(self), 'row')} in {len(self.starts):,} series, {step}{order}.")
        if self.step.unit == "trading_day" and not by_row:
            self.notes.append(
                f"Up to {_LONGEST_CLOSURE} weekdays without a row are taken for holidays, and are no gap."
            )
        if gaps.any():
            self.notes.append(
                f"{counted(int(gaps.sum()), 'gap')} in time, which no window spans; the first is before "
                f"{table.place(self.rows[gaps.argmax() + 1])}. data.step=row takes each row as one step."
            )


def _refuse_newest_first(table: Table, of_row: np.ndarray) -> None:
    order = of_row.argsort(kind="stable")
    for name in table.names:
        try:
            column = table.column(name)
            if not (holds_dates(column, None) or are_packed(column)):
                continue
            times = read_times([column])
        except ConfigError:  # Nothing depends on this column, so it need not be readable.
            continue
        rows = order[times.known[order]]
        steps = np.diff(times.instants[rows])[np.diff(of_row[rows]) == 0]
        if (steps < 0).sum() > 9 * (steps > 0).sum():
            raise ConfigError(
                f"{table.place(rows[0])}: the dates in {name} run from new to old, so the series would be read "
                f"backwards. Train with data.time={name}, or put the oldest row first."
            )


def _count_within(of_row: np.ndarray) -> np.ndarray:
    order = of_row.argsort(kind="stable")
    counts = np.empty(len(order))
    counts[order] = np.arange(1, len(order) + 1) - of_row[order].searchsorted(of_row[order])
    return counts


def _days(wall: np.ndarray) -> np.ndarray:
    return (wall // DAY).astype("M8[D]")


def _months(wall: np.ndarray) -> np.ndarray:
    return _days(wall).astype("M8[M]")


def _keeps_to_months(wall: np.ndarray, same_series: np.ndarray, months: int) -> bool:
    """Steps of 28 or 30 days are all alike, and drift through the months. Calendar months do not."""
    distances = np.diff(wall)[same_series]
    is_fixed = len(distances) > 2 and np.ptp(distances) == 0 and months < 12
    return not is_fixed and bool((np.diff(_months(wall).astype(np.int64))[same_series] > 0).all())

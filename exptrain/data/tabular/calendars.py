"""Resolving ambiguous dates such as 01/02/03: the order of day, month and year, and the century."""

import numpy as np

from exptrain.data.tabular.cells import Column

Readings = dict[str, tuple[np.ndarray, np.ndarray]]
"""For each order, each spelling's day since 1970 and whether the calendar has it."""

_LONG_WEEKEND = 5


def settle_order(
    column: Column,
    fields: dict[str, np.ndarray],
    readings: Readings,
    days: np.ndarray,
    is_date: np.ndarray,
    usual: str | None,
) -> str | None:
    """Fills in `days` and `is_date` for cells like 01/02/2020, file by file, and returns the order that they share."""
    rows = np.flatnonzero((fields["first"] >= 0)[column.codes])
    files = np.split(rows, np.flatnonzero(np.diff(column.table.file_of_row[rows])) + 1)
    candidates = [_likeliest(readings, column.codes[rows], usual) for rows in files]
    proven = {orders[0] for orders in candidates if len(orders) == 1}
    common = next(iter(proven)) if len(proven) == 1 else None if proven else usual
    for rows, orders in zip(files, candidates, strict=True):
        codes, order = column.codes[rows], orders[0]
        # Dates with points never have the month first, and seldom the year.
        has_points = (fields["mark"][codes] == 1).all()
        if common in orders and not (has_points and common == "mdy"):
            order = common
        elif not has_points:
            first, valid = (values[codes] for values in readings[order])
            differs = valid & np.any([readings[other][0][codes] != first for other in orders], axis=0)
            if differs.any():
                keys = " or ".join(f"data.date_order={other}" for other in orders)
                problem = f"can be read in several orders, and no other row settles it. Set {keys}."
                raise column.error(int(rows[differs.argmax()]), problem)
        days[rows], is_date[rows] = (values[codes] for values in readings[order])
    return common


def _likeliest(readings: Readings, codes: np.ndarray, usual: str | None) -> list[str]:
    fits = {order: int(valid[codes].sum()) for order, (_, valid) in readings.items()}
    best = max(fits.values())
    orders = [order for order, fit in fits.items() if fit == best]
    if orders == ["ymd"]:  # One slip, such as 31/02/20, does not prove that the year comes first.
        orders = [order for order, fit in fits.items() if fit >= 0.9 * best]
    if "ymd" not in orders or usual in orders:
        return orders
    regular = [order for order in orders if _are_regular(readings[order][0][codes][readings[order][1][codes]])]
    return regular if len(regular) == 1 else orders


def in_one_century(days: np.ndarray, is_short: np.ndarray, first_year: int | None) -> np.ndarray:
    """Moves the dates whose year `is_short` into the 100 years from `first_year`, or else close together."""
    if not is_short.any():
        return days
    years, months = _years(days), days.astype("M8[D]").astype("M8[M]")
    if first_year is None:
        present = np.unique(years[is_short])
        after_gap = int(np.diff(present, prepend=present[-1] - 100).argmax())
        first_year = int(present[after_gap])
        if after_gap and first_year >= 2000:
            first_year -= 100
    shift = np.where(is_short, first_year + (years - first_year) % 100 - years, 0)
    moved = (months + 12 * shift).astype("M8[D]") - months.astype("M8[D]")
    return days + moved.astype(np.int64)  # type: ignore[no-any-return]


def century_around(days: np.ndarray) -> int | None:
    """The first of the 100 years in which later files' dates are looked for."""
    if not len(days):
        return None
    first, last = _years(np.array([days.min(), days.max()])).tolist()
    return int((first + last + 1) // 2 - 50 if last - first < 100 else last - 79)


def _are_regular(days: np.ndarray) -> bool:
    """Whether the different days follow each other evenly, as days, working days, weeks or months do."""
    steps = np.diff(np.unique(in_one_century(days, np.ones(len(days), bool), None)))
    if len(steps) < 2:
        return False
    return bool(steps.max() <= (_LONG_WEEKEND if steps.min() == 1 else 1.25 * steps.min()))


def _years(days: np.ndarray) -> np.ndarray:
    return days.astype("M8[D]").astype("M8[Y]").astype(np.int64) + 1970

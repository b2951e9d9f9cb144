"""What a run shows of each column before it trains, so that a misreading is seen at once."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from exptrain.data.tabular.cells import Table
from exptrain.data.tabular.kinds import Parsed, parse
from exptrain.data.tabular.times import DAY, Times

ColumnReport = dict[str, Any]

_LONGEST_EXAMPLE = 200
_ORDER = ("target", "time", "group", "input", "left out", "unused")


def described(parsed: Parsed, role: str) -> ColumnReport:
    is_present = parsed.is_present
    row = int(is_present.argmax())
    value, kind = parsed.values[row], parsed.kind + f" in {parsed.unit}" * bool(parsed.unit)
    if parsed.texts:
        kind = f"category of {len(parsed.texts.keys):,}"
    if not is_present[row]:
        read = None
    elif parsed.texts:
        read = parsed.texts.labels[value][:_LONGEST_EXAMPLE]
    elif parsed.spelled:
        read = parsed.spelled[value]
    else:
        read = _as_date(round(value * DAY, -3)) if parsed.kind == "date" else f"{value:.15g}"
    return _report(parsed.column.name, role, kind, parsed.column.cell(row), read, int((~is_present).sum()))


def described_times(table: Table, names: Sequence[str], times: Times, row: int, missing: int) -> list[ColumnReport]:
    """`times` starts with the time of the table's `row`."""
    kind, read = ("date", _as_date(times.wall[0])) if times.are_dates else ("number", f"{times.wall[0]:.15g}")
    return [_report(name, "time", kind, table.column(name).cell(row), read, missing) for name in names]


def whole_report(table: Table, groups: Sequence[str], found: Iterable[ColumnReport]) -> list[ColumnReport]:
    """All the table's columns, by role. One that has two roles, as a series' target does, is listed once."""
    by_name: dict[str, ColumnReport] = {}
    for one in (*found, *(described(parse(table.column(name), "category"), "group") for name in groups)):
        first = by_name.setdefault(one["name"], one)
        first["role"] += f", {one['role']}" * (first is not one)
    unused = [_report(name, "unused", None, None, None, None) for name in table.names if name not in by_name]
    places = {name: place for place, name in enumerate(table.names)}
    return sorted(
        [*by_name.values(), *unused],
        key=lambda one: (_ORDER.index(one["role"].partition(",")[0]), places.get(one["name"], 0)),
    )


def _report(
    name: str, role: str, kind: str | None, raw: str | None, read: str | None, missing: int | None
) -> ColumnReport:
    raw = raw and raw[:_LONGEST_EXAMPLE]
    return {"name": name, "role": role, "kind": kind, "raw": raw, "read": read, "missing": missing}


def _as_date(microseconds: float) -> str:
    """A time of day alone lies in the first day of 1970."""
    text = str(np.datetime_as_string(np.datetime64(int(microseconds), "us"), "auto"))
    return text.removeprefix("1970-01-01T").replace("T", " ")

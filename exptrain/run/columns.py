"""The lines that show how a table's columns were read."""

from typing import Any

from rich.cells import cell_len, set_cell_size

_WIDEST = {"name": 28, "role": 16, "kind": 20, "raw": 22, "read": 22, "missing": 12}
_MOST_SHOWN, _MOST_OF_A_SORT = 24, 4


def column_lines(columns: list[dict[str, Any]]) -> list[str]:
    """A wide table shows the first few of each role and kind, so that an odd column stands out."""
    shown = columns
    if len(columns) > _MOST_SHOWN:
        sorts: dict[Any, list[dict[str, Any]]] = {}
        for one in columns:
            sorts.setdefault((one["role"], str(one["kind"]).split()[0], bool(one["missing"])), []).append(one)
        shown = [one for some in sorts.values() for one in some[:_MOST_OF_A_SORT]][:_MOST_SHOWN]
    rows = [list(_WIDEST), *([_cell(one[field], widest) for field, widest in _WIDEST.items()] for one in shown)]
    widths = [max(map(cell_len, cells)) for cells in zip(*rows, strict=True)]
    lines = ["  ".join(map(set_cell_size, cells, widths)).rstrip() for cells in rows]
    more = [f"and {len(columns) - len(shown):,} more, which a run lists in columns.json"] * (len(shown) < len(columns))
    return lines + more if columns else []


def _cell(value: Any, widest: int) -> str:
    text = "" if value is None else f"{value:,}" if isinstance(value, int) else value
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    return text if cell_len(text) <= widest else set_cell_size(text, widest - 1) + "…"

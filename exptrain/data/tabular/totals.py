"""Tells a last row of totals from a real row that holds a word such as Average."""

import re
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

_AROUND_NUMBER = r"^[^\d(.,\-−]+|[^\d]+$|[ '’\x{a0}\x{202f}]"
_PLAIN = r"^-?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"


def sums_up(columns: Sequence[pa.ChunkedArray]) -> bool:
    """Whether the last cells are empty, or most of their numbers are sums or means. The others may be ratios."""
    filled = [cells for cells in columns if cells[-1].as_py().strip(" -–—")]
    if not filled:
        return bool(columns)
    verdicts = [{_is_sum_or_mean(cells, thousands) for thousands in ",."} - {None} for cells in filled]
    return 2 * sum(True in verdict for verdict in verdicts) > sum(map(bool, verdicts))


def _is_sum_or_mean(cells: pa.ChunkedArray, thousands: str) -> bool | None:
    """None where the column cannot tell: it ends in no number, or is constant."""
    text = pc.replace_substring(pc.replace_substring_regex(cells, _AROUND_NUMBER, ""), thousands, "")
    text = pc.replace_substring_regex(pc.replace_substring(text, ",", "."), r"^[(\-−]\p{Sc}?", "-")
    last = text[-1].as_py()
    if not re.fullmatch(_PLAIN, last, re.ASCII):
        return None
    numbers = text.filter(pc.match_substring_regex(text, _PLAIN)).cast(pa.float64()).to_numpy()
    above, value = numbers[:-1], numbers[-1]
    if (above == value).all():
        return None
    rounding = min(0.5 * 0.1 ** len(last.partition(".")[2]), 0.02 * abs(value))
    return bool(min(abs(above.sum() - value), abs(above.mean() - value)) <= max(rounding, 1e-4 * abs(value), 1e-9))

"""Checks a table's columns against its targets, and its parts against each other."""

from collections.abc import Iterator, Sequence

import numpy as np

from exptrain.data import checks
from exptrain.data.checks import ByPart
from exptrain.data.tabular.kinds import Parsed
from exptrain.data.tabular.targets import TargetEncoder
from exptrain.system.wording import listed

_MOST_COMPARED = 20_000


def check_parts(
    inputs: Sequence[Parsed], targets: Sequence[Parsed], encoder: TargetEncoder, rows: ByPart, *, in_time: bool
) -> Iterator[str]:
    """`in_time` says that later rows are held out, which may well be calmer than the earlier ones."""
    for index, entry in enumerate(encoder.entries):
        if "classes" in entry:
            codes = {part: encoder.encode(targets, some)[:, index] for part, some in rows.items()}
            yield from checks.unseen_classes(codes, entry["classes"], entry["name"])
    amounts = [*(targets if encoder.task == "regression" else ()), *inputs]
    numbers = {parsed.column.name: parsed.values for parsed in amounts if parsed.kind == "number"}
    some = {part: _thinned(own) for part, own in rows.items()}
    for part, name in checks.HELD_OUT.items():
        found = {
            column: checks.other_scale(values[some["train"]], values[some[part]], narrow_too=not in_time)
            for column, values in numbers.items()
        }
        if others := [f"{column} ({ranges})" for column, ranges in found.items() if ranges]:
            cause = "A trend or a change of units does this." if in_time else "Check the units."
            yield f"In the {name} part, these lie on another scale: {listed(others, 3)}. {cause}"
    if constant := [p.column.name for p in inputs if _is_constant(p.values[rows["train"]])]:
        yield f"Constant in the training part, so of no use as inputs: {listed(constant)}."


def check_leaks(inputs: Sequence[Parsed], targets: Sequence[Parsed], rows: ByPart) -> Iterator[str]:
    """For rows that are samples by themselves. A series' past is no leak."""
    training = _thinned(rows["train"])
    for target in targets:
        if copies := [parsed.column.name for parsed in inputs if _is_copy(parsed, target, training)]:
            yield (
                f"These inputs are copies of the target {target.column.name}, so the metrics will be too good: "
                f"{listed(copies)}. Name the other columns in data.inputs."
            )
    hashes = np.zeros(len(targets[0].values), np.uint64)
    for parsed in (*inputs, *targets):
        hashes = checks.mixed_in(hashes, parsed.values)
    yield from checks.repeated_rows({part: hashes[some] for part, some in rows.items()})


def _is_copy(parsed: Parsed, target: Parsed, rows: np.ndarray) -> bool:
    pair = [one.values[rows] for one in (parsed, target)]
    is_known = np.all(
        [values >= 0 if one.texts else ~np.isnan(values) for one, values in zip((parsed, target), pair, strict=True)], 0
    )
    return checks.is_copy(pair[0][is_known], pair[1][is_known])


def _is_constant(values: np.ndarray) -> bool:
    return bool((values == values[0]).all())


def _thinned(rows: np.ndarray) -> np.ndarray:
    return rows[:: len(rows) // _MOST_COMPARED + 1]

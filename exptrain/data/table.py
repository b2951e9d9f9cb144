"""Tables in which each row is one sample."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from exptrain.data.base import Batched, Data, Fitted, Groups
from exptrain.data.queries import Queries
from exptrain.data.sheets import check_table_name
from exptrain.data.split import Splitter
from exptrain.data.tabular import predictions as answers
from exptrain.data.tabular.cells import Table
from exptrain.data.tabular.files import find_files
from exptrain.data.tabular.inputs import Fitter, Inputs, Parsed, decimal_mark, listed, parse_as
from exptrain.data.tabular.options import DateOrder, Decimal, Header, MostCategories, Names, Reading, Separator, counted
from exptrain.data.tabular.parts import OwnParts
from exptrain.data.tabular.roles import Roles, read_groups, rows_with
from exptrain.data.tabular.targets import Targets, choose_task, is_present
from exptrain.data.tabular.times import Times, read_times
from exptrain.errors import ConfigError


class Rows(Batched):
    def __init__(self, inputs: Inputs, targets: Tensor) -> None:
        self.inputs, self.targets = inputs, targets

    def __len__(self) -> int:
        return len(self.targets)

    def batch(self, rows: Tensor) -> tuple[Tensor, ...]:
        return self.inputs.take(rows), self.targets.index_select(0, rows)


def read(
    split: Splitter,
    path: str,
    targets: Names = None,
    inputs: Names = None,
    time: Names = None,
    group: Names = None,
    categorical: Names = None,
    max_categories: MostCategories = 100,
    missing: Names = None,
    separator: Separator = None,
    decimal: Decimal = None,
    date_order: DateOrder = None,
    encoding: str | None = None,
    header: Header = None,
    sheet: str | None = None,
    source: str | None = None,
    *,
    task: str = "auto",
    fitted: Fitted | None = None,
    dtype: torch.dtype = torch.float32,
) -> Data:
    reading = Reading(missing, separator, decimal, date_order, encoding, header, sheet)
    roles = Roles.of(inputs, targets, time, group, categorical)
    own, saved = OwnParts(find_files(path, source=source)), fitted.preprocessing if fitted else {}
    table = Table(own.paths, roles.named(), reading, saved.get("decimal"))
    roles = _checked(roles.as_spelled_in(table), table)
    if fitted:
        outcomes = [parse_as(table, entry) for entry in saved["targets"]]
    else:
        outcomes = list(roles.parse(table, roles.targets, "data.targets"))
        task = choose_task(task, outcomes, whole_numbers_are_classes=True)

    clocks = [table.column(name, "data.time") for name in roles.time]
    times = read_times(clocks, saved.get("time")) if clocks else None
    rows, found, notes = _usable_rows(table, roles, outcomes, times)
    groups = found if roles.group or (own.of_file == 0).sum() > 1 else None
    has_classes = task != "regression" and len(outcomes) == 1
    suggested = "chronological" if roles.time else "stratified" if has_classes else "random"
    cut = own.cut(split, table.file_of_row[rows], suggested, outcomes[0].values[rows] if has_classes else None, groups)
    if fitted:
        goal, columns = Targets(task, saved["targets"]), [parse_as(table, entry) for entry in saved["inputs"]]
    else:
        training = rows[cut.train.numpy()]
        goal, fitter = Targets.fit(task, outcomes, training), Fitter(training, max_categories, "the training mean")
        for parsed in roles.parse(table, roles.inputs or roles.others(table), "data.inputs"):
            (fitter.add if roles.inputs else fitter.offer)(parsed)
        columns, notes = fitter.parsed, [*notes, *fitter.notes(), goal.note()]
        saved = {
            "inputs": fitter.entries,
            "targets": goal.entries,
            "decimal": decimal_mark([*outcomes, *columns]),
            "time": times.style() if times else None,
            "identifiers": fitter.identifiers,
            "about": [*roles.time, *roles.group],
            "parts": answers.remember_parts(table, (rows[part.numpy()] for part in cut)),
        }
    encoded = Inputs(saved["inputs"], columns, rows, dtype)
    return Data(
        *cut.of(Rows(encoded, goal.as_tensor(goal.encode(outcomes, rows), dtype))),
        task=task,
        classes=goal.classes,
        groups=groups,
        sizes={"input_shape": [encoded.width], "output_shape": [goal.outputs]},
        preprocessing=saved,
        target_scale=goal.scale,
        notes=[f"Read {counted(len(table), 'row')}.", *table.notes, *own.notes, *notes, *encoded.notes],
    )


REQUEST_FORMAT = "exptrain.export.formats.Table"


def read_queries(
    source: str,
    output: Path,
    fitted: Fitted,
    time: Names = None,
    group: Names = None,
    missing: Names = None,
    separator: Separator = None,
    decimal: Decimal = None,
    date_order: DateOrder = None,
    encoding: str | None = None,
    header: Header = None,
    sheet: str | None = None,
    *,
    collate: bool = True,
) -> Queries:
    """One answer for each row, in the rows' order. The targets need not be there."""
    check_table_name(output)
    saved, reading = fitted.preprocessing, Reading(missing, separator, decimal, date_order, encoding, header, sheet)
    wanted = [entry["name"] for entry in saved["inputs"]]
    table = Table(find_files(source, "INPUT"), wanted, reading, saved.get("decimal"))
    columns = [parse_as(table, entry) for entry in saved["inputs"]]
    encoded = Inputs(saved["inputs"], columns, np.arange(len(table)), torch.float64)
    goal = Targets(fitted.task, saved["targets"])

    def write(given: Iterable[Tensor]) -> int:
        about: dict[str, Any] = {"row": table.row_numbers}
        if len(table.paths) > 1:
            about = {"file": answers.labelled(table.file_of_row, table.file_names())} | about
        for name in filter(table.has, [*saved["identifiers"], *(group or []), *(time or [])]):
            column = table.column(name)
            about[name] = answers.labelled(column.codes, column.spellings.to_pylist())
        if (parts := answers.recall_parts(table, saved["parts"])) is not None:
            about["part_" if "part" in about else "part"] = answers.labelled(parts, answers.PARTS)
        return answers.write_answers(about, goal.decode(answers.gathered(given, len(table), goal.outputs)), output)

    batches = answers.in_batches(encoded.take, len(table), encoded.width, collate=collate)
    gaps = [f"{p.column.name} ({count:,})" for p in columns if (count := int((~is_present(p)).sum()))]
    filled = [f"Missing values, treated as in training: {listed(gaps)}."] if gaps else []
    return Queries(batches, write, table.notes + filled + encoded.notes)


def _checked(roles: Roles, table: Table) -> Roles:
    if not roles.targets:
        raise ConfigError(f"Set data.targets to the column to predict. The columns are {listed(table.names)}.")
    for name in set(roles.inputs) & set(roles.targets):
        raise ConfigError(f"{name} is in both data.inputs and data.targets, so the model would see its answer.")
    return roles


def _usable_rows(
    table: Table, roles: Roles, outcomes: list[Parsed], times: Times | None
) -> tuple[np.ndarray, Groups, list[str]]:
    """In order of time, if there is one."""
    names, of_row = read_groups(table, roles.group)
    needs = {parsed.column.name: is_present(parsed) for parsed in outcomes}
    if roles.group:
        needs[" or ".join(roles.group)] = of_row >= 0
    if times:
        needs[" or ".join(roles.time)] = times.known
    rows, notes = rows_with(table, needs)
    if times:
        rows = rows[times.instants[rows].argsort(kind="stable")]
    return rows, Groups(names, torch.from_numpy(of_row[rows])), notes

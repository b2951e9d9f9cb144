"""Tables in which each row is one sample."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from exptrain.data.base import RULES, Batched, Data, Fitted, Groups, is_legacy
from exptrain.data.prediction_table import check_output
from exptrain.data.queries import Queries
from exptrain.data.split import Splitter
from exptrain.data.tabular import predictions
from exptrain.data.tabular.cells import Table
from exptrain.data.tabular.checks import check_leaks, check_parts
from exptrain.data.tabular.files import find_tables
from exptrain.data.tabular.inputs import InputFitter, Inputs
from exptrain.data.tabular.kinds import Parsed, as_labels, decimal_mark, parse_saved
from exptrain.data.tabular.options import FileOptions, MostCategories, Names, takes_file_options
from exptrain.data.tabular.part_files import PartFiles
from exptrain.data.tabular.report import described, described_times, whole_report
from exptrain.data.tabular.roles import Roles, read_groups, rows_with
from exptrain.data.tabular.targets import TargetEncoder, choose_task
from exptrain.data.tabular.times import Times, read_times
from exptrain.errors import ConfigError
from exptrain.system.wording import counted, listed

REQUEST_FORMAT = "exptrain.export.formats.Table"
RESUMES_AS_FITTED = True


class TableRows(Batched):
    fingerprinted = ("inputs", "targets")

    def __init__(self, inputs: Inputs, targets: Tensor) -> None:
        self.inputs, self.targets = inputs, targets

    def __len__(self) -> int:
        return len(self.targets)

    def batch(self, rows: Tensor) -> tuple[Tensor, ...]:
        return self.inputs.take(rows), self.targets.index_select(0, rows)

    def held_targets(self) -> Tensor:
        return self.targets


@takes_file_options
def read(
    split: Splitter,
    path: str,
    targets: Names = None,
    inputs: Names = None,
    time: Names = None,
    group: Names = None,
    categorical: Names = None,
    max_categories: MostCategories = 100,
    source: str | None = None,
    *,
    numeric: Names = None,
    task: str = "auto",
    fitted: Fitted | None = None,
    dtype: torch.dtype = torch.float32,
    **file_options: Any,
) -> Data:
    roles, saved = Roles.of(inputs, targets, time, group, categorical, numeric), fitted.preprocessing if fitted else {}
    own = PartFiles(find_tables(path, source=source, legacy=is_legacy(saved)), legacy=is_legacy(saved))
    table = Table(own.paths, roles.named(), FileOptions(**file_options), saved)
    if roles.targets:
        own.leave_out_unlabelled(table, roles.targets)
    roles = roles.as_spelled_in(table)
    if not roles.targets:
        raise ConfigError(f"Set data.targets to the column to predict. The columns are {listed(table.names)}.")
    for name in set(roles.inputs) & set(roles.targets):
        raise ConfigError(f"{name} is in both data.inputs and data.targets, so the model would be given its target.")
    if fitted:
        to_predict = parse_saved(table, saved["targets"])
    else:
        to_predict = roles.parse_targets(table, task)
        task = choose_task(task, to_predict, whole_numbers_are_classes=True)
        to_predict = to_predict if task == "regression" else list(map(as_labels, to_predict))

    clocks = [table.column(name, "data.time") for name in roles.time]
    times = read_times(clocks, saved.get("time")) if clocks else None
    rows, found, notes = _usable_rows(table, roles, to_predict, times)
    groups = found if roles.group or len(own.files(table, "train")) > 1 else None
    labels = to_predict[0].values[rows] if task != "regression" and len(to_predict) == 1 else None
    cut = split.cut_missing_parts(own.rows_by_part(table, rows), labels, groups, timed=bool(roles.time))
    if fitted:
        encoder, columns, report = TargetEncoder(task, saved["targets"]), parse_saved(table, saved["inputs"]), []
    else:
        of_part = {part: rows[places.numpy()] for part, places in cut._asdict().items()}
        encoder = TargetEncoder.fit(task, to_predict, of_part["train"])
        fitter = InputFitter(of_part["train"], max_categories, "the training mean")
        for parsed in roles.parse_inputs(table):
            (fitter.add if roles.inputs else fitter.offer)(parsed)
        columns, notes = fitter.parsed, [*notes, *fitter.notes(), encoder.note()]
        notes += check_parts(columns, to_predict, encoder, of_part, in_time=split.kind == "chronological")
        notes += check_leaks(columns, to_predict, of_part)
        report = [described(parsed, "target") for parsed in to_predict]
        if times:
            report += described_times(table, roles.time, times.take(rows[:1]), rows[0], int((~times.known).sum()))
        report = whole_report(table, roles.group, report + fitter.report)
        saved = RULES | {
            "inputs": fitter.entries,
            "targets": encoder.entries,
            "decimal": decimal_mark([*to_predict, *columns]),
            "time": times.style() if times else None,
            "identifiers": fitter.identifiers,
            "about": [*roles.time, *roles.group],
            "parts": predictions.remember_parts(table, of_part.values()),
        }
    encoded = Inputs(saved["inputs"], columns, rows, dtype)
    return Data(
        *cut.of(TableRows(encoded, encoder.as_tensor(encoder.encode(to_predict, rows), dtype))),
        task=task,
        classes=encoder.classes,
        groups=groups,
        sizes={"input_shape": [encoded.width], "output_shape": [encoder.outputs]},
        preprocessing=saved,
        target_scale=encoder.scale,
        notes=[f"Read {counted(len(table), 'row')}.", *table.notes, *own.notes(table), *notes, *encoded.notes],
        columns=report,
    )


@takes_file_options
def read_queries(
    source: str,
    output: Path,
    fitted: Fitted,
    time: Names = None,
    group: Names = None,
    *,
    collate: bool = True,
    **file_options: Any,
) -> Queries:
    """One prediction for each row, in the rows' order. The targets need not be there."""
    check_output(output)
    saved = fitted.preprocessing
    wanted = [entry["name"] for entry in saved["inputs"]]
    table = Table(find_tables(source, "INPUT", legacy=is_legacy(saved)), wanted, FileOptions(**file_options), saved)
    columns = parse_saved(table, saved["inputs"])
    encoded = Inputs(saved["inputs"], columns, np.arange(len(table)), torch.float64)
    encoder = TargetEncoder(fitted.task, saved["targets"])

    def write(given: Iterable[Tensor]) -> int:
        about: dict[str, Any] = {"row": table.row_numbers}
        if len(table.paths) > 1:
            about = {"file": predictions.labelled(table.file_of_row, table.file_names())} | about
        for name in filter(table.has, [*saved["identifiers"], *(group or []), *(time or [])]):
            column = table.column(name)
            about[name] = predictions.labelled(column.codes, column.spellings.to_pylist())
        if (parts := predictions.recall_parts(table, saved["parts"])) is not None:
            about["part_" if "part" in about else "part"] = predictions.labelled(parts, predictions.PARTS)
        return predictions.write_predictions(
            about, encoder.decode(predictions.gathered(given, len(table), encoder.outputs)), output
        )

    batches = predictions.in_batches(encoded.take, len(table), encoded.width, collate=collate)
    gaps = [f"{p.column.name} ({count:,})" for p in columns if (count := int((~p.is_present).sum()))]
    filled = [f"Missing values, treated as in training: {listed(gaps)}."] if gaps else []
    return Queries(batches, write, table.notes + filled + encoded.notes)


def _usable_rows(
    table: Table, roles: Roles, to_predict: list[Parsed], times: Times | None
) -> tuple[np.ndarray, Groups, list[str]]:
    """In order of time, if there is one."""
    names, of_row = read_groups(table, roles.group)
    needs = {parsed.column.name: parsed.is_present for parsed in to_predict}
    if roles.group:
        needs[" or ".join(roles.group)] = of_row >= 0
    if times:
        needs[" or ".join(roles.time)] = times.known
    rows, notes = rows_with(table, needs)
    if times:
        rows = rows[times.instants[rows].argsort(kind="stable")]
    return rows, Groups(names, torch.from_numpy(of_row[rows])), notes

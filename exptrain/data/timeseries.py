"""Series in time, in which each sample is a window of steps and the steps that follow it."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from exptrain.config.settings import Count
from exptrain.data.base import RULES, Data, Fitted, Groups, is_legacy
from exptrain.data.prediction_table import check_output
from exptrain.data.queries import Queries
from exptrain.data.split import Cut, Splitter
from exptrain.data.tabular import predictions
from exptrain.data.tabular.cells import Table
from exptrain.data.tabular.checks import check_parts
from exptrain.data.tabular.files import find_tables
from exptrain.data.tabular.inputs import InputFitter, Inputs
from exptrain.data.tabular.kinds import Parsed, as_labels, decimal_mark, is_identifier, parse_saved
from exptrain.data.tabular.options import FileOptions, MostCategories, Names, takes_file_options
from exptrain.data.tabular.part_files import parts_named
from exptrain.data.tabular.report import described, described_times, whole_report
from exptrain.data.tabular.roles import Roles
from exptrain.data.tabular.series import Series
from exptrain.data.tabular.targets import TargetEncoder, choose_task
from exptrain.data.tabular.windows import Windows, find_windows, parts_of_rows, repeat_last_value, with_history
from exptrain.errors import ConfigError
from exptrain.system.wording import counted, listed

REQUEST_FORMAT = "exptrain.export.formats.TimeSeries"
RESUMES_AS_FITTED = True
Steps = Annotated[Count, Field(le=1_000_000)]
_MOST_FORECASTS = 200_000_000
_PART_NAMES = ("training", "validation", "test")


@takes_file_options
def read(
    split: Splitter,
    path: str,
    targets: Names = None,
    inputs: Names = None,
    time: Names = None,
    group: Names = None,
    window: Steps = 24,
    horizon: Steps = 1,
    step: Literal["auto", "row"] = "auto",
    forecasts: Literal["all", "last"] = "all",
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
    """`forecasts` is for `read_queries`."""
    roles = Roles.of(inputs, targets, time, group, categorical, numeric)
    saved = fitted.preprocessing if fitted else {}
    paths = find_tables(path, source=source, legacy=is_legacy(saved))
    table = Table(paths, roles.named(), FileOptions(**file_options), saved)
    roles = roles.as_spelled_in(table)
    series = Series(table, roles.time, roles.group, by_row=step == "row", saved=saved.get("time"))
    notes = table.notes + series.notes
    named = [file.name for file, part in zip(paths, parts_named(paths, legacy=False), strict=True) if part]
    if len(paths) > 1 and named:
        notes.append(f"Not held out, whatever the name says, since `split` cuts the series: {listed(named)}.")
    parts = parts_of_rows(series, split, window + horizon)
    if fitted:
        to_predict = parse_saved(table, saved["targets"])
    else:
        to_predict, others = _columns(table, roles, task)
        task = choose_task(task, to_predict, whole_numbers_are_classes=False)
        to_predict = to_predict if task == "regression" else list(map(as_labels, to_predict))

    has_targets = np.all([parsed.is_present for parsed in to_predict], axis=0)[series.rows]
    last, incomplete = find_windows(series, parts, has_targets, window, horizon)
    cut = [np.flatnonzero(parts[last + 1] == part) for part in range(3)]
    notes += _notes_on_windows(series, last, incomplete, window, horizon)
    for part in range(3) if split.needs_training_part else [2]:
        if not len(cut[part]) and (not len(last) or part == 0 or (parts == part).any()):
            size = f" of {count:,} rows" if (count := (parts == part).sum()) else ""
            raise ConfigError(
                f"The {_PART_NAMES[part]} part{size} holds no window, which takes {window + horizon:,} rows without "
                f"a gap. {' '.join(notes)} Lower data.window or data.horizon, or change split.val and split.test."
            )

    if fitted:
        encoder, columns, report = TargetEncoder(task, saved["targets"]), parse_saved(table, saved["inputs"]), []
    else:
        of_part = {name: series.rows[parts == part] for part, name in enumerate(Cut._fields)}
        encoder = TargetEncoder.fit(task, to_predict, of_part["train"])
        fitter = InputFitter(of_part["train"], max_categories, "the last known value")
        _fit_inputs(fitter, roles, to_predict, others)
        columns, notes = fitter.parsed, [*notes, *fitter.notes(), encoder.note()]
        notes += check_parts(columns, to_predict, encoder, of_part, in_time=True)
        report = [described(parsed, "target") for parsed in to_predict]
        report += described_times(table, roles.time, series.times, series.rows[0], series.without_time)
        report = whole_report(table, roles.group, report + fitter.report)
        saved = RULES | {
            "inputs": fitter.entries,
            "targets": encoder.entries,
            "decimal": decimal_mark([*to_predict, *others]),
            "time": series.saved(),
            "steps": [window, horizon],
            "about": [*roles.time, *roles.group],
            "parts": predictions.remember_parts(table, (series.rows[last[rows]] for rows in cut)),
        }
    _check_steps(saved, window, horizon)
    encoded = Inputs(saved["inputs"], columns, series.rows, dtype, series.run_starts)
    truth = encoder.encode(to_predict, series.rows)
    windows = Windows(encoded, encoder.as_tensor(truth, dtype), torch.from_numpy(last), window, horizon)
    has_groups = roles.group or len(series.names) > 1
    scored = last[cut[2] if len(cut[2]) else cut[1]]
    baseline = repeat_last_value(encoder, truth, series, scored, horizon) if len(scored) else None
    return Data(
        *Cut(*map(torch.from_numpy, cut)).of(windows),
        task=task,
        classes=encoder.classes,
        groups=Groups(series.names, torch.from_numpy(series.of_row[last])) if has_groups else None,
        sizes=_sizes(encoded, encoder, window, horizon),
        preprocessing=saved,
        target_scale=encoder.scale,
        baselines={"repeat_last_value": baseline} if baseline else {},
        notes=notes + encoded.notes,
        columns=report,
    )


@takes_file_options
def read_queries(
    source: str,
    output: Path,
    fitted: Fitted,
    time: Names = None,
    group: Names = None,
    window: Steps = 24,
    horizon: Steps = 1,
    step: Literal["auto", "row"] = "auto",
    forecasts: Literal["all", "last"] = "all",
    *,
    collate: bool = True,
    **file_options: Any,
) -> Queries:
    """A forecast from every whole window, or from each series' last. Each step ahead is one row of the output."""
    check_output(output)
    saved = fitted.preprocessing
    _check_steps(saved, window, horizon)
    time, group = time or [], group or []
    wanted = [*time, *group, *(entry["name"] for entry in saved["inputs"])]
    table = Table(find_tables(source, "INPUT", legacy=is_legacy(saved)), wanted, FileOptions(**file_options), saved)
    series = Series(table, time, group, by_row=step == "row", saved=saved["time"])
    encoder, notes = TargetEncoder(fitted.task, saved["targets"]), table.notes + series.notes
    last = _origins(series, window, forecasts, notes)
    if len(last) * horizon * encoder.outputs > _MOST_FORECASTS:
        raise ConfigError(
            f"{len(last):,} windows would give more than {_MOST_FORECASTS:,} values. "
            "Give fewer rows, or add data.forecasts=last for only the future."
        )
    columns = parse_saved(table, saved["inputs"])
    encoded = Inputs(saved["inputs"], columns, series.rows, torch.float64, series.run_starts)
    ends, back = torch.from_numpy(last), torch.arange(1 - window, 1)

    def write(given: Iterable[Tensor]) -> int:
        if encoder.task == "classification":
            values = predictions.gathered(given, len(last), encoder.outputs, horizon).swapaxes(1, 2)
        else:
            values = predictions.gathered(given, len(last), horizon, encoder.outputs)
        origins, steps = last.repeat(horizon), np.tile(np.arange(1, horizon + 1), len(last))
        about: dict[str, Any] = {}
        if group or len(series.names) > 1:
            about[group[0] if len(group) == 1 else "series"] = predictions.labelled(
                series.of_row[origins], series.names
            )
        ours = {"origin": series.times_at(origins, 0 * steps), "step": steps}
        ours[time[0] if len(time) == 1 and time[0] not in ours else "time"] = series.times_at(origins, steps)
        if (parts := predictions.recall_parts(table, saved["parts"])) is not None:
            ours["part"] = predictions.labelled(parts[series.rows[origins]], predictions.PARTS)
        about |= {f"{name}_" if name in about else name: column for name, column in ours.items()}
        return predictions.write_predictions(about, encoder.decode(values.reshape(-1, encoder.outputs)), output)

    def take(rows: Tensor) -> Tensor:
        return encoded.take(ends[rows, None] + back)

    batches = predictions.in_batches(take, len(last), window * encoded.width, collate=collate)
    return Queries(batches, write, notes + encoded.notes)


def _columns(table: Table, roles: Roles, task: str) -> tuple[list[Parsed], list[Parsed]]:
    """The targets, and the inputs or else the other columns. By default, every measured number is a target."""
    for name in set(roles.targets) & {*roles.time, *roles.group}:
        raise ConfigError(f"data.targets: {name} is also in data.time or data.group.")
    others = list(roles.parse_inputs(table))
    if roles.targets:
        return roles.parse_targets(table, task), others
    to_predict = [p for p in others if p.kind == "number" and p.is_present.any() and not is_identifier(p)]
    if not to_predict:
        raise ConfigError(f"Set data.targets to what is to be forecast. The columns are {listed(table.names)}.")
    taken = {parsed.column.name for parsed in to_predict}
    return to_predict, others if roles.inputs else [parsed for parsed in others if parsed.column.name not in taken]


def _fit_inputs(fitter: InputFitter, roles: Roles, to_predict: list[Parsed], others: list[Parsed]) -> None:
    for parsed in others if roles.inputs else to_predict:
        fitter.add(parsed)
    for parsed in [] if roles.inputs else others:
        if parsed.kind == "date":
            fitter.leave_out(parsed, "dates that are not in data.time")
        else:
            fitter.offer(parsed)


def _sizes(encoded: Inputs, encoder: TargetEncoder, window: int, horizon: int) -> dict[str, Any]:
    outputs = [horizon, encoder.outputs]
    if encoder.task == "classification":
        outputs = [encoder.outputs, horizon] if horizon > 1 else [encoder.outputs]
    has_own_past = encoder.task == "regression" and all(name in encoded.place_of for name in encoder.names)
    return {
        "input_shape": [window, encoded.width],
        "output_shape": outputs,
        "target_inputs": [encoded.place_of[name] for name in encoder.names] if has_own_past else None,
    }


def _check_steps(saved: dict[str, Any], window: int, horizon: int) -> None:
    if saved["steps"] != [window, horizon]:
        raise ConfigError("The model was trained with data.window={} and data.horizon={}.".format(*saved["steps"]))


def _notes_on_windows(series: Series, last: np.ndarray, incomplete: int, window: int, horizon: int) -> list[str]:
    notes = [f"{counted(len(last), 'window')} of {counted(window, 'step')} in and {horizon:,} out."]
    if incomplete:
        notes.append(f"Left out {counted(incomplete, 'more window')}, in which a target is missing.")
    if len(last) and (unused := _without_window(series, last)):
        notes.append(f"Left out {len(unused):,} series with no whole window: {listed(unused)}.")
    return notes


def _without_window(series: Series, last: np.ndarray) -> list[str]:
    return [series.names[number] for number in np.setdiff1d(series.of_row[series.starts], series.of_row[last])]


def _origins(series: Series, window: int, forecasts: str, notes: list[str]) -> np.ndarray:
    last = with_history(series, window)
    if forecasts == "last":
        last = np.intersect1d(last, series.starts + series.lengths - 1)
    if not len(last):
        where = " at the end of a series" if forecasts == "last" else ""
        raise ConfigError(f"A forecast needs {window:,} rows without a gap{where}. {' '.join(notes)}")
    if unused := _without_window(series, last):
        notes.append(f"No forecast for {len(unused):,} series that lack {window:,} rows in a row: {listed(unused)}.")
    return last

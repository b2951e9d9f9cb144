"""A comparison as a table, a CSV file and a picture."""

import csv
import io
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from exptrain.errors import ConfigError
from exptrain.run.terminal import Screen, short_path
from exptrain.storage.folder import SweepFolder
from exptrain.sweep.comparison import Comparison, Group, find_runs
from exptrain.sweep.plans import name_of, short_keys
from exptrain.system.files import as_json, as_text, write_atomically
from exptrain.system.wording import counted

_MOST_ROWS, _MOST_CURVES, _WIDE = 40, 10, 400


def compare_folders(paths: list[str], *, as_list: bool, output: Path | None) -> None:
    comparison = Comparison(find_runs(paths))
    if as_list:
        print(as_json([{"dir": str(entry.folder.path)} | entry.summary for entry in comparison.entries], indent=2))
    if output or not as_list:
        is_one_sweep = len(paths) == 1 and SweepFolder(paths[0]).is_taken
        report(comparison, output or Path(paths[0] if is_one_sweep else "outputs"), Screen(quiet=as_list))


def report(comparison: Comparison, folder: Path, screen: Screen) -> None:
    table = _table(comparison)
    # Wider than the terminal if need be: a number that is cut short misleads.
    screen.width = max(screen.width, screen.measure(table, options=screen.options.update_width(_WIDE)).maximum)
    screen.print(table)
    if best := comparison.best:
        screen.row("best", f"{best.name}: {short_path(best.folder.path / 'best.pt')}", "bold green")
    if cut_short := sum(entry.summary.get("stopped_by") == "max_time" for entry in comparison.entries):
        screen.row("note", f"trainer.max_time cut {counted(cut_short, 'run')} short.", "bold yellow")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / "comparison.csv", _csv(comparison))
        write_atomically(folder / "comparison.png", _picture(comparison))
    except OSError as error:
        raise ConfigError(f"Cannot write to {folder}: {error.strerror}. Choose a folder with --output.") from None
    screen.row("files", f"{short_path((folder / 'comparison.csv').absolute())} and comparison.png")


def _table(comparison: Comparison) -> Table:
    """Shows the monitored metric, and accuracy, PSNR or MSE beside it."""
    names = [column.partition("/")[2] for column in comparison.columns() if "/" in column]
    quoted = next((name for name in ("accuracy", "psnr", "mse") if name in names), names[0])
    wanted = (comparison.metric, f"val/{quoted}", f"test/{quoted}", "seconds", "samples_per_s")
    columns = [column for column in comparison.columns() if column in wanted]
    has_status = any(group.status != "finished" for group in comparison.groups)
    more = len(comparison.groups) - _MOST_ROWS
    table = Table(box=box.SIMPLE_HEAD, caption=f"and {more} more in the CSV file" if more > 0 else None)
    for title in ("#", *short_keys(comparison.keys).values(), "runs", *["status"] * has_status):
        table.add_column(Text(title))
    for title in columns:
        table.add_column(Text(title.replace("_per_", "/")), justify="right")
    for place, group in enumerate(comparison.groups[:_MOST_ROWS], 1):
        settings = ("" if value is None else value for value in group.settings.values())
        cells = place, *settings, len(group.entries), *[group.status] * has_status, *(_cell(group, c) for c in columns)
        table.add_row(*(Text(str(cell)) for cell in cells))
    return table


def _cell(group: Group, column: str) -> str:
    mean, deviation = group.mean_and_deviation(column)
    if mean is None:
        return ""
    if column in ("seconds", "samples_per_s"):
        return f"{mean:,.1f}" if column == "seconds" else f"{mean:,.0f}"
    return f"{mean:#.4g}" + ("" if deviation is None else f" ± {deviation:#.2g}")


def _csv(comparison: Comparison) -> bytes:
    columns, text = comparison.columns(), io.StringIO()
    titles = (title for column in columns for title in (column, f"{column} deviation"))
    rows: list[list[Any]] = [["rank", *comparison.keys, "runs", "status", *titles, "best dir"]]
    for place, group in enumerate(comparison.groups, 1):
        values = (value for column in columns for value in group.mean_and_deviation(column))
        best_dir = str(group.entries[0].folder.path)
        rows.append([place, *group.settings.values(), len(group.entries), group.status, *values, best_dir])
    csv.writer(text).writerows([as_text(cell) for cell in row] for row in rows)
    return text.getvalue().encode()


def _picture(comparison: Comparison) -> bytes:
    """The best settings in colour, and the rest in grey."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 4.5), layout="constrained")
    axes = figure.subplots()
    for place, group in enumerate(comparison.groups):
        style = {"color": f"C{place}", "zorder": 3} if place < _MOST_CURVES else {"color": "0.85"}
        for index, entry in enumerate(group.entries):
            rows = (row for row, _ in entry.folder.metrics() if row.get(comparison.metric) is not None)
            points = [(row["time"], row[comparison.metric]) for row in rows]
            name = name_of({key: value for key, value in group.settings.items() if value is not None}) or "all"
            label = name[:60].replace("$", r"\$") if not index and place < _MOST_CURVES else None
            if points:
                axes.plot(*zip(*points, strict=True), ".-", linewidth=1, markersize=3, label=label, **style)
    axes.set(xlabel="seconds since the run's start", ylabel=comparison.metric.replace("$", r"\$"))
    axes.grid(alpha=0.3)
    if axes.get_legend_handles_labels()[0]:
        figure.legend(loc="outside right upper", fontsize="small")
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=100)
    return picture.getvalue()

"""A comparison as a table, a CSV file and pictures."""

import csv
import io
import itertools
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from exptrain.errors import ConfigError
from exptrain.run.drawing import as_png
from exptrain.run.terminal import Screen, short_path
from exptrain.storage.folder import SweepFolder
from exptrain.sweep.comparison import Comparison, Group, find_runs
from exptrain.sweep.differences import Difference
from exptrain.sweep.findings import what_is_known
from exptrain.sweep.pictures import PICTURES
from exptrain.sweep.pictures.results import Results
from exptrain.sweep.plans import short_keys
from exptrain.system.files import as_json, as_text, write_atomically
from exptrain.system.wording import counted, figure

_MOST_ROWS, _WIDE = 40, 400
_DIFFERENCE_TITLES = ("from best", "from best margin")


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
    for label, line in what_is_known(comparison):
        screen.row(label, line)
    if best := comparison.best:
        screen.row("best", f"{best.name}: {short_path(best.folder.path / 'best.pt')}", "bold green")
    if cut_short := sum(entry.summary.get("stopped_by") == "max_time" for entry in comparison.entries):
        screen.row("note", f"trainer.max_time cut {counted(cut_short, 'run')} short.", "bold yellow")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / "comparison.csv", _csv(comparison))
        names = _write_pictures(Results(comparison), folder, screen)
    except OSError as error:
        raise ConfigError(f"Cannot write to {folder}: {error.strerror}. Choose a folder with --output.") from None
    screen.row("files", ", ".join([short_path((folder / "comparison.csv").absolute()), *names]))


def _write_pictures(results: Results, folder: Path, screen: Screen) -> list[str]:
    """Returns their names. One that does not apply is removed, since it would be of an earlier comparison."""
    names = []
    for name, draw in PICTURES.items():
        try:
            picture = (drawn := draw(results)) and as_png(drawn)
        except Exception as error:  # A sweep must still record its end.
            picture = None
            screen.row("note", f"{name} could not be drawn: {type(error).__name__}: {error}", "bold yellow")
        if picture:
            write_atomically(folder / name, picture)
            names.append(name)
        else:
            (folder / name).unlink(missing_ok=True)
    return names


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
    has_differences = bool(comparison.differences)
    for title in (columns[0], *["from best"] * has_differences, *columns[1:]):
        table.add_column(Text(title.replace("_per_", "/")), justify="right")
    for place, (rank, group, difference) in enumerate(_ranked(comparison)[:_MOST_ROWS]):
        settings = ("" if value is None else value for value in group.settings.values())
        monitored, *others = (_cell(group, column) for column in columns)
        from_best = _from_best(difference) if place and difference else ""
        results = monitored, *[from_best] * has_differences, *others
        cells = rank, *settings, len(group.entries), *[group.status] * has_status, *results
        table.add_row(*(Text(str(cell)) for cell in cells))
    return table


def _ranked(comparison: Comparison) -> list[tuple[int, Group, Difference | None]]:
    return list(itertools.zip_longest(comparison.ranks(), comparison.groups, comparison.differences))


def _from_best(difference: Difference) -> str:
    if not difference.value:
        return difference.mark
    margin = "" if difference.margin is None else f" ± {figure(difference.margin, 2)}"
    return f"{difference.mark} {figure(difference.value, 2, '+')}{margin}".lstrip()


def _cell(group: Group, column: str) -> str:
    mean, deviation = group.mean_and_deviation(column)
    if mean is None:
        return ""
    if column in ("seconds", "samples_per_s"):
        return f"{mean:,.1f}" if column == "seconds" else f"{mean:,.0f}"
    return figure(mean, 4) + ("" if deviation is None else f" ± {figure(deviation, 2)}")


def _csv(comparison: Comparison) -> bytes:
    columns, text = comparison.columns(), io.StringIO()
    titles = (title for column in columns for title in (column, f"{column} deviation"))
    rows: list[list[Any]] = [["rank", *comparison.keys, "runs", "status", *titles, "best dir", *_DIFFERENCE_TITLES]]
    for rank, group, difference in _ranked(comparison):
        values = (value for column in columns for value in group.mean_and_deviation(column))
        best_dir = str(group.entries[0].folder.path)
        from_best = [difference.value, difference.margin] if difference else [None, None]
        rows.append([rank, *group.settings.values(), len(group.entries), group.status, *values, best_dir, *from_best])
    csv.writer(text).writerows([as_text(cell) for cell in row] for row in rows)
    return text.getvalue().encode()

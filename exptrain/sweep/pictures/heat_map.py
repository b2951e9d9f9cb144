"""The metric over the two keys that mattered most."""

from typing import Any

import numpy as np

from exptrain.run.drawing import new_figure
from exptrain.sweep.pictures.results import Results
from exptrain.sweep.pictures.scales import KeyAxis, is_wide, label_plainly
from exptrain.system import wording

_MOST_WITH_NUMBERS, _MOST_LEVELS, _FINE = 12, 100, 60


def draw_heat_map(results: Results) -> Any:
    is_scored = results.is_finished & ~np.isnan(results.means)
    keys = [key for key in results.keys if key.is_numeric or len(key.levels) <= _MOST_LEVELS]
    if len(keys) < 2 or not is_scored.any():
        return None
    x, y = keys[:2]
    figure = new_figure(8.5, 6, layout="constrained")
    axes = figure.subplots()
    is_search = any(_is_fine(key) for key in (x, y))
    mesh = (_nearest if is_search else _cells)(axes, results, x, y, is_scored)
    bar = figure.colorbar(mesh, label=f"{results.label} (brighter is better)")
    if is_wide(np.array(mesh.get_clim())):
        label_plainly(bar.ax.yaxis, mesh.norm.vmax / mesh.norm.vmin)
    return figure


def _cells(axes: Any, results: Results, x: KeyAxis, y: KeyAxis, is_scored: np.ndarray) -> Any:
    sums, rows, lost = np.zeros((3, len(y.levels), len(x.levels)))
    cell_of_row = y.level_of_row, x.level_of_row
    np.add.at(sums, cell_of_row, np.where(is_scored, results.means, 0))
    np.add.at(rows, cell_of_row, is_scored)
    left_out = [
        sum(group.status != "finished" or entry.value(results.metric) is None for entry in group.entries)
        for group in results.groups
    ]
    np.add.at(lost, cell_of_row, left_out)
    means = sums / np.where(rows, rows, np.nan)
    mesh = axes.pcolormesh(means, **_colours(results, means))
    if (longest := max(means.shape)) <= _MOST_WITH_NUMBERS:
        for row, column in np.argwhere(rows + lost):
            mean, count = means[row, column], int(lost[row, column])
            lines = [wording.figure(mean, 4)] * bool(rows[row, column]) + [f"{count} left out"] * bool(count)
            is_dark = rows[row, column] and np.dot(mesh.to_rgba(mean)[:3], (0.3, 0.6, 0.1)) < 0.5
            style = {"color": "white" if is_dark else "black", "size": min(11, 80 / longest), "in_layout": False}
            axes.text(column + 0.5, row + 0.5, "\n".join(lines), ha="center", va="center", **style)
    x.name_levels(axes.xaxis, np.arange(len(x.levels)) + 0.5)
    y.name_levels(axes.yaxis, np.arange(len(y.levels)) + 0.5)
    axes.set_title("The mean of the finished runs" + ", over all other keys" * (len(results.keys) > 2))
    return mesh


def _nearest(axes: Any, results: Results, x: KeyAxis, y: KeyAxis, is_scored: np.ndarray) -> Any:
    """A search's values would leave most cells empty, so each place takes the colour of the nearest run.

    Pruned runs count, or the regions in which they did badly would look as good as those that were finished.
    """
    (x_edges, x_of_row, x_gaps), (y_edges, y_of_row, y_gaps) = _cut(x), _cut(y)
    means, distances = results.means, (x_gaps + gaps for gaps in y_gaps)
    shades = np.array([np.where(np.isfinite(line.min(1)), means[line.argmin(1)], np.nan) for line in distances])
    mesh = axes.pcolormesh(x_edges, y_edges, shades, **_colours(results, means))
    dots = {"color": "white", "markeredgecolor": "black", "markersize": 6 if len(means) < 200 else 2.5}
    axes.plot(x_of_row[is_scored], y_of_row[is_scored], "o", markeredgewidth=0.5, **dots)
    axes.plot(x_of_row[~is_scored], y_of_row[~is_scored], "x", color="crimson")
    axes.plot(x_of_row[0], y_of_row[0], "*", color="white", markeredgecolor="black", markersize=16)
    for key, axis in ((x, axes.xaxis), (y, axes.yaxis)):
        if _is_fine(key):
            key.mark(axis)
        else:
            key.name_levels(axis, np.arange(len(key.levels)) + 0.5)
    axes.set_title("The nearest run (star: best" + ", cross: unfinished" * (not is_scored.all()) + ")")
    return mesh


def _is_fine(key: KeyAxis) -> bool:
    return key.is_drawn or len(key.levels) > _MOST_LEVELS


def _cut(key: KeyAxis) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The edges of an axis's cells, each row's place, and each cell's squared distance from each row."""
    if not _is_fine(key):
        edges = np.arange(len(key.levels) + 1)
        return edges, key.level_of_row + 0.5, np.where(edges[:-1, None] == key.level_of_row, 0, np.inf)
    spread = np.log(key.places) if key.is_log else key.places
    shares = np.linspace(-0.05, 1.05, _FINE + 1)
    gaps = (shares[:-1, None] + shares[1:, None]) / 2 - (spread[key.level_of_row] - spread[0]) / np.ptp(spread)
    edges = spread[0] + shares * np.ptp(spread)
    return np.exp(edges) if key.is_log else edges, key.places[key.level_of_row], gaps**2


def _colours(results: Results, values: np.ndarray) -> dict[str, Any]:
    from matplotlib.colors import LogNorm, Normalize

    shown = results.on_scale(values)
    shown = values[~np.isnan(values)] if np.isnan(shown).all() else shown[~np.isnan(shown)]
    norm = (LogNorm if is_wide(shown) else Normalize)(shown.min(), shown.max())
    return {"norm": norm, "cmap": "viridis_r" if results.is_loss else "viridis"}

"""The metric against each varied key."""

from typing import Any

import numpy as np

from exptrain.run.drawing import new_figure
from exptrain.sweep.effects import are_far_apart
from exptrain.sweep.pictures.results import Results
from exptrain.sweep.pictures.scales import scale_metric

_MOST_KEYS, _COLUMNS = 9, 3


def draw_keys(results: Results) -> Any:
    if not (keys := results.keys[:_MOST_KEYS]):
        return None
    of_rows = [results.of_runs(group) for group in results.groups]
    values, row_of_run = np.concatenate(of_rows), np.repeat(np.arange(len(of_rows)), list(map(len, of_rows)))
    is_lost, is_finished = np.isnan(values), results.is_finished[row_of_run]
    is_scored = results.is_finished & ~np.isnan(results.means)
    means = results.means[is_scored]
    is_geometric = results.is_loss and are_far_apart(means.tolist())

    columns = 2 if len(keys) == 4 else min(len(keys), _COLUMNS)
    rows = -(-len(keys) // columns)
    figure = new_figure(max(4.2 * columns, 7), 0.8 + 3.6 * rows, layout="constrained")
    for place, key in enumerate(keys):
        axes = figure.add_subplot(rows, columns, place + 1)
        x = key.places[key.level_of_row[row_of_run]]
        for label, chosen, style in (
            ("finished run", is_finished & ~is_lost, {"alpha": 0.6}),
            ("unfinished run", ~is_finished & ~is_lost, {"color": "0.5", "fillstyle": "none"}),
        ):
            if chosen.any():
                axes.plot(x[chosen], values[chosen], "o", markersize=4, label=label, **style)
        if is_lost.any():  # At the worse edge.
            edge = {"transform": axes.get_xaxis_transform(), "clip_on": False, "scaley": False}
            y = np.full(is_lost.sum(), float(results.is_loss))
            axes.plot(x[is_lost], y, "x", color="crimson", label="no result, or off the scale", **edge)
        if is_scored.any() and not key.is_drawn:
            levels = key.level_of_row[is_scored]
            seen = np.unique(levels)
            mean = np.bincount(levels, np.log(means) if is_geometric else means)[seen] / np.bincount(levels)[seen]
            mean = results.on_scale(np.exp(mean) if is_geometric else mean)
            line = {"linestyle": "-" if key.is_numeric else "", "marker": "_", "markersize": 16}
            axes.plot(key.places[seen], mean, color="black", label="geometric " * is_geometric + "mean", **line)
        if is_scored[0]:
            best = key.places[key.level_of_row[0]], results.on_scale(means[0])
            axes.plot(*best, "*", color="C1", markersize=13, label="best row")
        key.mark(axes.xaxis)
        scale_metric(axes.yaxis, values)
        axes.margins(x=0.05 if key.is_numeric else 0.5 / len(key.levels))
        axes.set_ylabel("" if place % columns else results.label)
        axes.grid(alpha=0.3)
    lines = {line.get_label(): line for axes in figure.axes for line in axes.lines}
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=len(lines), fontsize="small", frameon=False)
    if len(keys) < len(results.keys):
        figure.suptitle(f"The {len(keys)} of {len(results.keys)} keys that mattered most")
    return figure

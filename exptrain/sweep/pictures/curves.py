"""Validation against steps and against time: the best rows in colour, and the rest in grey."""

from typing import Any

import numpy as np

from exptrain.run.drawing import literal, new_figure
from exptrain.sweep.comparison import DIVERGED, Group
from exptrain.sweep.pictures.results import Results
from exptrain.sweep.pictures.scales import scale_metric
from exptrain.sweep.plans import name_of

_COLOURS = ("C0", "C1", "C2", "C3", "C4", "C5", "C6", "C8", "C9", "black")
_MOST_POINTS, _MOST_GREY = 500, 100
_BREAK = np.full((1, 3), np.nan)


def draw_curves(results: Results) -> Any:
    figure = new_figure(12, 5.6)
    figure.subplots_adjust(left=0.07, right=0.98, bottom=0.3, top=0.93, wspace=0.04)
    panels = figure.subplots(1, 2, sharey=True)
    groups = [group for group, mean in zip(results.groups, results.means, strict=True) if not np.isnan(mean)]
    best, rest = groups[: len(_COLOURS)], groups[len(_COLOURS) :]
    every = max(-(-len(rest) // _MOST_GREY), 1)  # More lines would only merge into a grey area.
    rows = [(group, runs) for group in best + rest[::every] if (runs := _runs(group, results))]
    for column, axes in enumerate(panels):
        for place, (colour, (group, runs)) in enumerate(zip(_COLOURS, rows, strict=False)):
            shared, rests = _cut(runs)
            mean, style = shared.mean(0), {"color": colour, "zorder": 4 - place / len(_COLOURS)}
            marker = "." if len(mean) < 50 else ""
            axes.plot(mean[:, column], results.on_scale(mean[:, 2]), marker=marker, label=_name(group), **style)
            if len(runs) > 1:
                ends = results.on_scale([shared[..., 2].min(0), shared[..., 2].max(0)])
                axes.fill_between(mean[:, column], *ends, alpha=0.2, linewidth=0 if len(mean) > 1 else 6, **style)
                axes.plot(rests[:, column], results.on_scale(rests[:, 2]), ":", linewidth=1, **style)
        if others := [_cut(runs)[0].mean(0) for _, runs in rows[len(_COLOURS) :]]:
            joined = _joined(others)  # One line with breaks is far quicker to draw than many.
            axes.plot(joined[:, column], results.on_scale(joined[:, 2]), ".-", color="0.85", linewidth=1, markersize=2)
        axes.set_xlabel(("step", "seconds since the run's start")[column])
        axes.grid(alpha=0.3)
    panels[0].set_ylabel(results.label)
    panels[0].locator_params(axis="x", integer=True, min_n_ticks=1)
    has_bands = any(len(runs) > 1 for _, runs in rows)
    title = "Validation" + ": the mean over seeds and folds, and a band from the lowest to the highest" * has_bands
    figure.suptitle(title if rows else "No run was validated")
    if rows:
        scale_metric(panels[0].yaxis, results.on_scale(np.concatenate([run[:, 2] for _, runs in rows for run in runs])))
        lines = panels[0].get_legend_handles_labels()
        figure.legend(*lines, loc="upper center", bbox_to_anchor=(0.5, 0.2), ncols=2, fontsize="small", frameon=False)
    return figure


def _name(group: Group) -> str:
    name = literal(name_of({key: value for key, value in group.settings.items() if value is not None}) or "all", 70)
    # The space keeps Matplotlib from leaving out a name that starts with an underscore.
    return f" {name}" + f" ({group.status})" * (group.status != "finished")


def _runs(group: Group, results: Results) -> list[np.ndarray]:
    """Each validated run's points: the step, the seconds and the metric."""
    runs, metric = [], results.metric
    for entry in group.entries:
        rows = (row for row, _ in entry.folder.metrics(having=metric) if metric in row)
        if points := [(row["step"], row["time"], row[metric]) for row in rows]:
            runs.append(run := np.array(points, float))
            run[np.abs(run[:, 2]) >= DIVERGED, 2] = np.nan
    longest, shortest = max(map(len, runs), default=0), min(map(len, runs), default=0)
    kept = np.union1d(np.arange(0, longest, longest // _MOST_POINTS + 1), [shortest - 1, longest - 1])
    return [run[kept[kept < len(run)]] for run in runs if not np.isnan(run[:, 2]).all()]


def _cut(runs: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The validations that all runs have, and how the longer ones go on. A mean would jump where a run stopped.

    They are matched by their order, since folds may differ in their steps.
    """
    count = min(map(len, runs))
    return np.stack([run[:count] for run in runs]), _joined([run[count - 1 :] for run in runs if len(run) > count])


def _joined(lines: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([_BREAK, *(piece for line in lines for piece in (line, _BREAK))])

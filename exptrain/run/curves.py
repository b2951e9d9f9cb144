"""curves.png: the losses by rank or by phase, and validation with the best point marked."""

from collections import defaultdict
from typing import Any

from exptrain.config.settings import Settings
from exptrain.run.drawing import as_png, new_figure
from exptrain.run.terminal import best_step, position
from exptrain.storage.folder import RunFolder, Summary

_MAX_POINTS = 2000
_MAX_LABELS = 8


def draw_curves(folder: RunFolder, summary: Summary, settings: Settings) -> None:
    series: defaultdict[str, list[tuple[int, float]]] = defaultdict(list)
    for row, _ in folder.metrics():
        for name, value in row.items():
            if value is not None:
                series[name].append((row["step"], value))

    def plot(axes: Any, name: str, **style: Any) -> None:
        points = series[name][:: len(series[name]) // _MAX_POINTS + 1]
        if points:
            axes.plot(*zip(*points, strict=True), **{"marker": "." if len(points) < 50 else ""} | style)

    figure = new_figure(10, 3.8)
    figure.subplots_adjust(left=0.07, right=0.98, bottom=0.13, top=0.91)
    losses, validation = figure.subplots(1, 2)
    phases = list(settings.task.phases or ())
    ranks = [name for name in series if name.startswith("rank_loss/") and not phases]
    for name in ranks:
        label = name.replace("rank_loss/", "rank ") if len(ranks) <= _MAX_LABELS else None
        plot(losses, name, label=label, linewidth=1, alpha=0.7)
    for phase in phases:
        plot(losses, f"train/{phase}/loss", label=phase, linewidth=1)
    if not phases:
        plot(losses, "train/loss", label="all ranks", color="black", linewidth=1.2)

    best = summary.get("best") or {}
    metric = best.get("metric") or ("val/loss" if series["val/loss"] else None)
    if metric:
        plot(validation, metric)
    for phase in phases if metric == "val/loss" else ():
        plot(validation, f"val/{phase}/loss", label=phase, linewidth=1, alpha=0.7)
    if best.get("value") is not None:
        step = best_step(summary)
        label = f"best: {best['value']:.4g}, {position(step, summary, settings.trainer)}"
        validation.plot(step, best["value"], "*", color="crimson", markersize=14, label=label)
    for axes, title in ((losses, "Training loss"), (validation, metric or "No validation")):
        # To find these places by itself, Matplotlib would lay out all the ticks several times over.
        axes.set_title(title, y=1)
        axes.set_xlabel("step")
        axes.xaxis.set_label_coords(0.5, -0.1)
        axes.yaxis.set_label_coords(0, 0.5)
        axes.grid(alpha=0.3)
        if axes.get_legend_handles_labels()[0]:
            axes.legend()
    folder.write_file("curves.png", as_png(figure))

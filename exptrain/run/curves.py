"""curves.png: the losses by rank, and validation with the best point marked."""

import io
from collections import defaultdict
from typing import Any

from exptrain.storage.folder import RunFolder, Summary

_MAX_POINTS = 2000
_MAX_LABELS = 8


def draw_curves(folder: RunFolder, summary: Summary) -> None:
    from matplotlib.figure import Figure

    series: defaultdict[str, list[tuple[int, float]]] = defaultdict(list)
    for row, _ in folder.metrics():
        for name, value in row.items():
            if value is not None:
                series[name].append((row["step"], value))

    def plot(axes: Any, name: str, **style: Any) -> None:
        points = series[name][:: len(series[name]) // _MAX_POINTS + 1]
        if points:
            axes.plot(*zip(*points, strict=True), **{"marker": "." if len(points) < 50 else ""} | style)

    figure = Figure(figsize=(10, 3.8))
    figure.subplots_adjust(left=0.07, right=0.98, bottom=0.13, top=0.91)
    losses, validation = figure.subplots(1, 2)
    ranks = [name for name in series if name.startswith("rank_loss/")]
    for name in ranks:
        label = name.replace("rank_loss/", "rank ") if len(ranks) <= _MAX_LABELS else None
        plot(losses, name, label=label, linewidth=1, alpha=0.7)
    plot(losses, "train/loss", label="all ranks", color="black", linewidth=1.2)

    best = summary.get("best") or {}
    if best.get("metric") and best["value"] is not None:
        plot(validation, best["metric"])
        step = best["epoch"] * summary["steps_per_epoch"]
        label = f"best: {best['value']:.4g}, epoch {best['epoch']}"
        validation.plot(step, best["value"], "*", color="crimson", markersize=14, label=label)
    for axes, title in ((losses, "Training loss"), (validation, best.get("metric") or "No validation")):
        # To find these places by itself, Matplotlib would lay out all the ticks several times over.
        axes.set_title(title, y=1)
        axes.set_xlabel("step")
        axes.xaxis.set_label_coords(0.5, -0.1)
        axes.yaxis.set_label_coords(0, 0.5)
        axes.grid(alpha=0.3)
        if axes.get_legend_handles_labels()[0]:
            axes.legend()
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=100)
    folder.write_file("curves.png", picture.getvalue())

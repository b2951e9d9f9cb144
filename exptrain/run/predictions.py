"""confusion_matrix.png and predictions.png, from the numbers that `training/sketches.py` collects."""

from typing import Any

from exptrain.run.drawing import SIGNATURE, as_png, literal, new_figure
from exptrain.storage.folder import RunFolder

_CONFUSIONS, _PREDICTIONS = "confusion_matrix.png", "predictions.png"
_MOST_WITH_COUNTS, _LONGEST_NAME = 25, 24


def draw_predictions(folder: RunFolder, sketch: dict[str, Any], part: str) -> None:
    name, draw = (_CONFUSIONS, _confusions) if "counts" in sketch else (_PREDICTIONS, _predictions)
    if not (folder.path / name).exists():  # A hook of the user's may have written one.
        title = f"Best model on the {'validation' if part == 'val' else part} part"
        folder.write_file(name, as_png(draw(sketch, title)))


def remove_predictions(folder: RunFolder) -> None:
    """Those of a run's earlier end."""
    for path in (folder.path / _CONFUSIONS, folder.path / _PREDICTIONS):
        if path.is_file() and SIGNATURE in path.read_bytes()[:200]:
            path.unlink()


def _confusions(sketch: dict[str, Any], title: str) -> Any:
    """Sizes are in inches, and names are plain texts: a layout engine and ticks would take several times as long."""
    import numpy as np

    names = [literal(name, _LONGEST_NAME) for name in sketch["names"]]
    counts = np.array(sketch["counts"]).reshape(len(names), -1)
    shares = counts / counts.sum(1, keepdims=True).clip(min=1)
    if has_others := sketch["classes"] > len(names):
        title += f": {len(names)} often confused classes of {sketch['classes']:,}"
    side = min(max(0.4 * len(names), 4.5), 11)
    cell = 72 * side / counts.shape[1]
    size, longest = min(10, 0.8 * cell), max(map(len, [*names, "other" * has_others]))
    is_upright = 0.7 * size * longest < cell
    left = 0.6 + 0.7 * size * longest / 72
    bottom = 0.8 if is_upright else left
    figure = new_figure(width := left + side + 0.4, height := bottom + side + 0.5)
    axes = figure.add_axes((left / width, bottom / height, side / width, side / height), xticks=[], yticks=[])
    axes.pcolormesh(shares, cmap="Blues", vmin=0, vmax=1)
    axes.invert_yaxis()
    gap = 4 / cell
    for place, name in enumerate(names):
        axes.text(-gap, place + 0.5, name, size=size, ha="right", va="center")
    for place, name in enumerate(names + ["other"] * has_others):
        axes.text(place + 0.5, len(names) + gap, name, size=size, ha="center", va="top", rotation=90 * (not is_upright))
    digits = min(10, 1.4 * cell / len(str(counts.max())))
    for row, column in np.argwhere(counts) if len(names) <= _MOST_WITH_COUNTS else ():
        colour = "white" if shares[row, column] > 0.5 else "black"
        axes.text(column + 0.5, row + 0.5, counts[row, column], size=digits, color=colour, ha="center", va="center")
    middle = (left + side / 2) / width
    figure.text(middle, 1 - 0.3 / height, title, size=12, ha="center")
    figure.text(middle, 0.15 / height, "predicted class (the shade is the share of the row)", ha="center")
    figure.text(0.15 / width, (bottom + side / 2) / height, "true class", rotation=90, va="center")
    return figure


def _predictions(sketch: dict[str, Any], title: str) -> Any:
    """A row for each target of a forecast, and else a column."""
    targets = sketch["targets"]
    if is_forecast := "windows" in targets[0]:
        ratios = [2, 1, 1] if len(targets[0]["ahead"]) > 1 else [2, 1]
        rows, width = len(targets), 3.6 * sum(ratios)
    else:
        ratios, rows, width = [1] * len(targets), 1, 0.8 + 4 * len(targets)
    figure = new_figure(width, height := 0.6 + 3.8 * rows)
    figure.subplots_adjust(1 / width, 0.6 / height, 1 - 0.2 / width, 1 - 0.8 / height, wspace=0.3, hspace=0.35)
    panels = figure.subplots(rows, len(ratios), width_ratios=ratios, squeeze=False)
    for place, target in enumerate(targets):
        _against_truth(panels[place, 1] if is_forecast else panels[0, place], target)
        if is_forecast:
            _over_time(panels[place, 0], target)
        if is_forecast and len(ratios) > 2:
            panels[place, 2].plot(target["ahead"], target["errors"], ".-", markersize=3)
            panels[place, 2].set(xlabel="steps ahead", ylabel="mean absolute error", ylim=(0, None))
            panels[place, 2].locator_params(axis="x", integer=True)
    for axes in panels.flat:
        axes.grid(alpha=0.3)
        axes.locator_params(nbins=6)
    if sketch["columns"] > len(targets):
        title += f": the first {len(targets)} of {sketch['columns']:,} targets"
    figure.suptitle(title, y=1 - 0.1 / height)
    if (points := sum(len(target["truth"]) for target in targets)) < sketch["values"]:
        figure.text(0.99, 0.03 / height, f"{points:,} of {sketch['values']:,} points", size=7, ha="right")
    return figure


def _against_truth(axes: Any, target: dict[str, Any]) -> None:
    few = len(target["truth"]) < 300
    axes.plot(target["truth"], target["prediction"], ".", markersize=6 if few else 3, alpha=0.7 if few else 0.3)
    ends = [*axes.get_xlim(), *axes.get_ylim()]
    span = min(ends), max(ends)
    axes.plot(span, span, color="black", linewidth=0.8)
    axes.set(xlim=span, ylim=span, xlabel="truth", ylabel="prediction")
    axes.set_title(literal(target["name"]), y=1)


def _over_time(axes: Any, target: dict[str, Any]) -> None:
    """Forecasts that follow one another. Each starts at a dot, and the lines break where windows are missing."""
    import numpy as np

    starts, horizon = np.array(target["starts"]), len(target["ahead"])
    steps = (starts[:, None] + target["ahead"]).ravel()
    truth, forecast = (np.ravel(side) for side in target["windows"])
    gaps = horizon * (1 + np.flatnonzero(np.diff(starts) > target["ahead"][-1]))
    ends = np.arange(horizon, len(steps), horizon) if horizon > 1 else gaps
    axes.plot(*np.insert([steps, truth], gaps, np.nan, 1), "k.-", linewidth=1, markersize=2, label="truth")
    axes.plot(*np.insert([steps, forecast], ends, np.nan, 1), "C1-", linewidth=1.2, label="forecast")
    axes.plot(steps[::horizon], forecast[::horizon], "C1.", markersize=6 if horizon > 1 else 2)
    axes.set(xlabel="steps since the first forecast", ylabel=literal(target["name"]))
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, frameon=False, borderaxespad=0)

"""The numbers behind a run's picture of its predictions. They are bounded, and the same for any number of ranks."""

from typing import Any

import numpy as np
from torch import Tensor

from exptrain.data.base import Data
from exptrain.data.tabular.windows import Windows
from exptrain.tasks.base import FITTING, PAIRS, Pairs, Tally

Sketch = dict[str, Any]
"""What `run/predictions.py` draws, in values that JSON can hold."""

_MOST_CELLS, _MOST_CLASSES, _MOST_CONFUSED = 100_000, 100, 20
_MOST_POINTS, _MOST_TARGETS = 4000, 4
_STEPS_SHOWN, _FEWEST_FORECASTS = 200, 5
_MIDDLE = 1 << 31


class Confusions:
    """Exact counts for the cells that occur. Of too many cells, those of the lowest true classes stay."""

    def __init__(self, outputs: int | None) -> None:
        self._outputs, self._labels = outputs, 0
        self._cells = self._counts = np.zeros(0, np.int64)

    def add(self, pairs: Pairs, _rows: Tensor, _offset: int) -> None:
        cells = (pairs.truth.astype(np.int64) << 32) + pairs.prediction.astype(np.int64) + _MIDDLE
        self._count(*np.unique(cells, return_counts=True), cells.size)

    def merge(self, other: "Confusions") -> None:
        self._count(other._cells, other._counts, other._labels)

    def _count(self, cells: np.ndarray, counts: np.ndarray, labels: int) -> None:
        cells, counts = np.concatenate([self._cells, cells]), np.concatenate([self._counts, counts])
        order = cells.argsort(kind="stable")  # It merges two sorted rows in one pass.
        cells, counts = cells[order], counts[order]
        firsts = np.flatnonzero(np.diff(cells, prepend=cells[:1] - 1))
        self._cells, self._counts = cells[firsts][:_MOST_CELLS], np.add.reduceat(counts, firsts)[:_MOST_CELLS]
        self._labels += labels

    def sketch(self, data: Data, _part: str, total: Tally) -> Sketch | None:
        if not self._labels or self._labels != total["labels"]:  # Some batches had several labels a sample.
            return None
        truth, said, counts = self._cells >> 32, self._cells % (1 << 32) - _MIDDLE, self._counts
        classes = np.union1d(np.union1d(truth, said), np.arange(self._outputs or 0))
        shown = classes
        if len(classes) > _MOST_CLASSES:
            is_whole = (np.maximum(truth, said) < truth[-1]) | (counts.sum() == self._labels)
            worst_first = np.lexsort((-counts, truth == said, ~is_whole))[: is_whole.sum()]
            confused = dict.fromkeys(np.stack([truth, said], 1)[worst_first].ravel().tolist())
            shown = np.sort(np.array(list(confused)[:_MOST_CONFUSED], np.int64))
        matrix, inside = np.zeros((len(shown), len(shown) + 1), np.int64), np.isin(truth, shown)
        columns = np.where(np.isin(said, shown), shown.searchsorted(said), len(shown))
        np.add.at(matrix, (shown.searchsorted(truth[inside]), columns[inside]), counts[inside])
        names = data.classes or []
        # A step or a collate function may make labels of its own.
        are_named = classes[0] >= 0 and classes[-1] < len(names) and self._outputs in (None, len(names))
        named = {label: str(names[label] if are_named else label) for label in shown.tolist()}
        is_legible = all(map(str.isascii, named.values()))  # Letters that the font lacks all look alike.
        return {
            "names": [name if is_legible else f"{label}: {name}" for label, name in named.items()],
            "counts": (matrix if len(shown) < len(classes) else matrix[:, :-1]).tolist(),
            "classes": len(classes),
        }


class Points:
    """A random sample of predictions. Of a forecast also its first windows, and the errors of all by step ahead."""

    def __init__(self, data: Data, part: str) -> None:
        self._sample, self._values = np.zeros((0, 4)), 0
        """Rows of a random rank, the target's column, the truth and the prediction."""
        self._has_columns = bool(data.target_scale)
        self._shape, self._starts = _forecasts_to_show(data, part)
        self._forecasts: dict[int, np.ndarray] = {}
        self._errors, self._windows = np.zeros(self._shape)[:, :_MOST_TARGETS], 0

    def add(self, pairs: Pairs, rows: Tensor, offset: int) -> None:
        truth, prediction = pairs.truth, pairs.prediction
        if truth.shape[-1] > _MOST_TARGETS and not self._has_columns:  # Such as pixels.
            truth, prediction = truth[..., None], prediction[..., None]
        both = truth[..., :_MOST_TARGETS], prediction[..., :_MOST_TARGETS]
        ranks = np.random.default_rng([int(rows[0]), offset]).random(both[0].size)
        taken = np.flatnonzero(ranks < (self._sample[:, 0].max() if len(self._sample) == _MOST_POINTS else 1))
        new = ranks[taken], taken % both[0].shape[-1], *(side.ravel()[taken] for side in both)
        self._take(np.stack(new, 1), len(ranks))
        if pairs.truth.shape[1:] == self._shape:
            self._errors += np.abs(both[1] - both[0]).sum(0)
            self._windows += len(truth)
            for row, *window in zip(rows[offset:].tolist(), *both, strict=False):
                if row in self._starts:
                    self._forecasts[self._starts[row]] = np.stack(window)

    def merge(self, other: "Points") -> None:
        self._take(other._sample, other._values)
        self._forecasts |= other._forecasts
        self._errors, self._windows = self._errors + other._errors, self._windows + other._windows

    def _take(self, points: np.ndarray, values: int) -> None:
        self._values += values
        if len(points):
            points = np.concatenate([self._sample, points])
            kept = points[:, 0].argpartition(_MOST_POINTS)[:_MOST_POINTS] if len(points) > _MOST_POINTS else slice(None)
            self._sample = points[kept]

    def sketch(self, data: Data, part: str, total: Tally) -> Sketch | None:
        sample, scale, columns = self._sample[self._sample[:, 0].argsort()], data.target_scale, len(total["squared"])
        entries = data.preprocessing.get("targets") or []
        names = [str(entry["name"]) for entry in entries if isinstance(entry, dict)] if scale else []
        if columns > _MOST_TARGETS and not scale:
            names = [f"all {columns:,} outputs"]
        elif len(names) != columns:
            names = [f"output {column}" for column in range(columns)] if columns > 1 else ["target"]
        means, units = (np.resize(side, columns) for side in ((scale.mean, scale.deviation) if scale else (0, 1)))
        targets, stride = [], self._shape[0] // _MOST_POINTS + 1
        for column, (name, mean, unit) in enumerate(zip(names[:_MOST_TARGETS], means, units, strict=False)):
            truth, prediction = (sample[sample[:, 1] == column, 2:] * unit + mean).T.tolist()
            target = {"name": name, "truth": truth, "prediction": prediction}
            if self._forecasts and self._windows == len(getattr(data, part)):
                starts, ahead = sorted(self._forecasts), np.arange(1, self._shape[0] + 1, stride)
                windows = np.stack([self._forecasts[start][:, ::stride, column] for start in starts], 1) * unit + mean
                target |= {"starts": starts, "ahead": ahead.tolist(), "windows": windows.tolist()}
                target["errors"] = (self._errors[::stride, column] * unit / self._windows).tolist()
            targets.append(target)
        return {"targets": targets, "columns": len(names), "values": self._values} if len(sample) else None


class Sketches:
    """What one rank has seen of a part, for each way in which the predictions could be read."""

    def __init__(self) -> None:
        self._by_reading: dict[Any, Any] = {}

    def add(self, data: Data, part: str, tally: Tally, rows: Tensor, offset: int) -> None:
        """`tally` is of the samples of a batch's `rows` from `offset` on."""
        for reading, pairs in tally.get(PAIRS, {}).items():
            if reading not in self._by_reading:
                self._by_reading[reading] = Points(data, part) if pairs.are_numbers else Confusions(pairs.outputs)
            self._by_reading[reading].add(pairs, rows, offset)


def sketch_of(of_ranks: list[Sketches], data: Data, part: str, total: Tally) -> Sketch | None:
    """By the reading that gave the metrics in `total`."""
    readings = (total[FITTING].tallies or {}) if FITTING in total else {None: total}
    reading = next(iter(readings), None)
    if not (found := [seen._by_reading[reading] for seen in of_ranks if reading in seen._by_reading.keys() & readings]):
        return None
    for other in found[1:]:
        found[0].merge(other)
    return found[0].sketch(data, part, readings[reading])  # type: ignore[no-any-return]


def _forecasts_to_show(data: Data, part: str) -> tuple[tuple[int, int], dict[int, int]]:
    """The shape of a window's targets, and by row the steps at which some forecasts start, one after the other."""
    windows, rows = getattr(data, part).dataset, getattr(data, part).rows
    if not isinstance(windows, Windows) or not data.target_scale:
        return (0, 0), {}
    if (groups := data.group_of_row(part)) is not None:
        rows = rows[groups[rows] == groups[rows[0]]]
    horizon, steps = len(windows.ahead), (windows.last[rows] - windows.last[rows[0]]).numpy()
    starts, place = dict[int, int](), 0
    while place < len(rows) and len(starts) < max(_STEPS_SHOWN // horizon, _FEWEST_FORECASTS):
        starts[int(rows[place])] = int(steps[place])
        place = max(int(steps.searchsorted(steps[place] + horizon)), place + 1)
    return (horizon, windows.targets.shape[-1]), starts

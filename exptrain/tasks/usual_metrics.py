"""The task's usual metrics where the loss is the user's or the model's own: those that fit every batch of a part."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from exptrain.data.base import Data
from exptrain.errors import ConfigError
from exptrain.tasks.base import FITTING, PAIRS, Baselines, Tally, Task, add_tallies
from exptrain.tasks.binary import Binary
from exptrain.tasks.classification import IGNORED_LABEL, Classification
from exptrain.tasks.regression import Regression
from exptrain.tasks.restoration import Restoration

TASKS: dict[str, type[Task]] = {
    "classification": Classification,
    "binary": Binary,
    "regression": Regression,
    "restoration": Restoration,
}
MODES = {name: mode for task in TASKS.values() for name, mode in task.modes.items()}

Reading = tuple[str, int | str]
"""A task, and a way in which it can read a prediction and a target."""


@dataclass(frozen=True)
class Fitting:
    """A tally for each reading that has fitted all batches so far, the best first. None before the first target."""

    tallies: dict[Reading, Tally] | None

    def __add__(self, other: "Fitting") -> "Fitting":
        if self.tallies is None or other.tallies is None:
            return other if self.tallies is None else self
        theirs = other.tallies
        return Fitting({key: add_tallies(ours, theirs[key]) for key, ours in self.tallies.items() if key in theirs})


class UsualMetrics:
    def __init__(self, data: Data, kind: str, *, batched: bool) -> None:
        self._data, self._batched, self._is_guess = data, batched, kind == "auto"
        self._kind = data.task if self._is_guess else kind
        self._tasks = {name: task(data, None, probabilities=False, batched=batched) for name, task in TASKS.items()}
        self._of_probabilities = Binary(data, None, probabilities=True, batched=batched)

    def tally(self, prediction: Tensor, target: Tensor) -> Tally:
        if not target.numel():
            return {FITTING: Fitting(None)}
        prediction, target = prediction.detach(), target.detach().to(prediction.device)
        if prediction.is_floating_point() and prediction.element_size() < 4:
            prediction = prediction.float()
        tallies: dict[Reading, Tally] = {}
        # A task that was guessed from the samples may be wrong about what the step or the collate function makes.
        for kind in dict.fromkeys([self._kind, *["classification"] * self._is_guess]):
            read = {"classification": self._as_classes, "binary": self._as_binary}.get(kind, self._as_numbers)
            with contextlib.suppress(ConfigError, RuntimeError, IndexError, ValueError):  # They do not fit.
                tallies |= {(kind, way): tally for way, tally in read(prediction, target)}
        pairs = {reading: one for reading, tally in tallies.items() for one in tally[PAIRS].values()}
        sums = {reading: add_tallies({}, tally) for reading, tally in tallies.items()}
        return {FITTING: Fitting(sums), PAIRS: pairs}

    def summarize(self, tally: Tally) -> dict[str, float]:
        for (kind, _), best in (tally.get(FITTING, Fitting(None)).tallies or {}).items():
            return self._tasks[kind].summarize(best)
        return {}

    def baselines(self, tally: Tally) -> Baselines:
        for (kind, _), best in (tally.get(FITTING, Fitting(None)).tallies or {}).items():
            return self._tasks[kind].of_constant(best)
        return {}

    def _as_classes(self, prediction: Tensor, target: Tensor) -> Iterator[tuple[int | str, Tally]]:
        task = self._tasks["classification"]
        assert isinstance(task, Classification)
        if target.is_floating_point() and self._kind != "classification":
            return
        if not prediction.is_floating_point():
            if prediction.shape == target.shape:
                yield "labels", task.tally_labels(prediction, target)
            return
        if prediction.ndim > 2 and prediction.shape[:-1] == target.shape:
            scores, labels = prediction.flatten(0, -2), target.flatten()
            if are_classes(labels, scores.shape[1]):
                last = task.tally(scores, labels.long())
                # With as many positions as classes, torch's own order comes first.
                with contextlib.suppress(ConfigError):
                    if self._batched:
                        yield "scores", task.tally(*task.align(prediction, target))
                yield "scores last", last
            return
        scores, labels = task.align(prediction, target)
        if labels.is_floating_point() or are_classes(labels, scores.shape[1]):
            yield "scores", task.tally(scores, labels)

    def _as_binary(self, prediction: Tensor, target: Tensor) -> Iterator[tuple[int | str, Tally]]:
        task = self._tasks["binary"]
        prediction, target = task.align(prediction.double(), target)
        if prediction.min() >= 0 and prediction.max() <= 1:
            yield "probabilities", self._of_probabilities.tally(prediction, target)
        yield "logits", task.tally(prediction, target)

    def _as_numbers(self, prediction: Tensor, target: Tensor) -> Iterator[tuple[int | str, Tally]]:
        if not prediction.is_floating_point():
            return
        task, scale = self._tasks[self._kind], self._data.target_scale
        prediction, target = task.align(prediction, target)
        tally = task.tally(prediction, target)
        columns = len(tally["squared"])
        if not scale or len(scale.deviation) in (1, columns):
            yield columns, tally
        if not scale and self._kind == "regression":  # For batches that differ in length.
            yield "one column", tally if columns == 1 else task.tally(prediction.flatten(), target.flatten())


def are_classes(labels: Tensor, classes: int) -> bool:
    return bool((((labels >= 0) & (labels < classes)) | (labels == IGNORED_LABEL)).all())

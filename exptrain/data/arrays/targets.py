"""From an array of targets to the task, the classes, and each sample's class index."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from exptrain.data.base import Fitted
from exptrain.data.labels import FEW_CLASSES, MOST_CLASSES, as_label, find_classes, guess_task
from exptrain.errors import ConfigError


@dataclass(frozen=True)
class EncodedTargets:
    task: str
    classes: list[Any] | None = None
    codes: np.ndarray | None = None
    """Each sample's index in `classes`, which is trained on instead of its target."""


def interpret(
    targets: np.ndarray, task: str, fitted: Fitted | None, ignored: int, place: Callable[[int], str], *, built_in: bool
) -> EncodedTargets:
    """Single-valued `targets` must all be given; of larger ones, some are enough. `place` names a row in errors."""
    if targets[0].size > 1:
        return EncodedTargets(_task_of_arrays(targets, task, place, built_in))
    distinct, inverse = np.unique(targets.reshape(-1), return_inverse=True)
    kind = distinct.dtype.kind
    if task == "auto":
        task = guess_task(distinct, max(FEW_CLASSES, len(targets) // 2))

    def first_with(index: Any) -> str:
        return f"{place(int(np.argmax(inverse == index)))} has the target {distinct[index].item()!r}"

    is_probability = kind in "biuf" and distinct[0] >= 0 and distinct[-1] <= 1
    if task not in ("classification", "binary") or (
        task == "binary" and is_probability and not (fitted and fitted.classes)
    ):
        if kind not in "biuf":
            raise ConfigError(f"task={task} needs numbers, but {first_with(0)}.")
        return EncodedTargets(task)
    if len(distinct) > MOST_CLASSES:
        raise ConfigError(f"The targets have over {MOST_CLASSES:,} different values. Try task=regression.")
    labels = [as_label(value) for value in distinct.tolist()]
    if None in labels:
        raise ConfigError(f"task={task} needs labels, but {first_with(labels.index(None))}. Try task=regression.")
    classes = (fitted.classes or [0, 1]) if fitted else _classes(labels, task, ignored)
    places = {label: index for index, label in enumerate(classes)}
    if task == "classification":
        places[ignored] = ignored
    for index, label in enumerate(labels):
        if label not in places:
            raise ConfigError(f"{first_with(index)}, which is none of the model's classes.")
    return EncodedTargets(task, classes, np.array([places[label] for label in labels], np.int64)[inverse])


def as_words(array: np.ndarray) -> np.ndarray:
    """Text labels, from text or from its UTF-8 bytes."""
    distinct, inverse = np.unique(array.reshape(-1), return_inverse=True)
    words = [word.decode(errors="backslashreplace") if isinstance(word, bytes) else word for word in distinct.tolist()]
    return np.array([word.strip() for word in words])[inverse].reshape(array.shape)


def _classes(labels: list[Any], task: str, ignored: int) -> list[Any]:
    classes = find_classes(labels, ignored) if task == "classification" else labels
    if len(classes) < 2 or (task == "binary" and len(classes) > 2):
        wanted = "two labels" if task == "binary" else "two labels or more"
        raise ConfigError(f"task={task} needs {wanted}, but the targets have {len(classes):,}: {classes[:5]}.")
    return classes


def _task_of_arrays(targets: np.ndarray, task: str, place: Callable[[int], str], built_in: bool) -> str:
    if targets.dtype.kind not in "biuf":
        raise ConfigError(f"{place(0)} has several texts as its target. Give one label, or a 0 or 1 for each label.")
    if task == "auto":
        if not (((targets == 0) | (targets == 1)).all() and targets.any()):
            return "regression"
        is_one_hot = targets.ndim == 2 and (targets.sum(1) == 1).all()
        return "classification" if is_one_hot else "binary"
    if task == "binary":
        wrong, wanted = ((targets < 0) | (targets > 1)).reshape(len(targets), -1).any(1), "values from 0 to 1"
    elif task == "classification" and built_in:
        # A built-in model gives an output for each value, so any others would be taken for probabilities.
        wrong = (np.abs(targets.sum(1) - 1) > 1e-3).reshape(len(targets), -1).any(1)
        wanted = "one label, or probabilities that add up to 1,"
    else:
        return task
    if wrong.any():
        raise ConfigError(f"task={task} needs {wanted} as each target, but {place(int(wrong.argmax()))} has others.")
    return task

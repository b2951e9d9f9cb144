"""Encodes target columns for training, and decodes predictions into the user's labels and units."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from exptrain.data.base import Scale
from exptrain.data.labels import FEW_CLASSES, guess_task
from exptrain.data.prediction_table import prediction_columns
from exptrain.data.tabular.inputs import moments
from exptrain.data.tabular.kinds import Entry, Parsed
from exptrain.errors import ConfigError
from exptrain.system.wording import listed

_MOST_CLASSES = 10_000
_ROWS_A_CLASS = 5
_NO_AND_YES = (("no", "yes"), ("false", "true"), ("n", "y"), ("f", "t"), ("nein", "ja"))


class TargetEncoder:
    def __init__(self, task: str, entries: list[Entry]) -> None:
        self.task, self.entries = task, entries

    @classmethod
    def fit(cls, task: str, columns: Sequence[Parsed], training: np.ndarray) -> "TargetEncoder":
        """Scales come from the training rows. Classes come from all rows, so that every part has one mapping."""
        entries = []
        for parsed in columns:
            entry: Entry = {"name": parsed.column.name, "kind": parsed.kind}
            entry |= {"unit": parsed.unit} if parsed.unit else {}
            if task == "regression":
                entry |= moments(parsed, training)
            elif parsed.spelled:
                values = _classes(parsed, task)
                entry |= {"values": values, "classes": [parsed.spelled.get(value, str(value)) for value in values]}
            else:
                entry["classes"] = _classes(parsed, task)
            entries.append(entry)
        return cls(task, entries)

    @property
    def names(self) -> list[str]:
        return [entry["name"] for entry in self.entries]

    @property
    def classes(self) -> list[Any] | None:
        return self.entries[0].get("classes") if len(self.entries) == 1 else None

    @property
    def scale(self) -> Scale | None:
        if self.task != "regression":
            return None
        return Scale([entry["mean"] for entry in self.entries], [entry["deviation"] for entry in self.entries])

    def note(self) -> str:
        if self.task == "regression":
            return f"Targets, standardised for training: {listed(self.names)}."
        if self.task == "binary":
            return "Targets: " + listed([f"{e['name']} (1 is {e['classes'][1]})" for e in self.entries]) + "."
        other = " task=regression treats them as amounts." if self.entries[0]["kind"] == "number" else ""
        return f"Target {self.names[0]}, with the classes {listed(self.classes or [])}.{other}"

    def encode(self, columns: Sequence[Parsed], rows: np.ndarray) -> np.ndarray:
        """Of shape (rows, targets): standardised values or places among the classes, and NaN where missing."""
        encoded = np.empty((len(rows), len(columns)))
        for index, (entry, parsed) in enumerate(zip(self.entries, columns, strict=True)):
            if self.task == "regression":
                encoded[:, index] = (parsed.values[rows] - entry["mean"]) / entry["deviation"]
            else:
                encoded[:, index] = _places(parsed, entry.get("values") or entry["classes"])[rows]
        return encoded

    def as_tensor(self, encoded: np.ndarray, dtype: torch.dtype) -> Tensor:
        values = torch.from_numpy(np.nan_to_num(encoded))
        return values[:, 0].long() if self.task == "classification" else values.to(dtype)

    def decode(self, predicted: np.ndarray) -> dict[str, Any]:
        """Columns for predictions of shape (count, classes) or (count, targets)."""
        if self.task == "classification":
            return prediction_columns(predicted, self.task, self.classes, self.names[0])
        columns: dict[str, Any] = {}
        for entry, values in zip(self.entries, predicted.T, strict=True):
            if self.task == "regression":
                columns[entry["name"]] = values.astype(np.float64) * entry["deviation"] + entry["mean"]
            else:
                label, probability = prediction_columns(values, self.task, entry["classes"], entry["name"]).values()
                shown = entry["classes"][1] if self.classes else entry["name"]
                columns |= {entry["name"]: label, f"p({shown})": probability}
        return columns

    @property
    def outputs(self) -> int:
        return len(self.classes or []) if self.task == "classification" else len(self.entries)


def choose_task(asked: str, columns: Sequence[Parsed], *, whole_numbers_are_classes: bool) -> str:
    if asked == "restoration":
        raise ConfigError("task=restoration is for images and signals. For columns of numbers, use task=regression.")
    for parsed in columns:
        if not parsed.is_present.any():
            raise ConfigError(f"data.targets: the column {parsed.column.name} has no values.")
        if parsed.kind == "date":
            raise ConfigError(f"data.targets: {parsed.column.name} holds dates, which cannot be predicted.")
    task = asked
    if asked == "auto" and all(parsed.kind == "number" for parsed in columns) and not whole_numbers_are_classes:
        task = "regression"
    elif asked == "auto" and len(columns) == 1:
        distinct, most = _distinct(columns[0]), min(FEW_CLASSES, max(len(columns[0].values) // _ROWS_A_CLASS, 2))
        task = guess_task(np.array(distinct), most if len(distinct) > 1 else 0)
    elif asked == "auto":
        task = "binary" if all(_is_yes_or_no(parsed) for parsed in columns) else "regression"
    if task == "classification" and len(columns) > 1:
        raise ConfigError("task=classification takes one column in data.targets. For several labels, use task=binary.")
    for parsed in columns:
        if task == "regression" and parsed.texts:
            advice = "For task=classification, name this target alone."
            parsed.column.refuse(parsed.is_present, f"is text, and task=regression needs numbers. {advice}")
    return task


def _distinct(parsed: Parsed) -> list[Any]:
    if parsed.texts:
        return parsed.texts.labels
    values = np.unique(parsed.values[parsed.is_present])
    return [int(value) for value in values] if (values % 1 == 0).all() else values.tolist()


def _is_yes_or_no(parsed: Parsed) -> bool:
    if parsed.texts:
        return len(parsed.texts.keys) <= 2
    return bool(np.isin(parsed.values[parsed.is_present], (0, 1)).all())


def _classes(parsed: Parsed, task: str) -> list[Any]:
    name, classes = parsed.column.name, _distinct(parsed)
    if task == "binary":
        if not parsed.texts and set(classes) <= {0, 1}:
            return [0, 1]
        for pair in _NO_AND_YES:
            spelled = {str(label).lower(): label for label in classes}
            if len(spelled) == len(classes) and spelled.keys() <= set(pair):
                return [spelled.get(word, word) for word in pair]
        if len(classes) != 2:
            raise ConfigError(
                f"task=binary needs two labels, but {name} has {len(classes):,}: {listed(classes)}. "
                "Use task=classification."
            )
    if len(classes) < 2:
        raise ConfigError(f"data.targets: {name} is {classes[0]} in every row, so there is nothing to learn.")
    if len(classes) > _MOST_CLASSES or len(classes) > max(FEW_CLASSES, len(parsed.values) / 2):
        advice = "Name a column of labels." if parsed.texts else "Try task=regression."
        raise ConfigError(f"data.targets: {name} has {len(classes):,} different values, too many for classes. {advice}")
    return classes


def _places(parsed: Parsed, classes: list[Any]) -> np.ndarray:
    if parsed.texts:
        places = parsed.texts.places_in([parsed.texts.key_of(label) for label in classes], unknown=-1, missing=-1)
    else:
        places = np.searchsorted(classes, parsed.values).clip(max=len(classes) - 1)
        places[np.array(classes)[places] != parsed.values] = -1
    unknown = (places < 0) & parsed.is_present
    parsed.column.refuse(unknown, f"is none of the classes that the model knows: {listed(classes)}.")
    return np.where(places < 0, np.nan, places)

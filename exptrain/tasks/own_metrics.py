"""`task.metrics`: the user's own, as torchmetrics objects or as functions of all predictions and targets.

A metric whose state is sums is added up over the ranks. Any other gets all the batches, in order, on rank 0.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from exptrain.config import targets
from exptrain.config.settings import Spec
from exptrain.data.loading.nested import map_leaves
from exptrain.errors import ConfigError
from exptrain.system.wording import MOST_SHOWN_VALUES
from exptrain.tasks.base import Tally, add_tallies

_MOST_LOGGED = 1000
"""A longer vector goes only to a file."""


@dataclass
class Observations:
    """What one rank has seen of a part."""

    sums: dict[str, Tally] = field(default_factory=dict)
    batches: list[tuple[int, Tensor, Tensor]] = field(default_factory=list)
    """The first row, the predictions and the targets of each."""


class OwnMetrics:
    def __init__(self, specs: Mapping[str, str | Spec]) -> None:
        if "loss" in specs:
            raise ConfigError("task.metrics.loss: that name is taken. Choose another.")
        self._metrics: dict[str, Any] = {
            name: targets.callable_of(spec, f"task.metrics.{name}") for name, spec in specs.items()
        }
        self._summed = {name: metric for name, metric in self._metrics.items() if _is_made_of_sums(metric)}
        for metric in filter(_has_state, self._metrics.values()):
            for part in getattr(metric, "modules", list)():
                part.sync_on_compute = part._to_sync = False  # It would wait for the other ranks, under gloo.

    def __bool__(self) -> bool:
        return bool(self._metrics)

    def mode_of(self, name: str) -> str | None:
        higher = getattr(self._metrics.get(name.partition("/")[0]), "higher_is_better", None)
        return None if higher is None else "max" if higher else "min"

    def observe(self, observations: Observations, row: int, prediction: Tensor, target: Tensor) -> None:
        for name, metric in self._summed.items():
            metric.reset()
            metric.update(prediction, target)
            observations.sums[name] = add_tallies(observations.sums.get(name, {}), metric.metric_state)
        if len(self._summed) < len(self._metrics):
            observations.batches.append((row, prediction.clone(), target.clone()))

    def values(self, of_ranks: list[Observations]) -> dict[str, float]:
        return self.values_and_files(of_ranks)[0]

    def values_and_files(self, of_ranks: list[Observations]) -> tuple[dict[str, float], dict[str, Any]]:
        """The numbers to log, and the metrics of many values in their shapes. Call it on a rank that has evaluated."""
        batches = [batch[1:] for batch in sorted((b for e in of_ranks for b in e.batches), key=lambda batch: batch[0])]
        values: dict[str, float] = {}
        files: dict[str, Any] = {}
        for name in self._metrics:
            try:
                value = _as_tensors(self._value(name, of_ranks, batches))
                values |= _named(name, value)
                if _count(value) > MOST_SHOWN_VALUES:
                    files[name] = map_leaves(value, Tensor.tolist)
            except Exception as error:
                error.add_note(f"computing task.metrics.{name}")
                raise
        return values, files

    def _value(self, name: str, of_ranks: list[Observations], batches: list[tuple[Tensor, Tensor]]) -> Any:
        metric = self._metrics[name]
        if not _has_state(metric):
            if len({(prediction.shape[1:], target.shape[1:]) for prediction, target in batches}) > 1:
                raise ConfigError(
                    f"task.metrics.{name} is a function of all predictions at once, but they differ in shape. "
                    "Flatten them in task.step, or use an object with update, compute and reset."
                )
            predictions, truths = (torch.cat(side) for side in zip(*batches, strict=True))
            return metric(truths, predictions) if _takes_truth_first(metric) else metric(predictions, truths)
        if name in self._summed:
            for state in metric.metric_state:
                setattr(metric, state, sum(seen.sums[name][state] for seen in of_ranks if name in seen.sums))
        else:
            metric.reset()
            for batch in batches:
                metric.update(*batch)
        return metric.compute()


def _has_state(metric: Any) -> bool:
    return all(callable(getattr(metric, method, None)) for method in ("update", "compute", "reset"))


def _is_made_of_sums(metric: Any) -> bool:
    reductions = getattr(metric, "_reductions", None)
    return bool(
        reductions
        and not list(metric.children())
        and all(getattr(reduce, "__name__", "") == "dim_zero_sum" for reduce in reductions.values())
        and all(isinstance(start, Tensor) and not start.any() for start in metric._defaults.values())
    )


def _takes_truth_first(function: Callable[..., Any]) -> bool:
    """As scikit-learn's do."""
    return next(iter(targets.parameters_of(function)), None) == "y_true"


def _as_tensors(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(part): _as_tensors(item) for part, item in value.items()}
    return torch.as_tensor(value, dtype=torch.float64)


def _count(value: Any) -> int:
    return sum(map(_count, value.values())) if isinstance(value, Mapping) else int(value.numel())


def _named(name: str, value: Any) -> dict[str, float]:
    if isinstance(value, Mapping):
        return {key: number for part, item in value.items() for key, number in _named(f"{name}/{part}", item).items()}
    numbers = value.flatten().tolist() if value.numel() <= _MOST_LOGGED else []
    return {name: numbers[0]} if len(numbers) == 1 else {f"{name}/{n}": number for n, number in enumerate(numbers)}

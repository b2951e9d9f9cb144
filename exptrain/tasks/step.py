"""The user's own `step(model, batch)`, for whatever is not `loss(model(input), target)`."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from torch import Tensor, nn

from exptrain.config.targets import parameters_of
from exptrain.data.base import Data
from exptrain.errors import ConfigError
from exptrain.tasks.base import FITTING, PAIRS, Baselines, Loss, Observer, Position, Tally, Task, as_number, ratio
from exptrain.tasks.usual_metrics import MODES, UsualMetrics

_FOR_OWN_METRICS = ("prediction", "target")
_NO_MEANS = ("weight", FITTING, PAIRS)


class UserStep(Task):
    modes: ClassVar = MODES

    def __init__(
        self, data: Data, loss: Callable[..., Tensor] | None, *, probabilities: bool, batched: bool, kind: str = "auto"
    ) -> None:
        super().__init__(data, loss, probabilities=probabilities, batched=batched)
        self._usual = UsualMetrics(data, kind, batched=batched)

    def default_loss(self) -> Callable[..., Tensor]:
        raise ConfigError("task.step must name a function step(model, batch).")

    def loss(self, model: nn.Module, batch: Any, count: int) -> Loss:
        values = self._step(model, batch)
        loss, weight = values.pop("loss"), _as_float(values.pop("weight", count))
        return Loss(loss, weight, {name: _as_float(v) for name, v in _means(values).items() if _is_number(v)})

    def measure(self, model: nn.Module, batch: Any, count: int, observer: Observer | None = None) -> Tally:
        values = self._step(model, batch)
        weight = float(values.pop("weight", count))
        if observer:
            if not all(isinstance(values.get(name), Tensor) for name in _FOR_OWN_METRICS):
                raise ConfigError("For task.metrics, task.step must also return the tensors 'prediction' and 'target'.")
            observer(*(values[name].detach().cpu() for name in _FOR_OWN_METRICS))
        means = _means(values)
        for name in (name for name, value in means.items() if not _is_number(value)):
            raise ConfigError(f"task.step returned {name!r}, which is not one number. Return its mean, or drop it.")
        tally = {name: self.total(_as_float(value), weight) for name, value in means.items()} | {"weight": weight}
        has_pair = len(means) < len(values)
        return tally | self._usual.tally(values["prediction"], values["target"]) if has_pair else tally

    def summarize(self, tally: Tally) -> dict[str, float]:
        own = {name: ratio(total, tally["weight"]) for name, total in tally.items() if name not in _NO_MEANS}
        return own | {name: value for name, value in self._usual.summarize(tally).items() if name not in own}

    def baselines(self, tally: Tally) -> Baselines:
        return self._usual.baselines(tally)

    @property
    def uses_position(self) -> bool:
        return bool(self._wanted)

    @functools.cached_property
    def _wanted(self) -> list[str]:
        """The parameters that get the run's position. One with a value, from the config or as its default, keeps it."""
        function = self.criterion.forward if isinstance(self.criterion, nn.Module) else self.criterion
        parameters = list(parameters_of(function).values())[2:]
        return [
            p.name for p in parameters if p.name in Position._fields and (p.default is p.empty or p.default is None)
        ]

    def _step(self, model: nn.Module, batch: Any) -> dict[str, Any]:
        result = self.criterion(model, batch, **{name: getattr(self.position, name) for name in self._wanted})
        values = dict(result) if isinstance(result, Mapping) else {"loss": result}
        if not isinstance(values.get("loss"), Tensor) or values["loss"].numel() != 1:
            raise ConfigError("task.step must return the mean loss as a tensor, or a dict that has it as 'loss'.")
        return values


def _means(values: dict[str, Any]) -> dict[str, Any]:
    is_pair = all(isinstance(values.get(name), Tensor) and values[name].ndim for name in _FOR_OWN_METRICS)
    return {name: value for name, value in values.items() if not (is_pair and name in _FOR_OWN_METRICS)}


def _is_number(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1
    return hasattr(value, "__float__") and getattr(value, "size", 1) == 1


def _as_float(value: Any) -> float:
    return number if isinstance(number := as_number(value), Tensor) else float(number)

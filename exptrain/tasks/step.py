"""The user's own `step(model, batch)`, for whatever is not `loss(model(input), target)`."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from torch import Tensor, nn

from exptrain.errors import ConfigError
from exptrain.tasks.base import Tally, Task, ratio


class UserStep(Task):
    modes: ClassVar = {"loss": "min", "accuracy": "max"}

    def default_loss(self) -> Callable[..., Tensor]:
        raise ConfigError("task.step must name a function step(model, batch).")

    def loss(self, model: nn.Module, batch: Any, count: int) -> tuple[Tensor, float]:
        values = self._step(model, batch)
        return values["loss"], float(values.get("weight", count))

    def measure(self, model: nn.Module, batch: Any, count: int) -> Tally:
        values = dict(self._step(model, batch))
        weight = float(values.pop("weight", count))
        return {name: self.total(float(value), weight) for name, value in values.items()} | {"weight": weight}

    def summarize(self, tally: Tally) -> dict[str, float]:
        return {name: ratio(total, tally["weight"]) for name, total in tally.items() if name != "weight"}

    def _step(self, model: nn.Module, batch: Any) -> Mapping[str, Any]:
        result = self.criterion(model, batch)
        values = result if isinstance(result, Mapping) else {"loss": result}
        if not isinstance(values.get("loss"), Tensor) or values["loss"].numel() != 1:
            raise ConfigError("task.step must return the mean loss as a tensor, or a dict that has it as 'loss'.")
        return values

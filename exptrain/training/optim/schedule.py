"""The learning rate as a function of the step and of past validations, so it needs no state to be saved."""

import inspect
import warnings
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from exptrain.config import targets
from exptrain.config.settings import Scheduler, Trainer
from exptrain.errors import ConfigError
from exptrain.training.length import RunLength

SCHEDULED = ("lr", "momentum", "betas")
Hyperparameters = list[dict[str, Any]]
"""The scheduled values of each parameter group at one step."""


@dataclass(frozen=True)
class ScheduleFactory:
    settings: Scheduler
    trainer: Trainer
    steps_per_epoch: int
    mode: str
    """Whether the monitored metric is best at its `min` or its `max`."""

    @property
    def length(self) -> int:
        """How often the scheduler is stepped in the whole run."""
        run = RunLength(self.trainer, self.steps_per_epoch)
        return {"step": run.steps, "epoch": run.epochs, "validation": run.validations}[self.settings.interval]

    def refuse_if_too_short(self) -> None:
        """OneCycleLR raises when it is stepped past its end, which would be late to find out."""
        if (total := self.settings.spec.get("total_steps")) is not None and total < self.length:
            raise ConfigError(f"scheduler.total_steps={total}, but the run takes {self.length}.")

    def build(self, optimizer: Optimizer) -> Any:
        spec = {name: value for name, value in self.settings.spec.items() if value is not None}
        if "_target_" not in spec:
            return None
        target, groups = targets.locate(spec["_target_"], "scheduler._target_"), optimizer.param_groups
        if inspect.isclass(target) and issubclass(target, ReduceLROnPlateau) and self.settings.interval != "validation":
            raise ConfigError("A plateau scheduler needs scheduler.interval=validation.")
        offered: dict[str, Any] = {"T_max": self.length, "total_steps": None if "epochs" in spec else self.length}
        if target is ReduceLROnPlateau:
            offered["mode"] = self.mode
        if not {"momentum", "betas"} & optimizer.defaults.keys():
            offered["cycle_momentum"] = False
        for name in ("max_lr", "base_lr") if len(groups) > 1 and groups[0]["lr"] else ():
            if isinstance(spec.get(name), int | float):  # torch would give every group this one rate.
                spec[name] = [spec[name] * group["lr"] / groups[0]["lr"] for group in groups]
        for name in ("step_size", "T_max"):
            if not isinstance(spec.get(name, 1), int | float) or spec.get(name, 1) < 1:
                raise ConfigError(f"scheduler.{name}={spec[name]}: should be at least 1.")
        # A worker may have to advance the schedule before its own first step, which torch would warn about.
        warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler.step\(\)` before")
        scheduler = targets.bind(spec, "scheduler", **offered)
        with targets.blamed_on(f"scheduler ({spec['_target_']})"):
            return scheduler(optimizer)


class Schedule:
    def __init__(self, optimizer: Optimizer, group_names: list[str], factory: ScheduleFactory | None) -> None:
        self._optimizer, self._group_names, self._ticks = optimizer, group_names, 0
        self._scheduler: Any = factory.build(optimizer) if factory else None
        self.is_active = self._scheduler is not None
        self._steps_per_tick = factory and {"step": 1, "epoch": factory.steps_per_epoch}.get(factory.settings.interval)

    def rates(self) -> dict[str, float]:
        """As they are logged."""
        names = ["lr", *(f"lr/{name}" for name in self._group_names)]
        return {name: float(group["lr"]) for name, group in zip(names, self._optimizer.param_groups, strict=False)}

    def advance_to(self, step: int) -> None:
        """Sets the values for the step that follows `step` finished ones, however many workers took those."""
        if self.is_active and self._steps_per_tick:
            while self._ticks < step // self._steps_per_tick:
                self._scheduler.step()
                self._ticks += 1

    def observe(self, validated: float) -> None:
        if isinstance(self._scheduler, ReduceLROnPlateau):
            self._scheduler.step(validated)
        elif self.is_active and not self._steps_per_tick:
            self._scheduler.step()

    def replay(self, steps: int, validated: list[float]) -> None:
        """Brings a new schedule to where it was after so many steps and these validations."""
        self.advance_to(steps - 1)
        for value in validated:
            self.observe(value)

    def record(self, steps: range) -> list[Hyperparameters]:
        """Advances through `steps` and returns each one's values, for clients that all go through the same steps."""
        recorded: list[Hyperparameters] = []
        for step in steps:
            ticks = self._ticks
            self.advance_to(step)
            recorded.append(recorded[-1] if recorded and ticks == self._ticks else self._current())
        return recorded

    def apply(self, hyperparameters: Hyperparameters) -> None:
        for group, values in zip(self._optimizer.param_groups, hyperparameters, strict=True):
            group.update(values)

    def _current(self) -> Hyperparameters:
        return [{key: group[key] for key in SCHEDULED if key in group} for group in self._optimizer.param_groups]

"""The learning rate as a function of the step and of past validations, so it needs no state to be saved."""

import warnings
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from exptrain.config.settings import Scheduler, Trainer
from exptrain.errors import ConfigError
from exptrain.training.length import RunLength
from exptrain.training.optim.schedulers import build_scheduler, is_kind_of, refuse_early_end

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
    def warmup_steps(self) -> int:
        warmup = self.settings.warmup or 0
        return warmup if isinstance(warmup, int) else round(warmup * self._run.steps)

    @property
    def steps_per_interval(self) -> int:
        steps = {"step": 1, "epoch": self.steps_per_epoch, "validation": self._run.steps_per_validation}
        return steps[self.settings.interval]

    @property
    def warmup_intervals(self) -> int:
        """The steps, epochs or validations that end within the warm-up. The scheduler is not stepped after those."""
        return self.warmup_steps // self.steps_per_interval

    @property
    def length(self) -> int:
        """How often the scheduler is stepped in the whole run."""
        return max(-(-self._run.steps // self.steps_per_interval) - self.warmup_intervals, 1)

    @property
    def _run(self) -> RunLength:
        return RunLength(self.trainer, self.steps_per_epoch)

    def refuse_if_too_short(self) -> None:
        refuse_early_end(self.settings.spec, "scheduler", self.length)

    def notes(self) -> list[str]:
        """A warm-up that is too long is no error, since the run may be a trial, or be made longer later."""
        if self.warmup_steps <= self._run.steps:
            return []
        return [f"The run's {self._run.steps:,} steps end within the {self.warmup_steps:,} of scheduler.warmup."]

    def build(self, optimizer: Optimizer) -> Any:
        spec = self.settings.spec
        if spec.get("_target_") is None:
            return None
        if is_kind_of(spec, "scheduler", ReduceLROnPlateau) and self.settings.interval != "validation":
            raise ConfigError("A plateau scheduler needs scheduler.interval=validation.")
        # A worker may have to advance the schedule before its own first step, which torch would warn about.
        warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler.step\(\)` before")
        return build_scheduler(spec, "scheduler", optimizer, self.length, self.mode)


class Schedule:
    def __init__(self, optimizer: Optimizer, group_names: list[str], factory: ScheduleFactory | None) -> None:
        self._optimizer, self._group_names = optimizer, group_names
        self._full_rates = self._group_rates()
        self._scheduler: Any = factory.build(optimizer) if factory else None
        self._steps_per_tick = factory and factory.settings.interval != "validation" and factory.steps_per_interval
        self._warmup_steps = factory.warmup_steps if factory else 0
        self._ticks = self._skipped = factory.warmup_intervals if factory else 0
        self._step = self._validations = 0
        self._rates_after_warmup = self._group_rates()
        if self._is_warming_up:
            self._warm_up()

    @property
    def is_active(self) -> bool:
        """Whether the rates are still the schedule's to set."""
        return self._scheduler is not None or self._is_warming_up

    @property
    def is_stock(self) -> bool:
        """Whether the scheduler, if any, runs none of the user's code, and so changes only the optimizer's values."""
        return self._scheduler is None or _is_stock(self._scheduler)

    def rates(self) -> dict[str, float]:
        """As they are logged."""
        names = ["lr", *(f"lr/{name}" for name in self._group_names)]
        return {name: float(group["lr"]) for name, group in zip(names, self._optimizer.param_groups, strict=False)}

    def advance_to(self, step: int) -> None:
        """Sets the values for the step that follows `step` finished ones, however many workers took those."""
        if self._is_warming_up and step > self._step:
            self._step = step
            self._warm_up()
        if self._scheduler is not None and self._steps_per_tick:
            while self._ticks < step // self._steps_per_tick:
                self._scheduler.step()
                self._ticks += 1

    def observe(self, validated: float) -> None:
        self._validations += 1
        if self._scheduler is None or self._steps_per_tick or self._validations <= self._skipped:
            return
        if self._is_warming_up:  # The last step of a short run is validated out of turn.
            self._set_rates(self._rates_after_warmup)
        self._scheduler.step(*([validated] if isinstance(self._scheduler, ReduceLROnPlateau) else []))
        if self._is_warming_up:
            self._rates_after_warmup = self._group_rates()
            self._warm_up()

    def replay(self, steps: int, validated: list[float]) -> None:
        """Brings a new schedule to where it was after so many steps and these validations."""
        self.advance_to(steps - 1)
        for value in validated:
            self.observe(value)

    def record(self, steps: range) -> list[Hyperparameters]:
        """Advances through `steps` and returns each one's values, for clients that all go through the same steps."""
        recorded: list[Hyperparameters] = []
        for step in steps:
            before = self._ticks, self._step
            self.advance_to(step)
            is_unchanged = recorded and before == (self._ticks, self._step)
            recorded.append(recorded[-1] if is_unchanged else self._current())
        return recorded

    def apply(self, hyperparameters: Hyperparameters) -> None:
        for group, values in zip(self._optimizer.param_groups, hyperparameters, strict=True):
            group.update(values)

    def _current(self) -> Hyperparameters:
        return [{key: group[key] for key in SCHEDULED if key in group} for group in self._optimizer.param_groups]

    @property
    def _is_warming_up(self) -> bool:
        return self._step < self._warmup_steps

    def _warm_up(self) -> None:
        """At its end the scheduler gets its own rates back, since most compute the next rate from the last."""
        rising = [rate * ((self._step + 1) / self._warmup_steps) for rate in self._full_rates]
        self._set_rates(rising if self._is_warming_up else self._rates_after_warmup)

    def _group_rates(self) -> list[Any]:
        return [group.get("lr") for group in self._optimizer.param_groups]

    def _set_rates(self, rates: list[Any]) -> None:
        for group, rate in zip(self._optimizer.param_groups, rates, strict=False):
            group["lr"] = rate


def _is_stock(part: Any) -> bool:
    """Of a scheduler, or of what one holds, such as other schedulers or LambdaLR's functions."""
    if isinstance(part, list | tuple):
        return all(map(_is_stock, part))
    is_known = (getattr(part, "__module__", None) or "").startswith(("torch.", "exptrain."))
    if isinstance(part, LRScheduler):
        return is_known and all(map(_is_stock, vars(part).values()))
    return is_known or not callable(part)

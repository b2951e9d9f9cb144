"""The learning rate as a function of the step and of past validations, so it needs no state to be saved."""

import inspect
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from exptrain.config import targets
from exptrain.errors import ConfigError
from exptrain.training.job import Job
from exptrain.training.optim.param_groups import group_options

SCHEDULED = ("lr", "momentum", "betas")
Setting = list[dict[str, Any]]
"""The scheduled values of each parameter group at one step."""


class Schedule:
    def __init__(self, job: Job, optimizer: Optimizer, steps_per_epoch: int) -> None:
        self._optimizer = optimizer
        self._interval = job.settings.scheduler.interval
        self._steps_per_tick = {"step": 1, "epoch": steps_per_epoch}.get(self._interval)
        self._ticks, self._group_names = 0, list(group_options(job.settings))
        self._scheduler = self._build(job, steps_per_epoch) if job.settings.scheduler.spec.get("_target_") else None

    @property
    def lr(self) -> float:
        return float(self._optimizer.param_groups[0]["lr"])

    def rates(self) -> dict[str, float]:
        """As they are logged."""
        named = zip(self._group_names, self._optimizer.param_groups[1:], strict=False)
        return {"lr": self.lr} | {f"lr/{name}": float(group["lr"]) for name, group in named}

    def advance_to(self, step: int) -> None:
        """Sets the values for the step that follows `step` finished ones, however many workers took those."""
        if self._scheduler is not None and self._steps_per_tick:
            while self._ticks < step // self._steps_per_tick:
                self._scheduler.step()
                self._ticks += 1

    def observe(self, validated: float) -> None:
        if isinstance(self._scheduler, ReduceLROnPlateau):
            self._scheduler.step(validated)
        elif self._scheduler is not None and self._interval == "validation":
            self._scheduler.step()

    def settings_for(self, steps: range) -> list[Setting]:
        """Advances through `steps` and keeps their values, for learners that each go through the same stretch."""
        settings: list[Setting] = []
        for step in steps:
            ticks = self._ticks
            self.advance_to(step)
            settings.append(settings[-1] if settings and ticks == self._ticks else self._current())
        return settings

    def apply(self, setting: Setting) -> None:
        for group, values in zip(self._optimizer.param_groups, setting, strict=True):
            group.update(values)

    def _current(self) -> Setting:
        return [{key: group[key] for key in SCHEDULED if key in group} for group in self._optimizer.param_groups]

    def _build(self, job: Job, steps_per_epoch: int) -> Any:
        spec = {name: value for name, value in job.settings.scheduler.spec.items() if value is not None}
        target = targets.locate(spec["_target_"], "scheduler._target_")
        if inspect.isclass(target) and issubclass(target, ReduceLROnPlateau) and self._interval != "validation":
            raise ConfigError("A plateau scheduler needs scheduler.interval=validation.")
        ticks = _ticks(job, steps_per_epoch)
        offered: dict[str, Any] = {"T_max": ticks, "total_steps": None if "epochs" in spec else ticks}
        if target is ReduceLROnPlateau:
            offered["mode"] = job.traits.mode
        if not {"momentum", "betas"} & self._optimizer.defaults.keys():
            offered["cycle_momentum"] = False
        for name in ("max_lr", "base_lr") if self._group_names and self.lr else ():
            if isinstance(spec.get(name), int | float):  # torch would give every group this one rate.
                spec[name] = [spec[name] * group["lr"] / self.lr for group in self._optimizer.param_groups]
        for name in ("step_size", "T_max"):
            if not isinstance(spec.get(name, 1), int | float) or spec.get(name, 1) < 1:
                raise ConfigError(f"scheduler.{name}={spec[name]}: should be at least 1.")
        # A worker may have to advance the schedule before its own first step, which torch would warn about.
        self._optimizer._opt_called = True  # type: ignore[attr-defined]
        scheduler = targets.bind(spec, "scheduler", **offered)
        with targets.blamed_on(f"scheduler ({spec['_target_']})"):
            return scheduler(self._optimizer)


def refuse_short_schedule(job: Job, steps_per_epoch: int) -> None:
    """OneCycleLR raises when it is stepped past its end, which would be late to find out."""
    total, ticks = job.settings.scheduler.spec.get("total_steps"), _ticks(job, steps_per_epoch)
    if total is not None and total < ticks:
        raise ConfigError(f"scheduler.total_steps={total}, but the run takes {ticks}.")


def _ticks(job: Job, steps_per_epoch: int) -> int:
    trainer = job.settings.trainer
    validations = -(-trainer.epochs // trainer.validate_every_epochs)
    ticks = {"step": trainer.epochs * steps_per_epoch, "epoch": trainer.epochs, "validation": validations}
    return ticks[job.settings.scheduler.interval]

"""How far a run has come, and its best model so far. Every rank holds the same and so decides alike."""

import bisect
import math
from dataclasses import dataclass, field
from typing import Any, Literal

from exptrain.config.settings import Trainer
from exptrain.errors import TrainingError
from exptrain.training.length import RunLength


def crossed(before: int, after: int, every: int | None) -> bool:
    """Whether a multiple of `every` lies in (before, after]."""
    return every is not None and after // every > before // every


@dataclass
class Progress:
    trainer: Trainer
    mode: str
    steps_per_epoch: int
    step: int = 0
    validations: list[tuple[int, dict[str, float]]] = field(default_factory=list)
    """The step and the metrics of each. Without a validation part the metrics are empty."""
    stopped_by: Literal["hook", "max_time"] | None = None

    def __post_init__(self) -> None:
        self.length = RunLength(self.trainer, self.steps_per_epoch)
        self._steps, self._steps_per_validation = self.length.steps, self.length.steps_per_validation
        self._best = 0
        """The place of the best validation. The earliest of equals is the best; with nothing to go by, the last."""
        self._kept: list[int] = []
        """The places of the validations whose weights `trainer.keep` keeps, best first."""

    def state(self) -> dict[str, Any]:
        by_epoch = [(self._epoch_of(step), metrics) for step, metrics in self.validations]
        return {"step": self.step, "validations": by_epoch, "validated_steps": [step for step, _ in self.validations]}

    def load(self, saved: dict[str, Any]) -> None:
        steps = saved.get("validated_steps") or [epoch * self.steps_per_epoch for epoch, _ in saved["validations"]]
        for self.step, (_, metrics) in zip(steps, saved["validations"], strict=True):
            self.add_validation(metrics)
        self.step = saved["step"]

    @property
    def epoch(self) -> int:
        """The epoch of the last step, counting from 1."""
        return self._epoch_of(self.step)

    @property
    def ends_epoch(self) -> bool:
        return self.step % self.steps_per_epoch == 0

    @property
    def is_validated(self) -> bool:
        return bool(self.validations) and self.validations[-1][0] == self.step

    @property
    def validation_is_due(self) -> bool:
        last = self.validations[-1][0] if self.validations else 0
        may_validate = self.ends_epoch or bool(self.trainer.validate_every_steps)
        # The loop validates the last of `max_steps` by itself, so that a longer run need not know of it.
        is_final = last < self.step == self._steps and not self.trainer.max_steps
        return is_final or (may_validate and crossed(last, self.step, self._steps_per_validation))

    @property
    def needs_extra_validation(self) -> bool:
        return not self.is_validated and (bool(self.stopped_by) or self.step == self._steps)

    @property
    def monitored(self) -> list[float]:
        return [self.monitored_in(metrics) for _, metrics in self.validations if metrics]

    def monitored_in(self, metrics: dict[str, float]) -> float:
        return metrics[self.trainer.monitor.removeprefix("val/")]

    @property
    def since_best(self) -> int:
        """Validations since the best one."""
        return max(len(self.validations) - 1 - self._best, 0)

    @property
    def out_of_patience(self) -> bool:
        return self.trainer.patience is not None and self.since_best >= self.trainer.patience

    @property
    def is_over(self) -> bool:
        if self.step >= self._steps or self.stopped_by:
            return True
        return self.out_of_patience and (self.ends_epoch or self.is_validated)

    def add_validation(self, metrics: dict[str, float]) -> None:
        if math.isnan(metrics.get("loss", 0.0)):
            raise TrainingError(
                f"the validation loss is NaN at step {self.step}. Lower optimizer.lr, or check the validation data"
            )
        self.validations.append((self.step, metrics))
        self._best = min(self._best, len(self.validations) - 1, key=self._rank)
        if keep := self.trainer.keep:
            bisect.insort(self._kept, len(self.validations) - 1, key=self._rank)
            if keep != "all":
                del self._kept[keep:]

    @property
    def keeps_last_validation(self) -> bool:
        return self.trainer.keep == "all" or len(self.validations) - 1 in self._kept

    def kept_steps(self) -> list[int]:
        return [self.validations[place][0] for place in self._kept]

    def as_summary(self) -> dict[str, Any]:
        summary = {"epochs": self.step // self.steps_per_epoch, "steps": self.step, "stopped_by": self.stopped_by}
        if not self.validations:
            return summary
        step, metrics = self.validations[self._best]
        metric, value = (self.trainer.monitor, self.monitored_in(metrics)) if metrics else (None, None)
        best = {"metric": metric, "value": value, "epoch": self._epoch_of(step), "step": step, "mode": self.mode}
        return summary | {"best": best, "val": metrics, "stopped_early": self.out_of_patience and not self.stopped_by}

    def _rank(self, place: int) -> tuple[float, int]:
        if not (metrics := self.validations[place][1]) or self.trainer.best == "last":
            return -place, place
        value = self.monitored_in(metrics)
        return math.inf if math.isnan(value) else value if self.mode == "min" else -value, place

    def _epoch_of(self, step: int) -> int:
        return -(-step // self.steps_per_epoch)

"""How far a run has come, and its best model so far. Every rank holds the same and so decides alike."""

import math
from dataclasses import dataclass, field
from typing import Any

from exptrain.config.settings import Trainer
from exptrain.errors import TrainingError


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
    """The epoch and the metrics of each. Without a validation part the metrics are empty."""

    @property
    def epoch(self) -> int:
        """The epoch of the last step, counting from 1."""
        return -(-self.step // self.steps_per_epoch)

    @property
    def ends_epoch(self) -> bool:
        return self.step % self.steps_per_epoch == 0

    @property
    def validation_is_due(self) -> bool:
        last = self.validations[-1][0] if self.validations else 0
        is_final = last < self.epoch == self.trainer.epochs
        return self.ends_epoch and (is_final or crossed(last, self.epoch, self.trainer.validate_every_epochs))

    @property
    def monitored(self) -> list[float]:
        name = self.trainer.monitor.removeprefix("val/")
        return [metrics[name] for _, metrics in self.validations if metrics]

    @property
    def since_best(self) -> int:
        """Validations since the best one. The earliest of equals is the best; with nothing to go by, the last."""
        sign = 1 if self.mode == "min" else -1
        values = [math.inf if math.isnan(value) else sign * value for value in self.monitored]
        return len(values) - 1 - values.index(min(values)) if values else 0

    @property
    def out_of_patience(self) -> bool:
        return self.trainer.patience is not None and self.since_best >= self.trainer.patience

    @property
    def is_over(self) -> bool:
        return self.ends_epoch and (self.epoch >= self.trainer.epochs or self.out_of_patience)

    def add_validation(self, metrics: dict[str, float]) -> None:
        if math.isnan(metrics.get("loss", 0.0)):
            raise TrainingError(
                f"the validation loss is NaN at step {self.step}. Lower optimizer.lr, or check the validation data"
            )
        self.validations.append((self.epoch, metrics))

    def as_summary(self) -> dict[str, Any]:
        summary: dict[str, Any] = {"epochs": self.step // self.steps_per_epoch, "steps": self.step}
        if not self.validations:
            return summary
        epoch, metrics = self.validations[-1 - self.since_best]
        value = metrics.get(self.trainer.monitor.removeprefix("val/"))
        best = {"metric": self.trainer.monitor if metrics else None, "value": value, "epoch": epoch}
        return summary | {
            "best": best | {"mode": self.mode},
            "val": metrics,
            "stopped_early": self.out_of_patience,
        }

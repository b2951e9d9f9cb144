"""The `run` that the plain loop calls the user's hooks with. It records and saves nothing."""

import math
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from exptrain import seeds
from exptrain.training.job import Job


class _Metrics(dict[str, float]):
    def __missing__(self, name: str) -> float:
        if name.startswith(("perf/", "rank_loss/")):  # Only a real run has them, and a hook may print them.
            return math.nan
        raise KeyError(name)


class Run:
    def __init__(self, job: Job, optimizers: dict[str, Optimizer], folder: Path) -> None:
        self._hooks, self._seed = job.hooks, job.settings.seed
        self.model, self.dir = job.model, folder
        self.optimizers, self.optimizer = optimizers, next(iter(optimizers.values()))
        self.step, self.epoch, self.metrics, self.is_stopped = 0, 0, _Metrics(), False

    def log(self, name: str, number: Any) -> None:
        self.metrics[name] = float(number.item() if hasattr(number, "item") else number)

    def save(self, name: str, thing: Any) -> None:
        """The real run has shown that `thing` can be saved."""

    def stop(self) -> None:
        self.is_stopped = True

    def call(self, key: str) -> None:
        seeds.seed_everything(seeds.derive(key, self._seed, self.step))
        for hook in self._hooks.get(key, ()):
            hook(self)
        self.model.zero_grad()

    def log_training(self, by_phase: dict[str, dict[str, float]]) -> None:
        for phase, means in by_phase.items():
            self.metrics.update({f"train/{phase}{phase and '/'}{name}": mean for name, mean in means.items()})
        if losses := [means["loss"] for means in by_phase.values() if means]:
            self.metrics["train/loss"] = sum(losses)

    def log_rates(self, by_phase: dict[str, dict[str, float]]) -> None:
        for phase, rates in [("", next(iter(by_phase.values()))), *by_phase.items()]:
            self.metrics.update({f"lr{phase and '/'}{phase}{group}": rate for group, rate in rates.items()})

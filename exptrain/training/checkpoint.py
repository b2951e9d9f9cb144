"""What a checkpoint holds, and when one is taken. None of it depends on the number of workers."""

import dataclasses
import time
import zipfile
from pathlib import Path
from typing import Any

import torch

from exptrain.errors import ConfigError
from exptrain.storage.events import Checkpoint, File
from exptrain.strategies.base import Strategy
from exptrain.training.progress import Progress, crossed
from exptrain.training.weights import Weights, as_bytes, snapshot
from exptrain.training.worker import Worker

FORMAT = 1

# After a validation a checkpoint is taken whenever that costs less than this share of the time.
_CHEAP = 0.01

Saved = dict[str, Any]


def newest_whole(paths: list[Path], notes: list[str]) -> Saved | None:
    """Of checkpoints that are listed newest first, the first that is undamaged."""
    for path in paths:
        try:
            with zipfile.ZipFile(path) as archive:
                if archive.testzip():  # torch.load does not look at the checksums.
                    raise zipfile.BadZipFile
            saved: Saved = torch.load(path, weights_only=True)
            found = saved["format"]
        except Exception:
            notes.append(f"The checkpoint {path.name} is damaged, so the run goes back to the one before it.")
            continue
        if found != FORMAT:
            raise ConfigError(f"{path} has format {found}, and this exptrain reads format {FORMAT}. Upgrade it.")
        return saved
    if paths:
        raise ConfigError(
            f"Every checkpoint in {paths[0].parent} is damaged. best.pt is kept; to train on, start a new run."
        )
    return None


class Checkpointer:
    def __init__(
        self,
        worker: Worker,
        strategy: Strategy,
        progress: Progress,
        config: dict[str, Any],
        chosen: Saved | None = None,
    ) -> None:
        """`chosen` is what was settled by the clock, and must stay so."""
        self._chosen = chosen or {}
        self._worker, self._strategy, self._progress, self._config = worker, strategy, progress, config
        self.best: Weights = {}
        """On rank 0."""
        self._saved_step, self._saved_at, self._cost = progress.step, time.monotonic(), 0.0

    def restore(self, saved: Saved) -> None:
        """All but the weights, which are loaded once, before the fork."""
        worker, progress, schedule = self._worker, self._progress, self._strategy.optimization.schedule
        self._saved_step = progress.step = saved["step"]
        progress.validations = list(saved["validations"])
        schedule.advance_to(progress.step - 1)
        for value in progress.monitored:
            schedule.observe(value)
        self._strategy.load(saved["strategy"])
        worker.meter.take_over(saved["meters"][worker.world.rank :: worker.world.size])
        self.best = saved["best"]
        if self.best:  # The file may be from later than this checkpoint.
            worker.report(File("best.pt", as_bytes(self.best)))

    def keep_as_best(self) -> None:
        if self._worker.leads:
            self.best = snapshot(self._worker.job.model)
            self._worker.send(File("best.pt", as_bytes(self.best)))

    def is_due(self, *, validated: bool) -> bool:
        """This rank's opinion; clocks differ."""
        trainer, elapsed = self._progress.trainer, time.monotonic() - self._saved_at
        return (
            elapsed > trainer.checkpoint_every_seconds
            or crossed(self._saved_step, self._progress.step, trainer.checkpoint_every_steps)
            or (validated and elapsed * _CHEAP > self._cost)
        )

    def save(self) -> None:
        began, worker, progress = time.monotonic(), self._worker, self._progress
        self._strategy.settle()
        state, meters = self._strategy.state(), worker.world.gather(dataclasses.asdict(worker.meter))
        if worker.leads:
            weights = snapshot(worker.job.model)
            content = {
                "format": FORMAT,
                "config": self._config,
                "chosen": self._chosen,
                "step": progress.step,
                "validations": progress.validations,
                "weights": weights,
                "best": self.best,
                "strategy": state,
                "meters": meters,
            }
            worker.send(Checkpoint(progress.step, as_bytes(content)))
            worker.send(File("last.pt", as_bytes(weights)))
        worker.world.barrier()
        self._saved_step, self._saved_at = progress.step, time.monotonic()
        self._cost = self._saved_at - began

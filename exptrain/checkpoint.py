"""What a checkpoint holds, and when one is taken. None of it depends on the number of workers."""

import dataclasses
import time

from exptrain.events import Checkpoint, File
from exptrain.strategies.base import Strategy
from exptrain.training.progress import Progress, crossed
from exptrain.training.weights import Weights, as_bytes, snapshot
from exptrain.training.worker import Worker

FORMAT = 1

# After a validation a checkpoint is taken whenever that costs less than this share of the time.
_CHEAP = 0.01


class Checkpointer:
    def __init__(self, worker: Worker, strategy: Strategy, progress: Progress) -> None:
        self._worker, self._strategy, self._progress = worker, strategy, progress
        self.best: Weights = {}
        """On rank 0."""
        self._saved_step, self._saved_at, self._cost = progress.step, time.monotonic(), 0.0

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

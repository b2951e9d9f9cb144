"""What `hogwild` and `pool` share: one copy of the weights, which every rank steps without locks."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from exptrain.errors import ConfigError
from exptrain.strategies import statistics
from exptrain.strategies.base import Strategy
from exptrain.training.job import Job
from exptrain.training.worker import Worker
from exptrain.world.base import World
from exptrain.world.flat import ALIGNMENT, Addresses, move_to_shared_memory
from exptrain.world.memory import shared_zeros

# Ranks synchronise only to log, checkpoint or stop. That idles them for up to one step, so it is rare.
_ROUND_SECONDS = 1.0


@dataclass
class _Staleness:
    total: int = 0
    most: int = 0
    steps: int = 0


class LockFree(Strategy):
    crosses_hosts = False

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        if not job.traits.can_share_weights:
            raise ConfigError(
                f"strategy={job.settings.choices['strategy']} shares one copy of the weights, but this model "
                "changes its weights in forward(), or has parameters that overlap. Use strategy=ddp_cpu."
            )

    def share(self, world: World) -> None:
        weights = list(self.job.trainable().values())
        for dtype in {tensor.dtype for tensor in weights}:
            move_to_shared_memory([tensor for tensor in weights if tensor.dtype == dtype])
        self._addresses = Addresses(weights)
        self._applied = shared_zeros(world.size, ALIGNMENT, dtype=torch.int64).numpy()[:, 0]

    def join(self, worker: Worker) -> None:
        super().join(worker)
        self._statistics = statistics.for_whole_model(self.job.model, self.job.traits.moving, worker.note)
        self.optimization.on_unfreezing = self._statistics.include
        self._staleness = _Staleness()

    def rounds(self, step: int) -> Iterator[int]:
        worker = self.worker
        for epoch, done in self.epochs_from(step):
            self.begin_epoch(worker.feed.order(epoch), epoch, done)
            worker.world.barrier()
            while done < self.steps_per_epoch:
                before, self._deadline = worker.meter.samples, time.monotonic() + _ROUND_SECONDS
                done = self.turn(epoch, done)
                counts = worker.world.all_gather(worker.meter.samples - before)
                if any(counts):
                    self._statistics.average(worker.world, counts[worker.world.rank] / sum(counts))
                self._addresses.check()
                step = epoch * self.steps_per_epoch + done
                self.optimization.schedule.advance_to(step - 1)
                yield step

    def begin_epoch(self, order: Tensor, epoch: int, done: int) -> None:
        raise NotImplementedError

    def turn(self, epoch: int, done: int) -> int:
        """Trains until it is time to synchronise. Returns how many of the epoch's batches all ranks have then done."""
        raise NotImplementedError

    def wants_to_sync(self, steps_in_turn: int) -> bool:
        every = self.job.settings.trainer.checkpoint_every_steps
        return time.monotonic() > self._deadline or bool(self.worker.stop.signal or (every and steps_in_turn >= every))

    def steps_applied(self) -> int:
        return sum(self._applied.tolist())

    def apply_step(self, step: int, factor: float, applied_at_read: int) -> None:
        """Steps the shared weights, at the rate that the schedule has for `step`."""
        self.optimization.schedule.advance_to(step)
        self.optimization.step(factor)
        missed, staleness = self.steps_applied() - applied_at_read, self._staleness
        self._applied[self.worker.world.rank] += 1
        staleness.total, staleness.steps = staleness.total + missed, staleness.steps + 1
        staleness.most = max(staleness.most, missed)

    def metrics(self) -> dict[str, float]:
        ranks, self._staleness = self.worker.world.gather(self._staleness), _Staleness()
        if not (steps := sum(rank.steps for rank in ranks)):
            return {}
        return {
            "staleness/mean": sum(rank.total for rank in ranks) / steps,
            "staleness/max": max(rank.most for rank in ranks),
        }

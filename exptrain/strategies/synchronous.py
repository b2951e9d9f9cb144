"""`ddp_cpu` and `single`: the ranks share out each batch, sum their gradients and step once."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from exptrain.strategies.base import Strategy
from exptrain.strategies.replicated import ReplicatedUpdate
from exptrain.strategies.sliced import SlicedUpdate, can_slice
from exptrain.strategies.weighted_average import Drift, statistics_of
from exptrain.training.worker import Worker
from exptrain.world.base import World, share

_SAMPLES_THAT_KEEP_A_RANK_BUSY = 4


class Synchronous(Strategy):
    can_use_gpu = False

    def processes(self, workers: int, *, asked: bool) -> int:
        batch = min(self.job.settings.trainer.batch_size, len(self.job.data.train))
        least = _SAMPLES_THAT_KEEP_A_RANK_BUSY if self.job.settings.loader.collate else 1
        return workers if asked else max(min(workers, batch // least), 1)

    def memory(self, ranks: int) -> int:
        job = self.job
        if job.device.gpus:  # The host's memory holds only what a checkpoint takes.
            return ranks * job.traits.optimizer_bytes + 2 * job.weight_bytes
        if ranks > 1 and job.settings.strategy.transport != "gloo" and can_slice(job, ranks):
            return (2 * ranks + 1) * job.weight_bytes + job.traits.optimizer_bytes + job.batch_bytes
        return ranks * ((3 if ranks > 1 else 2) * job.weight_bytes + job.traits.optimizer_bytes) + job.batch_bytes

    def share(self, world: World) -> None:
        sliced = world.transport == "shm" and can_slice(self.job, world.size)
        self.update = SlicedUpdate(self.job, world.size) if sliced else ReplicatedUpdate(self.job)

    def join(self, worker: Worker) -> None:
        self.worker = worker
        self.job.take_device(worker.world.local_rank)
        self.optimization = self.update.join(worker, self.steps_per_epoch)
        statistics = statistics_of(self.job)
        self.statistics = Drift(statistics) if worker.world.size > 1 else None

    def rounds(self, step: int) -> Iterator[int]:
        for epoch, done in self.epochs_from(step):
            order = self.worker.feed.order(epoch)
            for weight, count, whole in self.turns(order, epoch, done):
                self.optimization.schedule.advance_to(step)
                self.update.step(weight, whole)
                if self.statistics:
                    self.statistics.average(self.worker.world, count / whole)
                step += 1
                yield step

    def turns(self, order: Tensor, epoch: int, done: int) -> Iterator[tuple[float, int, int]]:
        """Computes the gradient of our share of each batch. Yields its weight and size, and the batch's size."""
        indices = range(done, self.steps_per_epoch)
        size, rank, samples = self.job.settings.trainer.batch_size, self.worker.world.rank, len(order)
        wholes = [size] * (len(indices) - 1) + [samples - indices[-1] * size]
        shares = (self._share_of(order, index * size, whole) for index, whole in zip(indices, wholes, strict=True))
        for index, whole, batch in zip(indices, wholes, self.worker.training_batches(epoch, shares), strict=True):
            step = epoch * self.steps_per_epoch + index
            yield self.worker.learner.backward(batch, whole=whole, step=step, stream=rank), batch.rows.numel(), whole

    def state(self) -> dict[str, Any]:
        return {"optimizer": self.update.state()}

    def load(self, state: dict[str, Any]) -> None:
        self.update.load(state["optimizer"])

    def _share_of(self, order: Tensor, start: int, count: int) -> Tensor:
        world = self.worker.world
        busy = max(min(world.size, count // self.job.traits.least_share), 1)
        ours = share(count, world.rank, busy)
        return order[start + ours.start : start + ours.stop] if world.rank < busy else order[:0]


class OnOneHost(Synchronous):
    """For `auto`, whose timings say nothing of a network."""

    crosses_hosts = False


class Single(Synchronous):
    """The world of one rank, which gets all the cores as threads."""

    can_use_gpu = True

    crosses_hosts = False

    def processes(self, workers: int, *, asked: bool) -> int:
        return 1

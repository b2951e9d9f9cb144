"""`ddp_cpu` and `single`: the ranks share out each batch, sum their gradients and step once."""

from collections.abc import Iterable, Iterator

from torch import Tensor

from exptrain.strategies.all_reduce import AllReduce, AllReduceWithChanges
from exptrain.strategies.base import Strategy
from exptrain.strategies.weighted_average import WeightedAverage, statistics_of
from exptrain.training.feed import Batch
from exptrain.training.speedups import sliced
from exptrain.training.step import Step
from exptrain.training.worker import Worker
from exptrain.world.base import World

_SAMPLES_THAT_KEEP_A_RANK_BUSY = 4


class Synchronous(Strategy):
    _shared_weights: sliced.SharedWeights | None = None

    def processes(self, workers: int, *, asked: bool) -> int:
        batch = min(self.job.settings.trainer.batch_size, len(self.job.data.train))
        least = _SAMPLES_THAT_KEEP_A_RANK_BUSY if self.job.settings.loader.collate else 1
        return workers if asked else max(min(workers, batch // least), 1)

    def memory(self, ranks: int) -> int:
        job = self.job
        if job.device.gpus:  # The host's memory holds only what a checkpoint takes.
            return ranks * job.traits.optimizer_bytes + 2 * job.weight_bytes
        if ranks > 1 and job.settings.strategy.transport != "gloo" and self._can_slice(ranks):
            return (2 * ranks + 1) * job.weight_bytes + job.traits.optimizer_bytes + job.batch_bytes
        return ranks * ((3 if ranks > 1 else 2) * job.weight_bytes + job.traits.optimizer_bytes) + job.batch_bytes

    def share(self, world: World) -> None:
        if world.transport == "shm" and self._can_slice(world.size):
            self._shared_weights = sliced.SharedWeights(self.job.trainable(), world.size)

    def join(self, worker: Worker) -> None:
        job, world = self.job, worker.world
        job.take_device(world.local_rank)
        if self._shared_weights:
            factories = job.optimizer_factory(), job.schedule_factory(self.steps_per_epoch)
            self.worker, self.optimization = worker, sliced.SlicedOptimization(self._shared_weights, world, *factories)
            self.take_step = Step(worker.gradients, self.optimization, self.optimization.merge)
        else:
            super().join(worker)
            if world.size > 1:
                kind = AllReduceWithChanges if job.traits.changes_own_weights else AllReduce
                self.take_step.merge = kind(list(job.trainable().values()), world)
                self.take_step.seeds_update = True
        self.statistics = WeightedAverage(statistics_of(job.model, job.traits.moving)) if world.size > 1 else None

    def rounds(self, step: int) -> Iterator[int]:
        worker, batching = self.worker, self.job.batching
        for epoch, done in self.epochs_from(step):
            order = worker.feed.order(epoch)
            for index, share in enumerate(self.shares(order, epoch, done), done):
                whole, samples = len(batching.span(order.shape[0], index)), worker.meter.samples
                if isinstance(self.take_step.merge, AllReduceWithChanges):
                    self.take_step.merge.remember_weights()
                self.take_step(share, whole=whole, step=step, stream=worker.world.rank)
                if self.statistics:
                    self.statistics.average(worker.world, (worker.meter.samples - samples) / whole)
                step += 1
                yield step

    def shares(self, order: Tensor, epoch: int, done: int) -> Iterator[Iterable[Batch]]:
        """This rank's share of each of the epoch's remaining batches."""
        world, batching = self.worker.world, self.job.batching
        rows = (batching.rows(order, index, world.rank, world.size) for index in range(done, self.steps_per_epoch))
        return ([batch] for batch in self.worker.training_batches(epoch, rows))

    def _can_slice(self, ranks: int) -> bool:
        job = self.job
        can_share = job.traits.can_share_weights and not job.traits.sparse_gradients
        return can_share and sliced.applies(list(job.trainable().values()), job.optimizer_factory(), ranks)


class OnOneHost(Synchronous):
    """`auto`: `ddp_cpu` with the numbers of workers, threads and loaders that measure fastest."""

    crosses_hosts = False
    measures_layout = True


class Single(Synchronous):
    """One rank, which gets all the cores as threads."""

    can_use_gpu = True
    crosses_hosts = False
    one_process = True

    def processes(self, workers: int, *, asked: bool) -> int:
        return 1

"""`ddp_cpu` and `single`: the ranks share out each batch, sum their gradients and step once."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor

from exptrain.config.settings import Processes
from exptrain.errors import ConfigError
from exptrain.strategies.base import Feature, Strategy
from exptrain.strategies.fixed_shares import FixedShares, FixedSharesStep
from exptrain.strategies.rank_step import RankStep
from exptrain.strategies.shared_step import SharedStep, hook_in_the_way
from exptrain.training import sync_batch_norm as batch_norm
from exptrain.training.feed import Batch
from exptrain.training.job import Coupling, Job
from exptrain.training.optim.optimization import Optimization
from exptrain.training.speedups import sliced
from exptrain.training.speedups.compiled import steady
from exptrain.training.state.watch import StateWatch
from exptrain.training.weights import Weights
from exptrain.training.worker import Worker
from exptrain.world.base import World

_SAMPLES_THAT_KEEP_A_RANK_BUSY = 4


class Synchronous(Strategy):
    equals_one_process = True
    compiles_step = True
    features = frozenset(Feature)
    take_step: RankStep

    def __init__(
        self, job: Job, sync_batch_norm: bool | None = False, shares: Processes | None = None, exact: bool = False
    ) -> None:
        """The defaults are what runs of format 1 did. Those of new runs are in conf/strategy."""
        super().__init__(job)
        settings = job.settings
        is_cut_further = bool(shares) or settings.trainer.accumulate > 1 or not settings.loader.collate
        if sync_batch_norm and is_cut_further:
            raise ConfigError(
                "strategy.sync_batch_norm=true needs each worker to take its share in one piece, so it does not work "
                "with strategy.shares, trainer.accumulate or loader.collate=false. Leave one of them out."
            )
        if shares and (settings.strategy.threads or 1) > 1:
            raise ConfigError("strategy.shares fixes one thread a worker, since threads change the rounding.")
        self._has_batch_norm = bool(batch_norm.batch_norms(job.model)) and job.traits.least_share > 1
        self.synchronises_batch_norm = sync_batch_norm is not False and not is_cut_further and self._has_batch_norm
        self._shares, self._exact, self.threads = shares, exact, shares and 1
        self._slices: sliced.SharedWeights | None = None
        self._fixed_shares: FixedShares | None = None

    def processes(self, workers: int, *, asked: bool) -> int:
        batch = min(self.job.settings.trainer.batch_size, len(self.job.data.train))
        least = _SAMPLES_THAT_KEEP_A_RANK_BUSY if self.job.settings.loader.collate else 1
        if self._shares:
            return min(workers, self._shares)
        return workers if asked else max(min(workers, batch // least), 1)

    def memory(self, ranks: int) -> int:
        job = self.job
        weights, optimizer = job.weight_bytes, job.traits.optimizer_bytes
        average = job.traits.model_bytes * (job.settings.trainer.ema is not None)
        if job.device.gpus:  # The host's memory holds only what a checkpoint takes.
            return ranks * (optimizer + average) + job.traits.model_bytes
        in_any_case = job.batch_bytes + 2 * ranks * average  # The raw weights are set aside for a validation.
        if ranks > 1 and job.settings.strategy.transport != "gloo" and self._can_slice(ranks):
            return in_any_case + 2 * ranks * weights + optimizer + job.traits.update_bytes  # A gradient and a row each.
        of_each = (3 if ranks > 1 else 2) * weights + optimizer + job.traits.update_bytes
        return in_any_case + ranks * of_each + (self._shares or 0) * weights

    def micro_batches_of(self, whole: int, ranks: int) -> set[int]:
        batching, accumulate = self.job.batching, self.job.settings.trainer.accumulate
        shares = batching.sizes(whole, self._shares or (1 if self._why_alone() else ranks))
        return {size for share in shares for size in batching.sizes(share, accumulate)}

    def share(self, world: World) -> None:
        job = self.job
        self.notes += self.what_differs(world.size)
        if self._shares:
            self._fixed_shares = FixedShares(job, self._shares, world)
            self.notes += self._fixed_shares.notes
        elif world.size > 1:
            statistics = list(batch_norm.statistics(job.model).values())
            self._watch = StateWatch(job.code_roots(), statistics, traps=job.settings.trainer.speedups)
            tensors, trainable = self._watch.tensors, self._watch.tensors.names_of(job.trainable().values())
            tensors.trap([name for name in tensors.named if name not in trainable])
            traps = tensors.trap(trainable) if world.transport == "shm" and self._can_slice(world.size) else []
            if traps and len(traps[0].tensors) == len(job.trainable()):
                self._slices = sliced.SharedWeights(job.trainable(), traps[0], world.size)

    def join(self, worker: Worker) -> None:
        job, world = self.job, worker.world
        job.take_device(world.local_rank)
        slices = sliced.SlicedUpdate(self._slices, world) if self._slices else None
        tensors = slices.segments if slices else None
        phases = {name: job.of_phase(name).optimization(self.steps_per_epoch, tensors) for name in job.phase_names}
        self.worker, self.optimization = worker, next(iter(phases.values()))
        if slices:
            slices.optimization = self.optimization
        if self._fixed_shares:
            self.take_step = FixedSharesStep(worker, phases, self._fixed_shares)
        elif world.size == 1:
            self.take_step = RankStep(worker, phases)
        else:
            options = {"exact": self._exact, "synchronises_batch_norm": self.synchronises_batch_norm}
            self.take_step = SharedStep(worker, phases, self._watch, slices, **options)
            if reason := self._why_alone():
                self.take_step.go_alone(reason)
        if (slices or type(self.take_step) is RankStep) and steady.applies(worker, self.optimization):
            update = slices or steady.OwnUpdate(self.optimization)
            self.take_step.steady = steady.SteadySteps(worker, self.optimization, update)

    def rounds(self, step: int) -> Iterator[int]:
        worker, batching = self.worker, self.job.batching
        for epoch, done in self.epochs_from(step):
            order, index, shares = worker.feed.order(epoch), done, None
            while index < self.steps_per_epoch:
                if taken := self.take_step.take_several(order, epoch, index, step):
                    shares = None
                else:
                    taken, shares = 1, shares or self.shares(order, epoch, index)
                    self.take_step.read_whole_batch = functools.partial(self._read_whole_batch, order, epoch, index)
                    whole = len(batching.span(order.shape[0], index))
                    self.take_step(next(shares), whole=whole, step=step, stream=worker.world.rank)
                index, step = index + taken, step + taken
                yield step

    def shares(self, order: Tensor, epoch: int, done: int) -> Iterator[Iterable[Batch]]:
        """This rank's shares of each of the epoch's remaining batches."""
        world, indices = self.worker.world, range(done, self.steps_per_epoch)
        count = 1 if self.take_step.is_alone else self._shares or world.size
        numbers = range(world.rank, count, world.size)
        rows = (self.job.batching.rows(order, index, number, count) for index in indices for number in numbers)
        batches = self.worker.training_batches(epoch, rows)
        return (list(itertools.islice(batches, len(numbers))) for _ in indices)

    def optimizations(self) -> dict[str, Optimization]:
        return self.take_step.optimizations

    def on_rank_0(self, work: Callable[[], None]) -> None:
        self.take_step.on_rank_0(work)

    def changing_weights(self) -> contextlib.AbstractContextManager[None]:
        return self.take_step.changing_weights()

    def before_training(self) -> None:
        self.take_step.start()

    def run_evaluation(self, part: str) -> dict[str, float] | None:
        return self.take_step.evaluate(part)

    def load_weights(self, weights: Weights) -> None:
        self.take_step.load_weights(weights)

    def state(self) -> dict[str, Any]:
        return self.take_step.state_dict()

    def load(self, state: dict[str, Any]) -> None:
        self.take_step.load_state_dict(state)

    def what_differs(self, ranks: int) -> list[str]:
        """Notes on what will not be as in a plain loop, because the model sees a batch in parts."""
        settings, coupling = self.job.settings, self.job.traits.coupling
        if ranks == 1 and not self._shares and settings.trainer.accumulate == 1:
            return []
        notes, is_alone = [], ranks > 1 and not self._shares and settings.trainer.accumulate == 1 and self._why_alone()
        if self._has_batch_norm and not self.synchronises_batch_norm and not is_alone:
            notes.append(
                "BatchNorm normalises by a part of each batch, unlike a plain loop: strategy.sync_batch_norm is off. "
                "It is on only under ddp_cpu and auto, without strategy.shares or trainer.accumulate."
            )
        if self._shares and (hook := hook_in_the_way(dict(self.job.model.named_parameters()))):
            notes.append(f"With strategy.shares hooks are called on each share, though {hook}.")
        if coupling is Coupling.IN_THE_MODEL and not is_alone:
            notes.append("The model mixes the samples of a batch, and sees only a part of each, unlike a plain loop.")
        if coupling is Coupling.IN_THE_LOSS and not settings.task.whole_batch:
            notes.append(
                "The loss is not the mean of the losses of a batch's parts, so the result differs from a plain loop's. "
                "If it couples samples, as Dice and contrastive losses do, set task.whole_batch=true."
                + " If it is a mean over tokens, have task.step return their count as `weight`."
                * settings.task.has_own_step
            )
        return notes

    def _why_alone(self) -> str | None:
        task = self.job.settings.task
        if task.whole_batch and task.has_own_step:
            return "task.step calls the model itself, so task.whole_batch gives it the whole batch"
        if self._exact and (hook := hook_in_the_way(dict(self.job.model.named_parameters()))):
            return hook
        is_coupled = self._exact and self.job.traits.coupling is Coupling.IN_THE_MODEL
        return "in a trial, the halves of a batch did not give the gradients of the whole" if is_coupled else None

    def _read_whole_batch(self, order: Tensor, epoch: int, index: int) -> Batch:
        rows = self.job.batching.rows(order, index)
        return next(self.worker.feed.batches("train", epoch, [rows], self.worker.meter, loaders=False))

    def _can_slice(self, ranks: int) -> bool:
        job = self.job
        can_share = job.traits.can_share_weights and not job.traits.sparse_gradients and not self._shares
        is_plain = not job.settings.task.phases and not any(job.hooks.values())  # A hook sees whole parameters.
        return can_share and is_plain and sliced.applies(list(job.trainable().values()), job.optimizer_factory(), ranks)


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

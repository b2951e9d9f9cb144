"""What the loop asks of a strategy."""

import contextlib
import enum
from collections.abc import Callable, Iterator
from typing import Any

from exptrain.errors import ConfigError
from exptrain.training.evaluation import evaluate
from exptrain.training.job import Job
from exptrain.training.length import RunLength
from exptrain.training.optim.optimization import Optimization
from exptrain.training.step import Step
from exptrain.training.weights import Weights, load_into
from exptrain.training.worker import Worker
from exptrain.world.base import World


class Feature(enum.Enum):
    """What needs all ranks to take each step together. The value says it to the user."""

    PHASES = "task.phases"
    CLOSURE = "an optimizer that needs a closure"
    HOOKS = "hooks.before_epoch or hooks.after_step"
    EMA = "trainer.ema"
    STEP_COUNTS = "trainer.max_steps or trainer.validate_every_steps"


class Strategy:
    """Built before the workers are forked, so each rank goes on with a copy of its own."""

    worker: Worker
    optimization: Optimization
    take_step: Step

    crosses_hosts = True
    """False where the ranks share more than they send through the world, such as one copy of the weights."""
    across_hosts = "ddp_cpu"
    """If it does not cross hosts: the strategy that the refusal recommends."""
    can_use_gpu = False
    """Whether `join` calls `job.take_device`, so that `trainer.device=cuda` works."""
    equals_one_process = False
    """Whether it is meant to give the result of a plain loop, which `exptrain check` then compares it with."""
    features: frozenset[Feature] = frozenset()
    why_unsupported = "its workers do not take each step together, on one model"
    threads: int | None = None
    """Each rank's threads, where the strategy fixes them."""
    one_process = False
    """Whether it runs one rank, and `strategy.workers` counts that rank's threads."""
    measures_layout = False
    """Whether the numbers of workers, threads and loaders are chosen by timing them."""
    needs_process_group = False
    """Whether all ranks must be in torch.distributed's default group."""
    compiles_step = False
    """Whether `trainer.compile` may replace `worker.gradients`, for the batches that `micro_batches_of` tells of."""
    synchronises_batch_norm = False

    def __init__(self, job: Job) -> None:
        self.job = job
        self.steps_per_epoch = job.count_batches(len(job.data.train))
        self.notes: list[str] = []
        """What the user is told before training."""

    def refuse_unsupported(self) -> None:
        job, trainer = self.job, self.job.settings.trainer
        wanted = {
            Feature.PHASES: job.settings.task.phases,
            Feature.CLOSURE: job.traits.closures,
            Feature.HOOKS: job.hooks.get("before_epoch") or job.hooks.get("after_step"),
            Feature.EMA: trainer.ema is not None,
            Feature.STEP_COUNTS: trainer.max_steps or trainer.validate_every_steps,
        }
        for feature in (feature for feature, is_wanted in wanted.items() if is_wanted and feature not in self.features):
            raise ConfigError(
                f"strategy={job.settings.choices['strategy']} cannot train with {feature.value}: "
                f"{self.why_unsupported}. Use strategy=ddp_cpu, auto, single or prefetch."
            )

    def wanted_here(self, cores: int) -> int:
        """How many ranks this host offers when the user named no number."""
        return cores

    def processes(self, workers: int, *, asked: bool) -> int:
        """How many ranks to start on all hosts, given the `workers` that the user `asked` for, or else the cores."""
        return workers if asked else min(workers, self.steps_per_epoch)

    def memory(self, ranks: int) -> int:
        """The bytes that the ranks' copies of weights, gradients, optimizer state and activations take in all."""
        job = self.job
        return ranks * (job.weight_bytes + job.traits.optimizer_bytes + job.traits.update_bytes + job.batch_bytes)

    def checkpoint_bytes(self, ranks: int) -> int:
        """About the size of its `state`."""
        return self.job.traits.optimizer_bytes

    def micro_batches_of(self, whole: int, ranks: int) -> set[int]:
        """The numbers of samples that the model takes at a time, of a batch of `whole`."""
        return self.job.batching.sizes(whole, self.job.settings.trainer.accumulate)

    def share(self, world: World) -> None:
        """Before the fork: sets up the memory that the ranks will share."""

    def join(self, worker: Worker) -> None:
        """After the fork: builds what is this rank's own."""
        self.worker = worker
        self.optimization = self.job.optimization(self.steps_per_epoch)
        self.take_step = Step(worker.gradients, self.optimization)

    def rounds(self, step: int) -> Iterator[int]:
        """Trains from `step` to the end, and yields the run's step after each merge.

        All ranks yield the same steps, with the same weights, and nobody writes weights until all go on.
        """
        raise NotImplementedError

    def optimizations(self) -> dict[str, Optimization]:
        """By phase. Without `task.phases` there is one, which is called ""."""
        return {"": self.optimization}

    def rates(self) -> dict[str, float]:
        """The learning rates as they are logged. `lr` is that of the first phase."""
        rates = {name: optimization.schedule.rates() for name, optimization in self.optimizations().items()}
        of_phases = {f"lr/{name}{key[2:]}": rate for name, some in rates.items() if name for key, rate in some.items()}
        return next(iter(rates.values())) | of_phases

    def on_rank_0(self, work: Callable[[], None]) -> None:
        """Calls a hook. A strategy with `Feature.HOOKS` then gives the other ranks what it changed."""
        if self.worker.leads:
            work()
        self.worker.world.barrier()

    def changing_weights(self) -> contextlib.AbstractContextManager[None]:
        """In it, every rank writes the same values to the weights."""
        return contextlib.nullcontext()

    def before_training(self) -> None:
        """The checkpoint is loaded, and the model is in training mode."""

    def run_evaluation(self, part: str) -> dict[str, float] | None:
        return evaluate(self.worker, part)

    def load_weights(self, weights: Weights) -> None:
        """Every rank is given the same."""
        load_into(self.job.model, weights, from_earlier=True)

    def settle(self) -> None:
        """Before a validation or a checkpoint: applies any gradients that are still held back."""

    def metrics(self) -> dict[str, float]:
        """The strategy's own metrics since the last call, on rank 0. All ranks call it together."""
        return {}

    def state(self) -> dict[str, Any]:
        """What a checkpoint needs beside the weights, on rank 0, in a form that fits any number of ranks."""
        return {"optimizer": self.optimization.state()}

    def load(self, state: dict[str, Any]) -> None:
        self.optimization.load(state["optimizer"])

    def state_dict(self) -> dict[str, Any]:
        self.settle()
        return self.state()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.load(state)

    def epochs_from(self, step: int) -> Iterator[tuple[int, int]]:
        """Each remaining epoch, and how many of its steps are done."""
        first, done = divmod(step, self.steps_per_epoch)
        for epoch in range(first, RunLength(self.job.settings.trainer, self.steps_per_epoch).epochs):
            yield epoch, done if epoch == first else 0

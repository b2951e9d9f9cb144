"""What the loop asks of a strategy."""

from collections.abc import Iterator
from typing import Any

from exptrain.training.evaluation import evaluate
from exptrain.training.job import Job
from exptrain.training.optim.optimization import Optimization
from exptrain.training.step import Step
from exptrain.training.weights import Weights
from exptrain.training.worker import Worker
from exptrain.world.base import World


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
    threads: int | None = None
    """Each rank's threads, where the strategy fixes them."""
    one_process = False
    """Whether it runs one rank, and `strategy.workers` counts that rank's threads."""
    measures_layout = False
    """Whether the numbers of workers, threads and loaders are chosen by timing them."""
    needs_process_group = False
    """Whether all ranks must be in torch.distributed's default group."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.steps_per_epoch = job.count_batches(len(job.data.train))
        self.notes: list[str] = []
        """What the user is told before training."""

    def wanted_here(self, cores: int) -> int:
        """How many ranks this host offers when the user named no number."""
        return cores

    def processes(self, workers: int, *, asked: bool) -> int:
        """How many ranks to start on all hosts, given the `workers` that the user `asked` for, or else the cores."""
        return workers if asked else min(workers, self.steps_per_epoch)

    def memory(self, ranks: int) -> int:
        """The bytes that the ranks' copies of weights, gradients, optimizer state and activations take in all."""
        return ranks * (self.job.weight_bytes + self.job.traits.optimizer_bytes + self.job.batch_bytes)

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

    def before_training(self) -> None:
        """The checkpoint is loaded, and the model is in training mode."""

    def run_evaluation(self, part: str) -> dict[str, float] | None:
        return evaluate(self.worker, part)

    def load_weights(self, weights: Weights) -> None:
        """Every rank is given the same."""
        self.job.model.load_state_dict(weights)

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
        for epoch in range(first, self.job.settings.trainer.epochs):
            yield epoch, done if epoch == first else 0

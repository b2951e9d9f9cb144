"""`local_sgd` and `diloco`: learners, each a model with its own optimizer, are averaged every few steps."""

import copy
from collections.abc import Iterator
from typing import Annotated, Any

import torch
from pydantic import Field

from exptrain.config.settings import Count, Positive, Processes
from exptrain.strategies.averaging import Averaging
from exptrain.training.job import Job
from exptrain.training.torch_internals import load_dynamo
from exptrain.training.worker import Worker
from exptrain.world.base import World
from exptrain.world.nested import gather_nested


class LocalSGD(Averaging):
    """In one step of the run each learner takes one batch. The end of an epoch is always a merge."""

    def __init__(self, job: Job, local_steps: Count, learners: Processes | None = None) -> None:
        super().__init__(job)
        self._local_steps, self._learners, self._batches = local_steps, learners or 0, self.steps_per_epoch

    def processes(self, workers: int, *, asked: bool) -> int:
        return min(super().processes(workers, asked=asked), self._learners or workers)

    def memory(self, ranks: int) -> int:
        """Each learner has an optimizer, and for a checkpoint rank 0 takes a copy of the other ranks'."""
        learners = max(self._learners, ranks)
        further = learners - ranks + learners - len(range(0, learners, ranks))
        return super().memory(ranks) + further * self.job.traits.optimizer_bytes

    def checkpoint_bytes(self, ranks: int) -> int:
        return (self._learners or ranks) * self.job.traits.optimizer_bytes

    def share(self, world: World) -> None:
        self._learners = self._learners or world.size
        self.steps_per_epoch = -(-self._batches // self._learners)
        if self._local_steps > self.steps_per_epoch:
            self.notes.append(
                f"An epoch ends with an average, which is after {self.steps_per_epoch} steps and so before "
                f"strategy.local_steps={self._local_steps}."
            )

    def join(self, worker: Worker) -> None:
        super().join(worker)
        mine = range(worker.world.rank, self._learners, worker.world.size)
        self._optimizations = {learner: self.optimization.fresh() for learner in mine}

    def rounds(self, step: int) -> Iterator[int]:
        job, schedule = self.job, self.optimization.schedule
        for epoch, done in self.epochs_from(step):
            order, first = self.worker.feed.order(epoch), epoch * self.steps_per_epoch
            starts = range(done, self.steps_per_epoch, self._local_steps)
            mine = (
                index for start in starts for learner in self._optimizations for index in self._turn(start, learner)
            )
            batches = self.worker.training_batches(epoch, (job.batch_rows(order, index) for index in mine))
            for start in starts:
                end = min(start + self._local_steps, self.steps_per_epoch)
                rates = schedule.record(range(first + start, first + end))
                size, ends_epoch = job.settings.trainer.batch_size * self._learners, end == self.steps_per_epoch
                samples = (len(order) if ends_epoch else end * size) - start * size
                for learner, optimization in self._optimizations.items():
                    before = self.worker.meter.samples
                    for offset, _ in enumerate(self._turn(start, learner)):
                        self.local_step(next(batches), optimization, rates[offset], first + start + offset, learner)
                    self.end_turn((self.worker.meter.samples - before) / samples)
                schedule.apply(rates[-1])
                self.merge()
                yield first + end

    def state(self) -> dict[str, Any]:
        mine = {learner: optimization.state() for learner, optimization in self._optimizations.items()}
        states = {learner: state for some in gather_nested(self.worker.world, mine) for learner, state in some.items()}
        return {"optimizers": states, "fixed": {"learners": self._learners}}

    def load(self, state: dict[str, Any]) -> None:
        for learner, optimization in self._optimizations.items():
            optimization.load(state["optimizers"][learner])

    def _turn(self, start: int, learner: int) -> range:
        """The epoch's batches that a learner takes in the round from step `start`."""
        end = min((start + self._local_steps) * self._learners, self._batches)
        return range(start * self._learners + learner, end, self._learners)


class DiLoCo(LocalSGD):
    """The mean change is the gradient of an outer optimizer (Douillard et al., 2023)."""

    def __init__(
        self,
        job: Job,
        local_steps: Count,
        outer_lr: Positive,
        outer_momentum: Annotated[float, Field(ge=0, lt=1)],
        learners: Processes | None = None,
    ) -> None:
        super().__init__(job, local_steps, learners)
        load_dynamo()  # For the outer optimizer.
        self._outer_options = {"lr": outer_lr, "momentum": outer_momentum, "nesterov": outer_momentum > 0}

    def join(self, worker: Worker) -> None:
        super().join(worker)
        self._outer = torch.optim.SGD(self.weights.anchor, **self._outer_options, maximize=True)  # type: ignore[arg-type]
        for anchor, change in zip(self.weights.anchor, self.weights.change, strict=True):
            anchor.grad = change

    def move_weights(self) -> None:
        self._outer.step()

    def checkpoint_bytes(self, ranks: int) -> int:
        return super().checkpoint_bytes(ranks) + self.job.weight_bytes

    def state(self) -> dict[str, Any]:
        return super().state() | {"outer": self._outer.state_dict()}

    def load(self, state: dict[str, Any]) -> None:
        super().load(state)
        self._outer.load_state_dict(copy.deepcopy(state["outer"]))

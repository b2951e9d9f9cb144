"""What `fedavg`, `local_sgd` and `diloco` share: clients start from one model, train apart, and are averaged.

A rank has one model, which its clients use in turn, so memory grows with the ranks and not with the clients.
"""

import torch

from exptrain.strategies.base import Strategy
from exptrain.strategies.weighted_average import WeightedAverage, saved_buffers, statistics_of
from exptrain.training.feed import Batch
from exptrain.training.optim.optimization import Optimization
from exptrain.training.optim.schedule import Hyperparameters
from exptrain.training.step import Step
from exptrain.training.worker import Worker


class Averaging(Strategy):
    precise = False
    """Whether to sum in 64 bits, which hides the order in which the ranks took the clients."""

    def memory(self, ranks: int) -> int:
        """Each rank also has its own weights, their anchor and their change."""
        return super().memory(ranks) + ranks * (4 if self.precise else 3) * self.job.weight_bytes

    def join(self, worker: Worker) -> None:
        super().join(worker)
        weights = list(self.job.trainable().values())
        self.weights = WeightedAverage(lambda: list(weights), precise=self.precise)
        self._statistics = WeightedAverage(statistics_of(self.job.model, self.job.traits.moving), precise=self.precise)
        self._counters = saved_buffers(self.job.model, floating=False)
        self._counters_anchor = [counter.clone() for counter in self._counters()]
        self._first_counters: list[torch.Tensor] | None = None

    def local_step(self, batch: Batch, client: Optimization, rates: Hyperparameters, step: int, stream: int) -> None:
        client.schedule.apply(rates)
        Step(self.worker.gradients, client)([batch], whole=batch.rows.numel(), step=step, stream=stream)

    def end_turn(self, share: float) -> None:
        """Counts the model towards the average, with `share` out of 1, and rewinds it for the next client."""
        self.weights.add(share)
        self._statistics.add(share)
        if self._first_counters is None:
            self._first_counters = [counter.clone() for counter in self._counters()]
        self.rewind()

    def rewind(self) -> None:
        self.weights.rewind()
        self._statistics.rewind()
        for counter, anchor in zip(self._counters(), self._counters_anchor, strict=True):
            counter.copy_(anchor)

    def merge(self) -> None:
        """Counters, such as BatchNorm's, are not averaged: they are those of rank 0's first client."""
        world = self.worker.world
        self.weights.sum_over(world)
        self.move_weights()
        self.weights.clear()
        self._statistics.sum_over(world)
        self._statistics.move_anchor()
        self._statistics.clear()
        if self._counters_anchor:
            self._counters_anchor = world.broadcast(self._first_counters or [])
        self._first_counters = None
        self.rewind()

    def move_weights(self) -> None:
        self.weights.move_anchor()

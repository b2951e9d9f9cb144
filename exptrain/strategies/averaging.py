"""What `fedavg`, `local_sgd` and `diloco` share: clients start from one model, train apart, and are averaged.

A rank has one model, which its clients use in turn, so memory grows with the ranks and not with the clients.
"""

from exptrain.strategies import statistics
from exptrain.strategies.base import Strategy
from exptrain.strategies.weighted_average import WeightedAverage
from exptrain.training.feed import Batch
from exptrain.training.optim.optimization import Optimization
from exptrain.training.optim.schedule import Hyperparameters
from exptrain.training.step import Step
from exptrain.training.worker import Worker


class Averaging(Strategy):
    compiles_step = True
    precise = False
    """Whether to sum in 64 bits, which hides the order in which the ranks took the clients."""

    def memory(self, ranks: int) -> int:
        """Each rank also has its own weights, their anchor and their change."""
        return super().memory(ranks) + ranks * (4 if self.precise else 3) * self.job.weight_bytes

    def join(self, worker: Worker) -> None:
        super().join(worker)
        self.weights = WeightedAverage(list(self.job.trainable().values()), precise=self.precise)
        self._statistics = statistics.for_whole_model(
            self.job.model, self.job.traits.moving, worker.note, precise=self.precise
        )
        self.optimization.on_unfreezing = self._statistics.include
        self._is_first_turn = worker.leads

    def local_step(self, batch: Batch, client: Optimization, rates: Hyperparameters, step: int, stream: int) -> None:
        client.schedule.apply(rates)
        Step(self.worker.gradients, client)([batch], whole=batch.rows.numel(), step=step, stream=stream)

    def end_turn(self, share: float) -> None:
        """Counts the model towards the average, with `share` out of 1, and rewinds it for the next client."""
        self.weights.add(share)
        self._statistics.add(share, is_first=self._is_first_turn)
        self._is_first_turn = False
        self.weights.rewind()
        self._statistics.rewind()

    def merge(self) -> None:
        self.weights.sum_over(self.worker.world)
        self.move_weights()
        self.weights.clear()
        self.weights.rewind()
        self._statistics.merge(self.worker.world)
        self._is_first_turn = self.worker.leads

    def move_weights(self) -> None:
        self.weights.move_anchor()

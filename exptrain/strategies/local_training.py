"""What a client of `fedavg` does in one round."""

from torch import Tensor

from exptrain.training.optim.optimization import Optimization
from exptrain.training.optim.schedule import Hyperparameters
from exptrain.training.speedups.compiled import steady
from exptrain.training.step import Step
from exptrain.training.worker import Worker


class LocalTraining:
    def __init__(
        self, worker: Worker, optimization: Optimization, client: int, rates: list[Hyperparameters], first_step: int
    ) -> None:
        """`rates` are those of each of the run's steps from `first_step` on."""
        self._worker, self._schedule, self._client = worker, optimization.schedule, client
        self._rates, self._first_step = rates, first_step
        self._take_step, self._steady = Step(worker.gradients, optimization), None
        if steady.applies(worker, optimization):
            self._steady = steady.SteadySteps(worker, optimization, steady.OwnUpdate(optimization))

    def epoch(self, epoch: int, order: Tensor, steps: list[int]) -> bool:
        """`steps` has the run's step for each batch. Returns False if the run was told to stop first."""
        worker, client, index, batches = self._worker, self._client, 0, None
        while index < len(steps):
            if worker.stop.signal:
                return False
            if self._steady and (taken := self._steady.take_alone(order, epoch, index, steps, client, self._set_rates)):
                index, batches = index + taken, None
                continue
            if batches is None:
                requests = [worker.job.batch_rows(order, later) for later in range(index, len(steps))]
                batches = worker.training_batches(epoch, requests)
            batch = next(batches)._replace(place=index)
            self._set_rates(steps[index])
            self._take_step([batch], whole=batch.rows.numel(), step=steps[index], stream=client)
            index += 1
        return True

    def _set_rates(self, step: int) -> None:
        self._schedule.apply(self._rates[step - self._first_step])

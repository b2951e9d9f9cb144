"""What a client of `fedavg` does in one round."""

from collections.abc import Mapping

import torch
from torch import Tensor

from exptrain.training.optim.optimization import Optimization
from exptrain.training.optim.schedule import Hyperparameters
from exptrain.training.speedups.compiled import steady
from exptrain.training.step import Step
from exptrain.training.worker import Worker


class Proximal(Optimization):
    """FedProx (Li et al., 2020). The term's gradient is added directly, so the loss compiles as it does without it."""

    def __init__(self, like: Optimization, anchors: Mapping[Tensor, Tensor], mu: float) -> None:
        """`anchors` has each weight's value at the start of the round."""
        super().__init__(like.tensors, like.frozen, like.factory)
        self.on_unfreezing, self._anchors, self._mu = like.on_unfreezing, anchors, mu

    @torch.no_grad()
    def scale_and_clip(self, factor: float) -> None:
        strength = self._mu / factor  # The factor is meant for the data's gradients alone.
        for tensor, anchor in self._anchors.items():
            if tensor.grad is not None and not tensor.grad.is_sparse:
                tensor.grad.add_(tensor - anchor, alpha=strength)
            elif tensor.requires_grad:
                pull = (tensor - anchor).mul_(strength)
                tensor.grad = pull if tensor.grad is None else pull.add_(tensor.grad)
        super().scale_and_clip(factor)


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

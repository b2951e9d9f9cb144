"""A synchronous step where every rank has the whole model and optimizer. It serves any model and any optimizer."""

from typing import Any

import torch
from torch import Tensor

from exptrain.strategies.flat import flat_zeros_like
from exptrain.training.job import Job
from exptrain.training.optim.optimization import Optimization, OptimizerState
from exptrain.training.worker import Worker

_UNUSED, _DENSE, _SPARSE = 0, 1, 1 << 12  # Summed over ranks, these still tell who had what.


class ReplicatedUpdate:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._weights = list(job.trainable().values())
        self._flats: dict[tuple[int, ...], tuple[list[Tensor], list[Tensor]]] = {}

    def join(self, worker: Worker, steps_per_epoch: int) -> Optimization:
        self._world, self._learner = worker.world, worker.learner
        self._optimization = Optimization(self._job, self._job.trainable(), steps_per_epoch)
        self._remember_weights()
        return self._optimization

    def step(self, weight: float, whole: int) -> None:
        if self._world.size > 1:
            weight = self._sum_gradients(weight)
            self._share_own_changes()
        self._optimization.step(self._learner.correction(weight, whole))
        self._remember_weights()

    def state(self) -> OptimizerState:
        return self._optimization.state()

    def load(self, state: OptimizerState) -> None:
        self._optimization.load(state)

    def _remember_weights(self) -> None:
        is_needed = self._job.traits.changes_own_weights and self._world.size > 1
        self._before = [tensor.detach().clone() for tensor in self._weights] if is_needed else []

    @torch.no_grad()
    def _share_own_changes(self) -> None:
        """A weight that `forward` changed, as `Embedding(max_norm=…)` does, takes the mean of the ranks that did."""
        for tensor, before in zip(self._weights, self._before, strict=False):
            changed = tensor != before
            values, ranks = totals = torch.stack([tensor * changed, changed.to(tensor.dtype)]).contiguous()
            self._world.sum(totals)
            tensor.copy_(torch.where(ranks != 0, values / ranks, tensor))

    def _sum_gradients(self, weight: float) -> float:
        """Returns the sum of the ranks' weights. A parameter that no rank used keeps having no gradient."""
        kinds = [_UNUSED if w.grad is None else _SPARSE if w.grad.is_sparse else _DENSE for w in self._weights]
        census = torch.tensor([weight, *kinds], dtype=torch.float64)
        self._world.sum(census)
        total, *users = census.tolist()
        self._sum_dense([index for index, count in enumerate(users) if count % _SPARSE])
        self._sum_sparse([self._weights[i] for i, count in enumerate(users) if count and not count % _SPARSE])
        return total  # type: ignore[no-any-return]

    def _sum_dense(self, indices: list[int]) -> None:
        weights = [self._weights[index] for index in indices]
        if tuple(indices) not in self._flats:
            self._flats = {tuple(indices): flat_zeros_like(weights)}
        buffers, views = self._flats[tuple(indices)]
        for tensor, view in zip(weights, views, strict=True):
            tensor.grad = view.zero_() if tensor.grad is None else view.copy_(tensor.grad.to_dense())
        for buffer in buffers:
            self._world.sum(buffer)

    def _sum_sparse(self, weights: list[Any]) -> None:
        """Only the rows that were touched travel."""
        if not weights:
            return
        mine = [None if tensor.grad is None else tensor.grad.coalesce() for tensor in weights]
        sent = [None if g is None else (g.indices().numpy(), g.values().numpy()) for g in mine]
        for tensor, shares in zip(weights, zip(*self._world.all_gather(sent), strict=True), strict=True):
            indices, values = zip(*(map(torch.from_numpy, share) for share in shares if share), strict=True)
            summed = torch.sparse_coo_tensor(
                torch.cat(indices, 1), torch.cat(values), tensor.shape, check_invariants=False
            )
            tensor.grad = summed.coalesce()

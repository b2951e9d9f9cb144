"""The fast synchronous step: one copy of the weights in shared memory, of which each rank steps a slice.

A rank writes its gradient to a row of its own, then sums its slice of all the rows and steps that. So its work
in a merge does not grow with the number of ranks, and the optimizer's state is held once.
"""

import math
from typing import Any

import torch
from torch import Tensor

from exptrain.strategies.flat import ALIGNMENT, Addresses, Layout, move_to_shared_memory
from exptrain.training.job import Job
from exptrain.training.optim.optimization import Optimization, OptimizerState, is_element_wise
from exptrain.training.worker import Worker
from exptrain.world.base import share
from exptrain.world.memory import shared_zeros


def can_slice(job: Job, ranks: int) -> bool:
    weights = list(job.trainable().values())
    return (
        is_element_wise(job)
        and not job.traits.sparse_gradients
        and job.traits.can_share_weights
        and all(tensor.dtype == weights[0].dtype and tensor.is_floating_point() for tensor in weights)
        and sum(tensor.numel() for tensor in weights) >= ALIGNMENT * ranks
    )


class SlicedUpdate:
    def __init__(self, job: Job, ranks: int) -> None:
        self._job = job
        self._names, self._weights = map(list, zip(*job.trainable().items(), strict=True))
        self._layout = Layout(self._weights)
        self._flat = move_to_shared_memory(self._weights)
        self._addresses = Addresses(self._weights)
        self._rows = shared_zeros(ranks, self._layout.size, dtype=self._flat.dtype)
        # For each rank: its share's weight, and whether it left any parameter unused; then which it used.
        self._notes = shared_zeros(ranks, ALIGNMENT, dtype=torch.float64).numpy()[:, :2]
        self._used = shared_zeros(ranks, len(self._weights), dtype=torch.bool).numpy()

    def join(self, worker: Worker, steps_per_epoch: int) -> Optimization:
        self._world, self._learner = worker.world, worker.learner
        rank, ranks = worker.world.rank, worker.world.size
        blocks = share(self._layout.size // ALIGNMENT, rank, ranks)
        mine = slice(blocks.start * ALIGNMENT, blocks.stop * ALIGNMENT)
        self._my_views = self._layout.views(self._rows[rank])
        if worker.learner.chain:
            worker.learner.chain.write_gradients_to(dict(zip(self._weights, self._my_views, strict=True)))
        self._total = self._rows[rank, mine]  # No other rank reads this part of our row.
        self._others = [self._rows[other, mine] for other in range(ranks) if other != rank]

        self._spans: dict[int, slice] = {}
        """For each parameter that reaches into our slice, which of its elements do."""
        self._segments: list[tuple[int, Tensor, Tensor]] = []
        for index, start in enumerate(self._layout.starts):
            low, high = max(start, mine.start), min(start + self._weights[index].numel(), mine.stop)
            if low < high:
                self._spans[index] = slice(low - start, high - start)
                self._segments.append((index, self._flat[low:high], self._rows[rank, low:high]))
        segments = {self._names[index]: segment for index, segment, _ in self._segments}
        self._optimization = Optimization(self._job, segments, steps_per_epoch)
        return self._optimization

    def step(self, weight: float, whole: int) -> None:
        self._publish(weight)
        self._world.barrier()
        for other in self._others:
            self._total.add_(other)
        weights, incomplete = self._notes.T.tolist()
        used: Any = self._used.any(0) if all(incomplete) else None
        for index, segment, gradient in self._segments:
            segment.grad = gradient if used is None or used[index] else None
        factor = self._learner.correction(sum(weights), whole)
        if most := self._job.settings.trainer.clip_grad_norm:
            factor *= min(most / (factor * self._norm() + 1e-6), 1.0)
        if factor != 1.0:
            self._total.mul_(factor)
        self._optimization.apply_gradients()
        self._world.barrier()

    def state(self) -> OptimizerState:
        """Joins the ranks' slices into the state that one process would have."""
        states = self._world.gather(self._optimization.state())
        tensors = {}
        for index, name in enumerate(self._names):
            if slices := [state["tensors"][name] for state in states if name in state["tensors"]]:
                tensors[name] = {key: self._joined(index, [kept[key] for kept in slices]) for key in slices[0]}
        return {"tensors": tensors, "groups": states[0]["groups"] if states else []}

    def load(self, state: OptimizerState) -> None:
        tensors = {
            self._names[index]: {key: self._cut(index, key, value) for key, value in kept.items()}
            for index in self._spans
            if (kept := state["tensors"].get(self._names[index]))
        }
        self._optimization.load(state | {"tensors": tensors})

    def _publish(self, weight: float) -> None:
        self._addresses.check()
        gradients = [tensor.grad for tensor in self._weights]
        is_complete = all(gradient is not None and not gradient.is_sparse for gradient in gradients)
        if is_complete:
            if gradients[0] is not self._my_views[0]:  # Else a chain has written them there.
                torch._foreach_copy_(self._my_views, gradients)  # type: ignore[arg-type]
        else:
            self._used[self._world.rank] = [gradient is not None for gradient in gradients]
            for view, gradient in zip(self._my_views, gradients, strict=True):
                view.zero_() if gradient is None else view.copy_(gradient.to_dense())
        self._notes[self._world.rank] = weight, not is_complete
        for tensor in self._weights:
            tensor.grad = None

    def _norm(self) -> float:
        squares = torch.linalg.vector_norm(self._total).double().square().view(1)
        self._world.sum(squares)
        return math.sqrt(squares)

    def _joined(self, index: int, values: list[Any]) -> Any:
        is_per_element = isinstance(values[0], Tensor) and values[0].ndim == 1
        return self._layout.shaped(index, torch.cat(values)) if is_per_element else values[0]

    def _cut(self, index: int, key: str, value: Any) -> Any:
        if key in ("step", "mu_product") or not isinstance(value, Tensor):
            return value
        flat = value.new_empty(value.numel())
        self._layout.shaped(index, flat).copy_(value)
        return flat[self._spans[index]]

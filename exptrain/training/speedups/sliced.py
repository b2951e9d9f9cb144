"""A faster merge and update: one copy of the weights in shared memory, of which each rank updates a slice.

A rank writes its gradient to a row of its own, then sums its slice of all the rows and steps that. So its work
does not grow with the number of ranks, and the optimizer's state is held once. `applies` says when this can be used.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from exptrain.training import storable
from exptrain.training.optim.optimization import Optimization, OptimizerState, state_by_name
from exptrain.training.optim.param_groups import OptimizerFactory
from exptrain.training.speedups.optimizer import DirectStep, is_stock
from exptrain.training.speedups.write_trap import WriteTrap
from exptrain.world.base import World, share
from exptrain.world.flat import ALIGNMENT
from exptrain.world.memory import shared_zeros
from exptrain.world.nested import broadcast_nested


def applies(weights: list[Any], factory: OptimizerFactory, ranks: int) -> bool:
    """The caller also makes sure that gradients are dense, and that only the optimizer changes the weights."""
    return (
        factory.speedups
        and is_stock(factory.kind)
        and all(tensor.dtype == weights[0].dtype and tensor.is_floating_point() for tensor in weights)
        and sum(tensor.numel() for tensor in weights) >= ALIGNMENT * ranks
    )


class SharedWeights:
    """Made before the fork. The `trap` holds the weights, and notices a model that writes to them."""

    def __init__(self, named: Mapping[str, Tensor], trap: WriteTrap, ranks: int) -> None:
        names = {tensor: name for name, tensor in named.items()}
        self.trap, self.layout, self.tensors = trap, trap.layout, list(trap.tensors.values())
        self.names, self.in_order = [names[tensor] for tensor in self.tensors], dict(named)
        self.gradients = shared_zeros(ranks, self.layout.size, dtype=trap.flat.dtype)
        # For each rank: its loss's weight, whether it left a parameter unused, and its veto; then which it used.
        self.headers = shared_zeros(ranks, ALIGNMENT, dtype=torch.float64).numpy()[:, :3]
        self.used = shared_zeros(ranks, len(self.tensors), dtype=torch.bool).numpy()


class SlicedUpdate:
    optimization: Optimization
    """Over the `segments`. Its state is saved and loaded as that of the whole parameters."""

    def __init__(self, shared: SharedWeights, world: World) -> None:
        self._shared, self._world = shared, world
        blocks, row = share(shared.layout.size // ALIGNMENT, world.rank, world.size), shared.gradients[world.rank]
        mine = slice(blocks.start * ALIGNMENT, blocks.stop * ALIGNMENT)
        self._my_views = shared.layout.views(row)
        self.gradients = dict(zip(shared.tensors, self._my_views, strict=True))
        self._total = row[mine]  # No other rank reads this part of our row.
        self._others = [shared.gradients[other, mine] for other in range(world.size) if other != world.rank]

        self._spans: dict[int, slice] = {}
        """For each parameter that reaches into our slice, which of its elements do."""
        self._segments: list[tuple[int, Tensor, Tensor]] = []
        for index, start in enumerate(shared.layout.starts):
            low, high = max(start, mine.start), min(start + shared.tensors[index].numel(), mine.stop)
            if low < high:
                self._spans[index] = slice(low - start, high - start)
                self._segments.append((index, shared.trap.flat[low:high], row[low:high]))
        self.segments = {shared.names[index]: segment for index, segment, _ in self._segments}

    def applies(self) -> bool:
        """Whether it still does: the model has written to no weight, and the optimizer has got no hook."""
        step = self.optimization.call_step
        return (
            len(self._shared.trap.tensors) == len(self._shared.tensors)
            and isinstance(step, DirectStep)
            and step.applies
        )

    def leave(self, *, takes_state: bool) -> None:
        """Puts the optimizer on the whole parameters."""
        state, optimization = broadcast_nested(self._world, self.state()), self.optimization
        optimization.tensors.clear()
        optimization.optimizer.state.clear()
        for group in optimization.optimizer.param_groups:
            group["params"] = []
        if takes_state:
            optimization.add(self._shared.in_order)
            optimization.load(state)

    def merge(self, weight: float, *, veto: bool = False) -> float | None:
        """Returns the total weight. If any rank has a `veto`, it returns None and the gradients stay as they were."""
        total = self.merge_written(weight, veto=veto, is_complete=self._publish())
        for tensor in () if total is None else self._shared.tensors:
            tensor.grad = None
        return total

    def merge_written(self, weight: float, *, veto: bool, is_complete: bool = True) -> float | None:
        """Likewise, once this rank's gradients lie in `gradients`."""
        self._shared.headers[self._world.rank] = weight, not is_complete, veto
        self._world.barrier()
        weights, incomplete, vetoes = self._shared.headers.T.tolist()
        if any(vetoes):
            self._world.barrier()  # No rank may write its next header before all have read these.
            return None
        for other in self._others:
            self._total.add_(other)
        used: Any = self._shared.used.any(0) if all(incomplete) else None
        for index, segment, gradient in self._segments:
            segment.grad = gradient if used is None or used[index] else None
        return sum(weights)  # type: ignore[no-any-return]

    def step(self, factor: float = 1.0) -> None:
        if self.optimization.factory.clip_norm:
            factor *= min(self.optimization.factory.clip_norm / (factor * self._norm() + 1e-6), 1.0)
        if factor != 1.0:
            self._total.mul_(factor)
        with torch.no_grad():
            self.optimization.call_step()
        self._world.barrier()

    def state(self) -> OptimizerState:
        """On rank 0, and good until the next merge: the slices are joined in the gradients' rows, which lie idle."""
        world, own = self._world, state_by_name(self.optimization.state())
        outline = {
            name: {key: ... if _is_per_element(value) else value for key, value in state.items()}
            for name, state in own.items()
        }
        outlines = {name: state for some in world.all_gather(outline) for name, state in some.items() if state}
        tensors = {name: outlines[name] for name in self._shared.names if name in outlines}
        keys = list(dict.fromkeys(key for state in tensors.values() for key, value in state.items() if value is ...))
        for number, key in enumerate(keys):
            row, is_reused = self._shared.gradients[number % world.size], number + world.size < len(keys)
            places = {
                name: (index, row[start : start + self._shared.tensors[index].numel()])
                for index, (name, start) in enumerate(zip(self._shared.names, self._shared.layout.starts, strict=True))
                if tensors.get(name, {}).get(key) is ...
            }
            for name, (index, flat) in places.items():
                if index in self._spans:
                    flat[self._spans[index]] = own[name][key]
            world.barrier()
            for name, (index, flat) in places.items() if world.rank == 0 else ():
                joined = flat.clone() if is_reused else storable.without_surroundings(flat)
                tensors[name][key] = self._shared.layout.shaped(index, joined)
            world.barrier()
        return {"tensors": tensors if world.rank == 0 else {}}

    def load(self, state: OptimizerState) -> None:
        names, whole = self._shared.names, state_by_name(state)
        tensors = {
            names[index]: {key: self._cut(index, key, value) for key, value in whole[names[index]].items()}
            for index in self._spans
            if names[index] in whole
        }
        self.optimization.load(
            {
                "tensors": tensors,
            }
        )

    def _publish(self) -> bool:
        """Returns whether every parameter has a gradient."""
        shared, rank = self._shared, self._world.rank
        gradients: list[Any] = [tensor.grad for tensor in shared.tensors]
        is_complete = all(gradient is not None and not gradient.is_sparse for gradient in gradients)
        if is_complete and hasattr(torch, "_foreach_copy_"):
            torch._foreach_copy_(self._my_views, gradients)
        else:
            shared.used[rank] = [gradient is not None for gradient in gradients]
            for view, gradient in zip(self._my_views, gradients, strict=True):
                view.zero_() if gradient is None else view.copy_(gradient.to_dense())
        return is_complete

    def _norm(self) -> float:
        squares = torch.linalg.vector_norm(self._total).double().square().view(1)
        self._world.sum(squares)
        return math.sqrt(squares)

    def _cut(self, index: int, key: str, value: Any) -> Any:
        if key in ("step", "mu_product") or not isinstance(value, Tensor):
            return value
        flat = value.new_empty(value.numel())
        self._shared.layout.shaped(index, flat).copy_(value)
        return flat[self._spans[index]].clone()


def _is_per_element(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 1

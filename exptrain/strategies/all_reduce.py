"""The merge of `ddp_cpu` where each rank has the whole model and optimizer. It serves any model and any optimizer."""

from typing import Any

import torch
from torch import Tensor

from exptrain.world.base import World
from exptrain.world.flat import flat_zeros_like

_MOST_SETS = 2
_UNUSED, _DENSE, _SPARSE = 0, 1, 1 << 12  # Summed over the ranks, these still tell which kinds there were.


class AllReduce:
    def __init__(self, weights: list[Any], world: World) -> None:
        self._weights, self._world = weights, world
        self._flats: dict[tuple[int, ...], tuple[list[Tensor], list[Tensor]]] = {}

    def merge(self, weight: float, *, veto: bool = False) -> float | None:
        """Sums the gradients, and returns the sum of the losses' weights. If any rank has a `veto`, it does neither.

        A parameter that no rank used keeps having no gradient.
        """
        kinds = [_UNUSED if w.grad is None else _SPARSE if w.grad.is_sparse else _DENSE for w in self._weights]
        census = torch.tensor([weight, veto, *kinds], dtype=torch.float64)
        self._world.sum(census)
        total, vetoes, *users = census.tolist()
        if vetoes:
            return None
        self._sum_dense([index for index, count in enumerate(users) if count % _SPARSE])
        self._sum_sparse([self._weights[i] for i, count in enumerate(users) if count and not count % _SPARSE])
        return total  # type: ignore[no-any-return]

    def _sum_dense(self, indices: list[int]) -> None:
        weights = [self._weights[index] for index in indices]
        if tuple(indices) not in self._flats:
            # Each phase has a set of its own, but a model that picks layers at random has no end of sets.
            self._flats = dict(list(self._flats.items())[-_MOST_SETS + 1 :]) | {
                tuple(indices): flat_zeros_like(weights)
            }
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

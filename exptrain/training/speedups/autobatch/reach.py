"""Which weights a plain backward pass would reach.

A result that no sample uses still gets a gradient, of zeros, if its call was joined with others. An optimizer would
then apply weight decay and momentum to a weight that a plain loop leaves alone.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from exptrain.training.speedups.autobatch.pending import Value


def weights_behind(tensors: Iterable[Tensor], copied_from: Mapping[Any, Value]) -> set[Tensor]:
    """Follows autograd's graph, and from each node in `copied_from` the recorded calls in its place."""
    weights, seen, ahead = set[Tensor](), set[Any](), list[Any](tensors)
    while ahead:
        if (item := ahead.pop()) is None or item in seen:
            continue
        seen.add(item)
        if isinstance(item, Tensor):
            weights.add(item) if item.is_leaf else ahead.append(item.grad_fn)
        elif isinstance(item, Value):
            if item.source is not None:
                ahead += *item.source.inputs, *item.source.plan.weights
            elif item.kind.requires_grad:
                ahead.append(item.tensor)
        elif item in copied_from:
            ahead.append(copied_from[item])
        else:
            ahead += getattr(item, "variable", None), *(node for node, _ in item.next_functions)
    return weights

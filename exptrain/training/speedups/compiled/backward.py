"""Adds the backward pass to a captured graph, as `Gradients.compute` would take it."""

import contextlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.attention import SDPBackend, sdpa_kernel

from exptrain.training import sync_batch_norm
from exptrain.training.speedups.compiled import batch_norm, products, thin_convolutions, thin_pooling
from exptrain.training.speedups.compiled.capture import Call
from exptrain.training.speedups.compiled.program import Obstacle
from exptrain.training.speedups.compiled.ranges import RangeChecks

_SHORT_SEQUENCE = 64  # Up to here, attention is faster as plain products than in torch's tiled kernel.
_FOR_ONE_THREAD = products.REPLACEMENTS | thin_convolutions.REPLACEMENTS | thin_pooling.REPLACEMENTS


class Recipe(NamedTuple):
    """All that a program depends on, beside the captured graph and the forms of its inputs."""

    share: int
    whole: int
    sums: bool
    precision: str
    threads: int
    trained: list[int]
    """The inputs whose gradient is wanted."""
    synchronised: dict[int, int]
    """For each BatchNorm layer that spans the ranks: its number, and the input by which it is told."""


class Joint(NamedTuple):
    graph: GraphModule
    inputs: list[Tensor]
    differentiated: list[int]
    written: list[int]
    draws: bool


def with_backward(call: Call, recipe: Recipe, autocast: Callable[[], Any]) -> Joint:
    size, used = len(call.inputs), list[int]()

    def step(*tensors: Tensor) -> tuple[Tensor]:
        with autocast(), _synchronised(tensors, recipe.synchronised), RangeChecks():
            (outcome,) = call.graph(*tensors[:size])
        is_scaled = not recipe.sums and recipe.share < recipe.whole
        loss = outcome[0] * (outcome[1].detach() / recipe.whole) if is_scaled else outcome[0]
        gradients = torch.autograd.grad(loss, [tensors[index] for index in recipe.trained], allow_unused=True)
        for index, into, gradient in zip(recipe.trained, tensors[size:], gradients, strict=True):
            if gradient is not None:
                used.append(index)
                into.copy_(gradient)
        return (outcome.detach(),)

    into = {index: torch.empty_like(call.inputs[index]) for index in recipe.trained}
    is_small = recipe.threads == 1 and recipe.precision != "bf16"
    with sdpa_kernel(SDPBackend.MATH) if is_small and _has_short_sequences(call) else contextlib.nullcontext():
        trace = make_fx(step, _FOR_ONE_THREAD if is_small else {}, tracing_mode="fake")
        graph = trace(*call.inputs, *into.values())
    inputs = graph.graph.find_nodes(op="placeholder")
    written = _written(graph, inputs[:size])
    for index, node in zip(recipe.trained, inputs[size:], strict=True):
        if index in used:
            products.write_in_place(graph.graph, node)
        else:
            graph.graph.erase_node(node)
    graph.recompile()
    draws = any(torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) for node in graph.graph.nodes)
    examples = [tensor.detach() for tensor in call.inputs] + [into[index] for index in used]
    return Joint(graph, examples, used, written, draws)


def _synchronised(tensors: tuple[Tensor, ...], marks: dict[int, int]) -> contextlib.AbstractContextManager[None]:
    numbers = list(marks)
    layers = [SimpleNamespace(running_mean=tensors[index]) for index in marks.values()]
    return sync_batch_norm.replaced(layers, lambda place, *rest: batch_norm.normalise(numbers[place], *rest))


def _has_short_sequences(call: Call) -> bool:
    attending = (node for node in call.graph.graph.nodes if "attention" in getattr(node.target, "__name__", ""))
    # Keys are [length, batch, width] in nn.MultiheadAttention, and [..., length, width] elsewhere.
    lengths = [
        node.all_input_nodes[:2][-1].meta["example_value"].shape[0 if "multi_head" in node.target.__name__ else -2]
        for node in attending
    ]
    return max(lengths, default=0) <= _SHORT_SEQUENCE


def _written(graph: GraphModule, inputs: list[torch.fx.Node]) -> list[int]:
    held = [_storage(node) for node in inputs]
    written = set()
    for node in (node for node in graph.graph.nodes if hasattr(node.target, "_schema")):
        for argument, value in zip(node.target._schema.arguments, node.args, strict=False):
            # BatchNorm's schema does not own up to it.
            if (argument.alias_info and argument.alias_info.is_write) or argument.name.startswith("running_"):
                values = value if isinstance(value, list | tuple) else [value]
                written |= {_storage(one) for one in values if isinstance(one, torch.fx.Node)}
    if any(held.count(storage) > 1 for storage in written):
        raise Obstacle("the step writes to a tensor that shares its memory with another")
    return [index for index, storage in enumerate(held) if storage in written]


def _storage(node: torch.fx.Node) -> StorageWeakRef:
    return StorageWeakRef(node.meta["val"].untyped_storage())

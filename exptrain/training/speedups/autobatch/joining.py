"""Makes a group of like calls as one."""

from collections.abc import Sequence

import torch
from torch import Tensor

from exptrain.training.speedups.autobatch.agenda import Call
from exptrain.training.speedups.autobatch.pending import Kind, OneAtATime, Stack, Value
from exptrain.training.speedups.autobatch.plans import row_shape


def make(calls: list[Call]) -> None:
    """Gives each call its results."""
    first, plan = calls[0], calls[0].plan
    with torch.set_grad_enabled(plan.has_grad):
        if len(calls) == 1:
            for value, tensor in zip(first.results, plan.compute(*map(Value.get, first.inputs)), strict=True):
                value.tensor = _as_planned(tensor, value.kind, 0)
        elif plan.row_dimensions is None or all(call.plan is plan for call in calls):
            _stacked(calls)
        else:
            _end_to_end(calls, plan.row_dimensions)


def _stacked(calls: list[Call]) -> None:
    plan = calls[0].plan
    inputs = [_stack(values) for values in zip(*(call.inputs for call in calls), strict=True)]
    if (dimensions := plan.row_dimensions) is None:
        results = torch.vmap(plan.compute)(*inputs)
    else:
        count = len(calls) * _rows(plan.inputs[0], dimensions)
        shapes = ((count, *row_shape(kind, dimensions)) for kind in plan.inputs)
        rows = zip(plan.compute(*map(_shaped, inputs, shapes)), plan.results, strict=True)
        results = [_shaped(tensor, (len(calls), *kind.shape)) for tensor, kind in rows]
    for number, (tensor, kind) in enumerate(zip(results, plan.results, strict=True)):
        stack = Stack(_as_planned(tensor, kind, 1))
        for row, call in enumerate(calls):
            value = call.results[number]
            value.stack, value.row = stack, row


def _end_to_end(calls: list[Call], dimensions: int) -> None:
    counts = [_rows(call.plan.inputs[0], dimensions) for call in calls]
    inputs = []
    for values in zip(*(call.inputs for call in calls), strict=True):
        row = row_shape(values[0].kind, dimensions)
        inputs.append(torch.cat([_shaped(v.get(), (count, *row)) for v, count in zip(values, counts, strict=True)]))
    for number, tensor in enumerate(calls[0].plan.compute(*inputs)):
        for call, rows in zip(calls, tensor.split_with_sizes(counts), strict=True):
            value = call.results[number]
            value.tensor = _shaped(rows, value.kind.shape)


def _stack(values: Sequence[Value]) -> Tensor:
    source = values[0].stack
    # The gradient of a selection is as large as its source, so a few rows of many are better taken one by one.
    if source is None or 4 * len(values) < len(source.tensor) or any(value.stack is not source for value in values):
        return torch.stack([value.get() for value in values])
    rows = [value.row for value in values]
    if rows == list(range(len(source.tensor))):
        return source.tensor
    return source.tensor.index_select(0, torch.tensor(rows, device=source.tensor.device))


def _rows(kind: Kind, dimensions: int) -> int:
    return (kind.shape[:-1] if dimensions else kind.shape).numel()


def _shaped(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    return tensor if tensor.shape == shape else tensor.reshape(shape)


def _as_planned(tensor: Tensor, kind: Kind, added_dimensions: int) -> Tensor:
    if tensor.shape[added_dimensions:] != kind.shape:
        raise OneAtATime("the shape of a result depends on the values")
    return tensor if tensor.dtype == kind.dtype else tensor.to(kind.dtype)  # vmap promotes scalars in its own way.

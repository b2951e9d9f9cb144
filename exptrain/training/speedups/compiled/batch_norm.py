"""Synchronised BatchNorm within a program. Only the exchanges between the ranks call back into Python."""

from typing import Any

import torch
from torch import Tensor

from exptrain.training.sync_batch_norm import SyncBatchNorm

# Eager code exchanges other sums going backward, so a rank that is eager must not take these for its own.
_BACKWARD_TAGS = 1 << 16


def _moments(mean: Tensor, variance: Tensor, own: int, layer: int) -> Tensor:
    count, norms = own, SyncBatchNorm.active
    if norms:
        count, mean, variance = norms.moments(layer, own, mean, variance)
    return torch.stack([mean, variance, torch.full_like(mean, count)])


def _summed(gradient: Tensor, layer: int) -> Tensor:
    summed = SyncBatchNorm.active and SyncBatchNorm.active.exchange(_BACKWARD_TAGS + layer, 0, *gradient)
    return (summed[1] if summed else gradient).clone(memory_format=torch.contiguous_format)


_operators = torch.library.Library("exptrain", "FRAGMENT")
_operators.define("whole_moments(Tensor mean, Tensor variance, int own, int layer) -> Tensor")
_operators.define("summed_over_ranks(Tensor gradient, int layer) -> Tensor")
_operators.impl("whole_moments", _moments, "CPU")
_operators.impl("summed_over_ranks", _summed, "CPU")
_operators.impl("whole_moments", lambda mean, *_: mean.new_empty(3, len(mean)), "Meta")
_operators.impl("summed_over_ranks", lambda gradient, _: gradient.new_empty(gradient.shape), "Meta")


class _WholeMoments(torch.autograd.Function):
    """From a share's mean and variance to the batch's mean, variance and number of values."""

    @staticmethod
    def forward(ctx: Any, mean: Tensor, variance: Tensor, own: int, layer: int) -> Tensor:
        moments: Tensor = torch.ops.exptrain.whole_moments(mean, variance, own, layer)
        ctx.save_for_backward(mean - moments[0], own / moments[2])
        ctx.layer = layer
        return moments

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gap, part = ctx.saved_tensors
        to_mean, to_variance = torch.ops.exptrain.summed_over_ranks(gradient[:2], ctx.layer) * part
        return to_mean + 2 * gap * to_variance, to_variance, None, None


def normalise(
    layer: int,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
) -> Tensor:
    values, by_channel = input.float() if input.dtype == torch.bfloat16 else input, (-1, *[1] * (input.ndim - 2))
    own_variance, own_mean = torch.var_mean(values, [0, *range(2, input.ndim)], correction=0)
    own = input.numel() // input.shape[1]
    mean, variance, count = _WholeMoments.apply(own_mean.double(), own_variance.double(), own, layer)  # type: ignore[no-untyped-call]
    if running_mean is not None and running_var is not None:
        with torch.no_grad():
            running_mean.lerp_(mean.to(running_mean.dtype), momentum)
            running_var.lerp_((variance * (count / (count - 1))).to(running_var.dtype), momentum)
    scale = (variance + eps).rsqrt().to(values.dtype)
    scale = scale if weight is None else scale * weight
    output = (values - mean.to(values.dtype).view(by_channel)) * scale.view(by_channel)
    return (output if bias is None else output + bias.view(by_channel)).to(input.dtype)  # type: ignore[no-any-return]

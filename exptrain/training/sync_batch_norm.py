"""BatchNorm over the whole batch, of which each rank holds a share. torch's SyncBatchNorm needs GPUs.

The ranks add up their sums at each layer, going forward and going backward. Each also says which layer it is at.
If they are at different ones they stop exchanging, so none waits, and the caller takes the step again on one rank.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from exptrain.training.torch_internals import is_batch_norm
from exptrain.world.base import World

_HEADER = 4
_DONE, _CANNOT = -1, -2
_CANCELLATION = 1e-4  # A variance below this share of the squared mean is computed again, around the mean.


def batch_norms(model: nn.Module) -> list[Any]:
    """The layers that can be told by their tensors, which all can that have weights or running statistics."""
    layers: list[Any] = [layer for layer in model.modules() if is_batch_norm(layer)]
    return [layer for layer in layers if layer.running_mean is not None or layer.weight is not None]


def statistics(model: nn.Module) -> dict[str, Tensor]:
    buffers = {id(buffer) for layer in batch_norms(model) for buffer in layer.buffers(recurse=False)}
    return {name: buffer for name, buffer in model.named_buffers() if id(buffer) in buffers}


def marks_of(layers: list[Any]) -> list[Tensor]:
    """The tensors by which torch's function can tell the layers."""
    return [layer.weight if layer.running_mean is None else layer.running_mean for layer in layers]


@contextlib.contextmanager
def replaced(layers: list[Any], normalise: Callable[..., Tensor]) -> Iterator[None]:
    """Meanwhile, these layers call `normalise` where they would use the batch's statistics. They stay as they are."""
    torchs = functional.batch_norm
    numbers = {id(mark): number for number, mark in enumerate(marks_of(layers))}

    def batch_norm(
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        number = numbers.get(id(weight if running_mean is None else running_mean))
        if number is None or not training:
            return torchs(input, running_mean, running_var, weight, bias, training, momentum, eps)
        return normalise(number, input, running_mean, running_var, weight, bias, momentum, eps)

    functional.batch_norm = batch_norm
    try:
        yield
    finally:
        functional.batch_norm = torchs


class SyncBatchNorm:
    active: ClassVar["SyncBatchNorm | None"] = None
    """During a pass, for a compiled step to find."""

    def __init__(self, model: nn.Module, world: World, *, compiled: bool) -> None:
        self._layers, self._world = batch_norms(model), world
        self._message = torch.zeros(
            _HEADER + 2 * max(layer.num_features for layer in self._layers), dtype=torch.float64
        )
        self._numbers = self._message.numpy()
        self._normalise = torch.compiler.disable(self._forward) if compiled else self._forward
        self.has_failed = self._is_idle = False
        tracking = ((number, layer) for number, layer in enumerate(self._layers) if layer.running_mean is not None)
        self._rewritten = [(n, layer) for n, layer in tracking if type(layer).forward is not nn.BatchNorm1d.forward]
        """Subclasses with a `forward` of their own, which may never call torch's function."""

    @contextlib.contextmanager
    def synchronised(self, *, is_idle: bool) -> Iterator[None]:
        """Around a forward and backward pass. Afterwards all ranks agree on `has_failed`."""
        self.has_failed, self._is_idle = False, is_idle
        self._unreached = {number: layer.running_mean.clone() for number, layer in self._rewritten}
        with replaced(self._layers, self._normalise):
            SyncBatchNorm.active = self
            yield
        SyncBatchNorm.active = None
        if not all(torch.equal(self._layers[number].running_mean, old) for number, old in self._unreached.items()):
            self.give_up()
        self.wait_for_others()

    def give_up(self) -> None:
        """All ranks will find that this pass `has_failed`."""
        self.exchange(_CANNOT)

    def wait_for_others(self) -> None:
        """A rank that has no sample adds nothing to the others' sums until they are done."""
        while not self.has_failed and self.exchange(None if self._is_idle else _DONE) is not None:
            pass

    def exchange(self, layer: int | None, count: int = 0, *sums: Tensor) -> tuple[int, Tensor] | None:
        """Adds up two sums for each channel. Returns None if all ranks are done, or are not at the same layer."""
        if self.has_failed:
            return None
        numbers, channels = self._numbers, len(sums[0]) if sums else 0
        numbers[:] = 0
        if layer is not None:
            numbers[:_HEADER] = 1, layer, layer**2, count
        totals = self._message[_HEADER : _HEADER + 2 * channels].view(2, channels)
        for total, values in zip(totals, sums, strict=False):
            total.copy_(values)
        self._world.sum(self._message)
        ranks, layers, squares, total_count = numbers[:_HEADER].tolist()
        self.has_failed = layers**2 != ranks * squares or layers == ranks * _CANNOT != 0
        return None if self.has_failed or layers == ranks * _DONE else (int(total_count), totals)

    def _forward(
        self,
        number: int,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        momentum: float,
        eps: float,
    ) -> Tensor:
        values = input.float() if input.dtype == torch.bfloat16 else input
        with torch.no_grad():
            count, mean, variance = self.moments(number, *_own_moments(values.detach()))
            if running_mean is not None and running_var is not None and count > 1:
                running_mean.lerp_(mean.to(running_mean.dtype), momentum)
                running_var.lerp_((variance * (count / (count - 1))).to(running_var.dtype), momentum)
        moments = mean.to(values.dtype), variance.to(values.dtype)
        return _Normalise.apply(values, weight, bias, *moments, eps, count, self, 3 * number + 2).to(input.dtype)  # type: ignore[no-any-return,no-untyped-call]

    def moments(self, number: int, own: int, own_mean: Tensor, own_variance: Tensor) -> tuple[int, Tensor, Tensor]:
        """At a layer, from this rank's number of values, mean and variance to the whole batch's."""
        self._unreached.pop(number, None)
        tag = 3 * number
        summed = self.exchange(tag, own, own_mean * own, torch.addcmul(own_variance, own_mean, own_mean) * own)
        if summed is None or summed[0] < 2:
            self.has_failed = self.has_failed or self.exchange(_CANNOT) is None  # torch has its own answer to that.
            return max(own, 1), own_mean, own_variance
        count, (mean, square) = summed[0], summed[1] / summed[0]
        variance = torch.addcmul(square, mean, mean, value=-1)
        if (variance < _CANCELLATION * square).any():
            again = self.exchange(tag + 1, own, (own_variance + (own_mean - mean).square()) * own)
            variance = again[1][0] / count if again else own_variance
        return count, mean, variance


def _own_moments(values: Tensor) -> tuple[int, Tensor, Tensor]:
    own = values.numel() // values.shape[1]
    moments = torch.batch_norm_update_stats(values, None, None, 0.0) if own else values.new_zeros(2, values.shape[1])
    return own, moments[0].double(), moments[1].double()


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        mean: Tensor,
        variance: Tensor,
        eps: float,
        *where: Any,
    ) -> Tensor:
        ctx.save_for_backward(input, weight, mean, variance)
        ctx.eps, ctx.where = eps, where
        return _affine(input, weight, bias, mean, variance, eps)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (input, weight, mean, variance), (count, sync, tag) = ctx.saved_tensors, ctx.where
        if torch.is_grad_enabled():  # A gradient of this gradient is wanted, as by a gradient penalty.
            sync.give_up()
        with torch.no_grad():
            inverse = (variance + ctx.eps).rsqrt()
            scale = torch.ones_like(mean) if weight is None else weight
            own_products, own_sums = (
                torch.ops.aten.native_batch_norm_backward(
                    gradient, input, scale, None, None, mean, inverse, True, ctx.eps, [False, True, True]
                )[1:]
                if input.numel()
                else torch.zeros_like(mean).expand(2, -1).clone()
            )
            to_input = None
            if ctx.needs_input_grad[0]:
                summed = sync.exchange(tag, 0, own_products, own_sums)
                factor = scale * inverse
                products, sums = (summed[1] / -count).to(mean.dtype) * factor if summed else (own_products, own_sums)
                to_input = _affine(input, products, sums, mean, variance, ctx.eps)
                to_input.addcmul_(gradient, factor.view(-1, *[1] * (input.ndim - 2)))
        wants_weight, wants_bias = ctx.needs_input_grad[1:3]
        return to_input, own_products if wants_weight else None, own_sums if wants_bias else None, *[None] * 6


def _affine(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, eps: float
) -> Tensor:
    return torch.batch_norm(input, weight, bias, mean, variance, False, 0.0, eps, False)

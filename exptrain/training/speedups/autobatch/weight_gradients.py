"""One gradient a pass for the weight of a linear layer or an embedding, however often it is called.

Autograd would make a tensor of the weight's size for each call, and add them up. Here a call only keeps its input and
its output's gradient. The weight's gradient is computed from all of them at the end of the backward pass.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _functorch
from torch.nn import functional

from exptrain.training.speedups.autobatch.pending import OneAtATime

_LEAST_ELEMENTS = 1 << 14


class WeightGradients:
    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self.layers: dict[nn.Module, _Layer] = {module: _Layer(module) for module in modules if _gains(module)}

    def allow_backward(self) -> None:
        for layer in self.layers.values():
            layer.uses.is_expected = True


def _gains(module: Any) -> bool:
    is_dense_table = type(module) is nn.Embedding and not module.sparse and not module.scale_grad_by_freq
    if not (is_dense_table or type(module) is nn.Linear) or "forward" in vars(module):
        return False
    weight = module.weight
    is_plain = type(weight) is nn.Parameter and weight.is_floating_point() and weight.requires_grad
    return is_plain and weight.numel() >= _LEAST_ELEMENTS and not torch.is_autocast_enabled(weight.device.type)


class _Uses:
    """Kept apart from the layer, which holds the graph that holds this."""

    def __init__(self, module: Any) -> None:
        self.module, self.is_expected = module, False
        self._inputs: list[Tensor] = []
        self._gradients: list[Tensor] = []

    def add(self, rows: Tensor, gradient: Tensor | None) -> None:
        if not self.is_expected:
            raise OneAtATime("the model or the step takes gradients itself")
        if gradient is not None:
            self._inputs.append(rows)
            self._gradients.append(gradient)

    def weight_gradient(self) -> Tensor | None:
        if not self._inputs:
            return None
        inputs, gradients = torch.cat(self._inputs), torch.cat(self._gradients)
        self._inputs, self._gradients = [], []
        if type(self.module) is nn.Linear:
            return gradients.T @ inputs
        table = torch.zeros_like(self.module.weight).index_add_(0, inputs, gradients)
        if self.module.padding_idx is not None:
            table[self.module.padding_idx] = 0
        return table


class _AfterAllUses(torch.autograd.Function):
    """Hands the bias through. Every use of the layer adds that, so autograd comes back here after the last of them."""

    @staticmethod
    def forward(context: Any, weight: Tensor, bias: Tensor, uses: _Uses) -> Tensor:
        context.uses = uses
        return bias.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return context.uses.weight_gradient(), gradient, None


class _Layer:
    def __init__(self, module: Any) -> None:
        self.uses, self._weight, self._is_linear = _Uses(module), module.weight.detach(), type(module) is nn.Linear
        bias = getattr(module, "bias", None)
        self._bias = _AfterAllUses.apply(module.weight, self._weight.new_zeros(()) if bias is None else bias, self.uses)  # type: ignore[no-untyped-call]

    def __call__(self, input: Tensor) -> Tensor:
        if _functorch.is_batchedtensor(input):  # Inside vmap. A hook needs the tensor that autograd sees.
            level = _functorch.maybe_get_level(input)
            stacked, dimension = _functorch._unwrap_batched(input, level)
            return _functorch._add_batch_dim(self(stacked.movedim(dimension, 0) if dimension else stacked), 0, level)  # type: ignore[no-any-return]
        leading = input.shape[:-1] if self._is_linear else input.shape
        rows = input if len(leading) == 1 else input.reshape(leading.numel(), *input.shape[len(leading) :])
        if self._is_linear:
            output = torch.addmm(self._bias, rows, self._weight.T)
        else:
            output = functional.embedding(rows, self._weight) + self._bias
        if output.requires_grad:
            uses, kept = self.uses, rows.detach()
            output.register_hook(lambda gradient: uses.add(kept, gradient))  # type: ignore[no-untyped-call]
        return output if len(leading) == 1 else output.view(*leading, output.shape[1])

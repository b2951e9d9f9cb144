"""Forward and backward through a plain perceptron, without autograd.

Around its few small products, module calls, the graph and the copying of gradients take a sixth of a step.
The kernels are those that autograd would call.
"""

from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from exptrain.models.mlp import MLP
from exptrain.training.hooks import is_watched
from exptrain.training.job import Job

_WithoutGraph = torch._C._AutoDispatchBelowAutograd
_masked_by_relu = torch.ops.aten.threshold_backward.default


class Chain:
    """Linear layers with a ReLU between each two. It is called in place of the model, and then `backward`."""

    def __init__(self, model: nn.Module, layers: list[nn.Linear], *, flattens: bool) -> None:
        self._model, self._flattens = model, flattens
        self._layers = [(layer.weight, layer.bias) for layer in layers]
        self._places: dict[Tensor, Tensor] = {}
        self._values: list[Tensor] = []

    @classmethod
    def of(cls, job: Job) -> Self | None:
        """Only where none of the user's code could tell the difference."""
        model, trainer = job.model, job.settings.trainer
        if job.device.gpus or trainer.compile or trainer.precision == "bf16" or not job.settings.loader.collate:
            return None
        if not type(job.task.criterion).__module__.startswith("torch.nn.") or not _is_untouched(model):
            return None
        if type(model) is MLP and len(model.output_shape) == 1 and not model.dropout.p:
            return cls(model, [*model.hidden, model.output], flattens=True)  # type: ignore[list-item]
        steps = [step for step in model if not _does_nothing(step)] if type(model) is nn.Sequential else []
        flattens = bool(steps) and type(steps[0]) is nn.Flatten and (steps[0].start_dim, steps[0].end_dim) == (1, -1)
        steps = steps[flattens:]
        if [type(step) for step in steps] != [nn.Linear, nn.ReLU] * (len(steps) // 2) + [nn.Linear]:
            return None
        return cls(model, steps[::2], flattens=flattens)  # type: ignore[arg-type]

    def write_gradients_to(self, places: dict[Tensor, Tensor]) -> None:
        self._places = places

    def __call__(self, inputs: Tensor) -> Tensor:
        self._values, first = [], self._layers[0][0]
        is_plain = type(inputs) is Tensor and inputs.dtype is first.dtype and inputs.layout is torch.strided
        rows = inputs.flatten(1) if is_plain and self._flattens and inputs.ndim > 2 else inputs
        if not is_plain or rows.shape[1:] != first.shape[1:] or rows.requires_grad:
            return self._model(inputs)  # type: ignore[no-any-return]
        with _WithoutGraph():
            for weight, bias in self._layers:
                self._values.append(rows.relu_() if self._values else rows)
                rows = functional.linear(rows, weight, bias)
        self._output = rows.requires_grad_()
        return rows

    def backward(self) -> None:
        """Goes on from the gradient that autograd has left on the output."""
        gradient, values = self._output.grad if self._values else None, self._values
        with _WithoutGraph():
            while values and gradient is not None:
                inputs, (weight, bias) = values.pop(), self._layers[len(values)]
                if weight.grad is None or bias.grad is None:
                    weight.grad = torch.mm(gradient.T, inputs, out=self._places.get(weight))
                    bias.grad = torch.sum(gradient, 0, out=self._places.get(bias))
                else:
                    weight.grad.addmm_(gradient.T, inputs)
                    bias.grad += gradient.sum(0)
                if values:
                    gradient = _masked_by_relu(gradient.mm(weight), inputs, 0)


def _does_nothing(step: nn.Module) -> bool:
    return type(step) is nn.Identity or (type(step) is nn.Dropout and not step.p)


def _is_untouched(model: nn.Module) -> bool:
    """No hook, no replaced method, and for each layer a weight and a bias of its own that train."""
    weights = [tensor for _, tensor in model.named_parameters(remove_duplicate=False)]
    layers = [module for _, module in model.named_modules(remove_duplicate=False) if type(module) is nn.Linear]
    return (
        not any(map(is_watched, model.modules()))
        and len(set(weights)) == len(weights) == 2 * len(layers)
        and all(type(tensor) is nn.Parameter and tensor.requires_grad and tensor.is_contiguous() for tensor in weights)
        and not any(tensor._backward_hooks or tensor._post_accumulate_grad_hooks for tensor in weights)
    )

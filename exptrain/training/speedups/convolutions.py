"""Faster 2-D convolutions on a CPU, with the same values up to rounding.

`speed_up` applies if a trial step gives the same gradients, and `pool_first` to layers without hooks.
They follow fixed rules, so a run repeats to the bit.
"""

import functools
from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from exptrain.training.torch_internals import has_hooks

# Up to this many outputs a channel, oneDNN's backward pass is 1.5 to 20 times slower than one matrix product.
_MOST_PATCHES = 4
_LEAST_WEIGHTS = 1 << 16


def weights_of(model: nn.Module) -> list[nn.Parameter]:
    layers = (module for module in model.modules() if isinstance(module, nn.Conv2d | nn.ConvTranspose2d))
    return [weight for layer in layers for weight in layer.parameters(recurse=False) if weight.ndim == 4]


def speed_up(model: nn.Module, *, on_cpu: bool = True) -> None:
    """Channels-last order, and a matrix product where the map has shrunk to a few pixels."""
    for weight in weights_of(model):
        weight.data = weight.data.to(memory_format=torch.channels_last)
    for layer in model.modules() if on_cpu and hasattr(nn.Conv2d, "_conv_forward") else ():
        if type(layer) is nn.Conv2d and _is_plain(layer) and layer.weight.numel() >= _LEAST_WEIGHTS:
            layer._conv_forward = functools.partial(_convolve, layer)  # type: ignore[method-assign]


def restore(model: nn.Module) -> None:
    for weight in weights_of(model):
        weight.data = weight.data.clone(memory_format=torch.contiguous_format)
    for layer in model.modules():
        if getattr(vars(layer).get("_conv_forward"), "func", None) is _convolve:
            del layer._conv_forward


def pool_first(model: nn.Module) -> None:
    """After a convolution, max pooling and ReLU give the same bits in either order, and pooling leaves less to do."""
    for steps in model.modules():
        if type(steps) is nn.Sequential and "forward" not in vars(steps) and _reordered(steps) != list(steps):
            steps.forward = functools.partial(_pooling_first, steps)  # type: ignore[method-assign]


def _pooling_first(steps: nn.Sequential, input: Tensor) -> Tensor:
    for step in _reordered(steps):
        input = step(input)
    return input


def _reordered(sequence: nn.Sequential) -> list[Callable[[Tensor], Tensor]]:
    """Anew for each call, since the model may add a hook or a layer at any time."""
    layers = list(sequence)
    steps: list[Callable[[Tensor], Tensor]] = list(layers)
    for index in range(2, len(layers)):
        source, relu, pooling = three = layers[index - 2 : index + 1]
        follows_convolution = type(relu) is nn.ReLU and type(source) in (nn.Conv2d, nn.BatchNorm2d)
        is_plain_pooling = type(pooling) is nn.MaxPool2d and not pooling.return_indices
        if follows_convolution and is_plain_pooling and not any(map(has_hooks, three)):
            steps[index - 1 : index + 1] = pooling, _rectified
    return steps


def _rectified(pooled: Tensor) -> Tensor:
    """Unlike ReLU it keeps its input for the backward pass, so the model may change its output in place."""
    return functional.threshold(pooled, 0, 0)


def _is_plain(layer: nn.Conv2d) -> bool:
    has_zeros_around = layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
    return has_zeros_around and layer.groups == 1 and layer.dilation == (1, 1) and "_conv_forward" not in vars(layer)


def _convolve(layer: nn.Conv2d, images: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    padding = cast(tuple[int, ...], layer.padding)
    (height, top, bottom, above, below), (width, left, right, before, after) = (
        _reach(*sizes) for sizes in zip(images.shape[-2:], weight.shape[2:], layer.stride, padding, strict=True)
    )
    if images.ndim != 4 or not 0 < max(height, 0) * width <= _MOST_PATCHES or top >= bottom or left >= right:
        return nn.Conv2d._conv_forward(layer, images, weight, bias)
    pixels, kernel = images.permute(0, 2, 3, 1), weight.permute(0, 2, 3, 1)
    if (bottom - top, right - left) != kernel.shape[1:3]:
        kernel = kernel[:, top:bottom, left:right]
    if any(margins := (0, 0, before, after, above, below)):
        pixels = functional.pad(pixels, margins)
    corners = [(row * layer.stride[0], column * layer.stride[1]) for row in range(height) for column in range(width)]
    patches = torch.stack([pixels[:, y : y + bottom - top, x : x + right - left] for y, x in corners], 1)
    products = functional.linear(patches.flatten(2).flatten(0, 1), kernel.flatten(1), bias)
    return products.view(len(images), height, width, len(weight)).permute(0, 3, 1, 2)


def _reach(size: int, kernel: int, stride: int, padding: int) -> tuple[int, int, int, int, int]:
    """Along one axis: the outputs, the span of the kernel that ever meets a pixel, and the padding that this needs."""
    outputs = (size + 2 * padding - kernel) // stride + 1
    travel = (outputs - 1) * stride
    first, last = max(padding - travel, 0), min(size + padding, kernel)
    return outputs, first, last, padding - first, travel + last - padding - size

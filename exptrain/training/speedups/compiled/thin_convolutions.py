"""Sends convolutions with few channels to thin_convolutions.cpp, which wants the samples as the last dimension."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.nn import functional

SOURCE = Path(__file__).with_suffix(".cpp")
_LANES = 16
"""Of the widest vectors, in fp32."""
_MOST_CHANNEL_PAIRS = 96
"""Input times output channels. With more, oneDNN is as fast."""
_MOST_ELEMENTS = 1 << 18
"""The kernels read the images several times, so these must stay in the cache."""


def _empty_output(images: Tensor, weight: Tensor, above: int, before: int) -> Tensor:
    (height, width, _, samples), (filters, rows, columns, _) = images.shape, weight.shape
    return images.new_empty(height + 2 * above - rows + 1, width + 2 * before - columns + 1, filters, samples)


def _empty_weight(images: Tensor, gradient: Tensor) -> Tensor:
    (height, width, channels, _), (rows, columns, filters, _) = images.shape, gradient.shape
    return images.new_empty(filters, height - rows + 1, width - columns + 1, channels)


_operators, _tags = torch.library.Library("exptrain", "FRAGMENT"), [torch.Tag.needs_exact_strides]
_operators.define("thin_convolution(Tensor images, Tensor weight, int above, int before) -> Tensor", tags=_tags)
_operators.define("thin_weight_gradient(Tensor images, Tensor gradient) -> Tensor", tags=_tags)
_operators.impl("thin_convolution", _empty_output, "Meta")
_operators.impl("thin_weight_gradient", _empty_weight, "Meta")
_convolve = torch.ops.exptrain.thin_convolution.default
_weight_gradient = torch.ops.exptrain.thin_weight_gradient.default

DECLARATIONS = {
    _convolve: [
        "AOTITorchError aoti_torch_cpu_thin_convolution(AtenTensorHandle images, AtenTensorHandle weight, "
        "int64_t above, int64_t before, AtenTensorHandle* ret)"
    ],
    _weight_gradient: [
        "AOTITorchError aoti_torch_cpu_thin_weight_gradient(AtenTensorHandle images, AtenTensorHandle gradient, "
        "AtenTensorHandle* ret)"
    ],
}


def are_thin(images: Tensor) -> bool:
    if images.ndim != 4 or images.dtype not in (torch.float32, torch.float64):
        return False
    fills_lanes = 4 * (-len(images) % _LANES) <= len(images)
    return fills_lanes and images.shape[1] <= _LANES and 0 < images.numel() <= _MOST_ELEMENTS


def _is_thin(images: Tensor, weight: Tensor, settings: Sequence[Any]) -> bool:
    stride, padding, dilation, is_transposed, _, groups = settings
    if not are_thin(images) or is_transposed or {*stride, *dilation, groups} != {1} or len(padding) != 2:
        return False
    filters, channels, *window = weight.shape
    height, width = (
        side + 2 * own - size + 1 for side, own, size in zip(images.shape[2:], padding, window, strict=True)
    )
    is_narrow = filters <= _LANES and channels * filters <= _MOST_CHANNEL_PAIRS
    return is_narrow and 0 < len(images) * filters * height * width <= _MOST_ELEMENTS


def _samples_last(images: Tensor, padding: Sequence[int] = (0, 0)) -> Tensor:
    margins = 0, -len(images) % _LANES, 0, 0, padding[1], padding[1], padding[0], padding[0]
    return functional.pad(images.permute(2, 3, 1, 0), margins).contiguous()


def samples_first(images: Tensor, like: Tensor) -> Tensor:
    return _laid_out(images[..., : len(like)].permute(3, 2, 0, 1), like)


def _laid_out(values: Tensor, like: Tensor) -> Tensor:
    """With torch's own strides, on which a later `view` may count. Inductor makes no copy that is not needed."""
    is_channels_last = not like.is_contiguous()
    return values.contiguous(memory_format=torch.channels_last if is_channels_last else torch.contiguous_format)


def _convolution(images: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Any:
    if not _is_thin(images, weight, settings):
        return NotImplemented
    output = _convolve(_samples_last(images), weight.permute(0, 2, 3, 1).contiguous(), *settings[1])
    with disable_proxy_modes_tracing():
        like = _aten.convolution.default(images, weight, bias, *settings)
    return samples_first(output if bias is None else output + bias[:, None], like)


def _convolution_backward(gradient: Tensor, images: Tensor, weight: Tensor, _: Any, *rest: Any) -> Any:
    *settings, (to_images, to_weight, to_bias) = rest
    if not _is_thin(images, weight, settings):
        return NotImplemented
    slopes, padding = _samples_last(gradient), settings[1]
    found: list[Tensor | None] = [None, None, slopes.sum((0, 1, 3)) if to_bias else None]
    if to_images:
        margins = (size - 1 - own for size, own in zip(weight.shape[2:], padding, strict=True))
        found[0] = samples_first(
            _convolve(slopes, weight.flip(2, 3).permute(1, 2, 3, 0).contiguous(), *margins), images
        )
    if to_weight:
        found[1] = _laid_out(_weight_gradient(_samples_last(images, padding), slopes).permute(0, 3, 1, 2), weight)
    return tuple(found)


_aten = torch.ops.aten
REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    _aten.convolution.default: _convolution,
    _aten.convolution_backward.default: _convolution_backward,
}

"""Max pooling between thin convolutions, with the samples as the last dimension. Inductor's own would not vectorise."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

from exptrain.training.speedups.compiled.thin_convolutions import are_thin, samples_first


def _windows(
    images: Tensor, size: list[int], stride: Any = (), padding: Any = (0,), dilation: Any = (1,), *_: Any
) -> Any:
    """As [rows, height, columns, width, channels, samples], if small windows tile the images exactly."""
    height, width = size[0], size[-1]
    is_plain = not any(padding) and set(dilation) == {1} and (not stride or (stride[0], stride[-1]) == (height, width))
    if not (are_thin(images) and is_plain) or height * width > 9 or images.shape[2] % height or images.shape[3] % width:
        return None
    return images.permute(2, 3, 1, 0).unflatten(1, (-1, width)).unflatten(0, (-1, height))


def _largest(windows: Tensor) -> tuple[Tensor, Tensor]:
    """And its place in the window. As in torch, the first of equal values wins, and so does NaN."""
    best, *others = (one for row in windows.unbind(1) for one in row.unbind(2))
    place = torch.zeros_like(best)
    for number, other in enumerate(others, 1):
        wins = (other > best) | (other != other)
        best, place = other.where(wins, best), place.masked_fill(wins, number)
    return best, place


def _max_pool(images: Tensor, *settings: Any) -> Any:
    if (windows := _windows(images, *settings)) is None:
        return NotImplemented
    with disable_proxy_modes_tracing():
        like, _ = _aten.max_pool2d_with_indices.default(images, *settings)
    rows, height, columns, width = windows.shape[:4]
    best, place = _largest(windows)
    y = torch.arange(rows).view(-1, 1, 1, 1) * height + place.long() // width
    x = torch.arange(columns).view(-1, 1, 1) * width + place.long() % width
    return samples_first(best, like), samples_first(y * images.shape[3] + x, like)


def _max_pool_backward(gradient: Tensor, images: Tensor, *settings: Any) -> Any:
    if (windows := _windows(images, *settings)) is None:
        return NotImplemented
    height, width = windows.shape[1], windows.shape[3]
    places = torch.arange(height * width, dtype=images.dtype).view(height, 1, width, 1, 1)
    slopes, place = gradient.permute(2, 3, 1, 0)[:, None, :, None], _largest(windows)[1][:, None, :, None]
    return samples_first(slopes.where(place == places, 0).flatten(2, 3).flatten(0, 1), images)


_aten = torch.ops.aten
REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    _aten.max_pool2d_with_indices.default: _max_pool,
    _aten.max_pool2d_with_indices_backward.default: _max_pool_backward,
}

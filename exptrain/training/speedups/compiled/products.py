"""Sends small matrix products to products.cpp. Inductor fuses the transposing that this needs with other work."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

SOURCE = Path(__file__).with_suffix(".cpp")
_MOST_ELEMENTS = 1 << 18

_operators = torch.library.Library("exptrain", "FRAGMENT")
_operators.define("small_product(Tensor left, Tensor right) -> Tensor", tags=[torch.Tag.needs_exact_strides])
_operators.impl("small_product", torch.bmm, "CompositeExplicitAutograd")
_product = torch.ops.exptrain.small_product.default

DECLARATIONS = {
    _product: [
        "AOTITorchError aoti_torch_cpu_small_product(AtenTensorHandle left, AtenTensorHandle right, "
        "AtenTensorHandle* ret)"
    ]
}


def _bmm(left: Tensor, right: Tensor) -> Any:
    (_, rows, depth), columns = left.shape, right.shape[2]
    sizes = rows * depth, depth * columns, rows * columns
    if left.dtype not in (torch.float32, torch.float64) or not 0 < min(sizes) <= max(sizes) <= _MOST_ELEMENTS:
        return NotImplemented
    if right.stride(2) == 1:
        return _product(left, right)
    if left.stride(1) == 1:
        return _product(right.mT, left.mT).mT.contiguous()
    if 2 * rows < columns and rows >= 16:  # Then `left` and the result are less to transpose than `right`.
        return _product(right.mT, left.mT.contiguous()).mT.contiguous()
    return _product(left, right.contiguous())


def _mm(left: Tensor, right: Tensor) -> Any:
    product = _bmm(left[None], right[None])
    return product if product is NotImplemented else product[0]


def _addmm(bias: Tensor, left: Tensor, right: Tensor, **factors: float) -> Any:
    product = NotImplemented if factors else _mm(left, right)
    return product if product is NotImplemented else product + bias


_aten = torch.ops.aten
REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    _aten.bmm.default: _bmm,
    _aten.mm.default: _mm,
    _aten.addmm.default: _addmm,
}

"""Sends small matrix products to products.cpp. Inductor fuses the transposing that this needs with other work."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

SOURCE = Path(__file__).with_suffix(".cpp")
_MOST_ELEMENTS = 1 << 18

_operators = torch.library.Library("exptrain", "FRAGMENT")
_operators.define("small_product(Tensor left, Tensor right) -> Tensor", tags=[torch.Tag.needs_exact_strides])
_operators.impl("small_product", torch.bmm, "CompositeExplicitAutograd")
_operators.define(
    "small_product_into(Tensor left, Tensor right, Tensor(a!) result) -> ()", tags=[torch.Tag.needs_exact_strides]
)
_operators.impl("small_product_into", lambda *_: None, "Meta")
_product, _product_into = torch.ops.exptrain.small_product.default, torch.ops.exptrain.small_product_into.default

DECLARATIONS = {
    _product: [
        "AOTITorchError aoti_torch_cpu_small_product(AtenTensorHandle left, AtenTensorHandle right, "
        "AtenTensorHandle* ret)"
    ],
    _product_into: [
        "AOTITorchError aoti_torch_cpu_small_product_into(AtenTensorHandle left, AtenTensorHandle right, "
        "AtenTensorHandle result, void* nothing)"
    ],
}


def write_in_place(graph: Graph, gradient: Node) -> None:
    """If the input `gradient` is a mere copy of a product, the product is computed straight into it."""
    (copy,) = gradient.users
    views: list[Any] = [copy.args[1]]
    while getattr(views[-1].target, "is_view", False):
        views.append(views[-1].args[0])
    into, value, product = gradient.meta["val"], views[0].meta["val"], views[-1].meta["val"]
    is_whole = into.is_contiguous() and value.is_contiguous() and into.numel() == product.numel() == value.numel()
    if views[-1].target is _product and is_whole and all(len(node.users) == 1 for node in views):
        with graph.inserting_before(views[-1]):
            result = graph.call_function(_aten.view.default, (gradient, list(product.shape)))
            graph.call_function(_product_into, (*views[-1].args, result))
        for node in (copy, *views):
            graph.erase_node(node)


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

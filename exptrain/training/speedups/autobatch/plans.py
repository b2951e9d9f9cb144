"""Whether a call can be put off and joined with others, and what it will give. A trial on made-up tensors tells.

A plan depends on the call's signature alone, never on what was called before, so a run resumes to the same bits.
"""

import dataclasses
import dis
import functools
import itertools
import sys
import warnings
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch
from greenlet import greenlet
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves

from exptrain.system.failure import is_users_file
from exptrain.training.speedups.autobatch.pending import Kind, Pending, kind_of
from exptrain.training.speedups.autobatch.reach import weights_behind

MOST_ELEMENTS = 1 << 16
"""A call on a larger tensor is arithmetic, not overhead, and gains nothing from being joined."""
_CONSTANTS = {type(None), bool, int, float, str, type(...), torch.dtype, torch.device, torch.Size, torch.memory_format}
_INPUT = object()


class CannotPutOff(Exception):
    pass


def describe(items: Any, signature: list[Any], inputs: list[Tensor], shared: Collection[int]) -> None:
    """Adds a call's arguments to its signature, and the tensors among them, but the model's own, to `inputs`."""
    for item in items:
        kind = type(item)
        if kind is Pending:
            signature.append(item.value.kind if item.own is None else kind_of(item.own))
            inputs.append(item)
        elif kind in _CONSTANTS:
            signature += kind, item
        elif kind is tuple or kind is list:
            signature += kind, len(item)
            describe(item, signature, inputs, shared)
        elif id(item) in shared:
            signature += Tensor, id(item)
        elif kind is Tensor and item.layout is torch.strided and not item.is_nested:
            signature.append(kind_of(item))
            inputs.append(item)
        elif kind is slice and {type(item.start), type(item.stop), type(item.step)} <= _CONSTANTS:
            signature += kind, item.start, item.stop, item.step
        else:
            raise CannotPutOff


def _template(item: Any, shared: Collection[int]) -> Any:
    if type(item) in (tuple, list):
        return type(item)(_template(one, shared) for one in item)
    return _INPUT if isinstance(item, Tensor) and id(item) not in shared else item


def _filled(template: Any, take: Callable[[], Tensor]) -> list[Any]:
    return [
        take() if item is _INPUT else type(item)(_filled(item, take)) if type(item) in (tuple, list) else item
        for item in template
    ]


@dataclass(eq=False, slots=True)
class Plan:
    target: Callable[..., Any]
    args: Any
    """Like `kwargs`, with a mark in place of each input."""
    kwargs: dict[str, Any]
    inputs: list[Kind]
    has_grad: bool
    structure: TreeSpec | None = None
    """Of the output, unless that is one tensor."""
    is_flat: bool = False
    """Whether the output is just its results: one tensor, or a plain tuple of them."""
    leaves: list[Kind | int | None] = field(default_factory=list)
    """What the output is made of: results, inputs that it hands back (by number), and None."""
    results: list[Kind] = field(default_factory=list)
    viewed: list[int] = field(default_factory=list)
    """The inputs whose memory a result shares."""
    has_views: bool = False
    is_in_place: bool = False
    """Whether it changes its first input and returns that. A copy is changed in its place."""
    weights: Collection[Tensor] = ()
    """Those of the model that the results' gradients reach."""
    row_dimensions: int | None = None
    group: Hashable = None
    """Calls are joined where this is equal."""

    def output(self, *inputs: Tensor) -> Any:
        take = iter((inputs[0].clone(), *inputs[1:]) if self.is_in_place else inputs).__next__
        args = _filled(self.args, take)
        if not self.kwargs:
            return self.target(*args)
        return self.target(*args, **dict(zip(self.kwargs, _filled(self.kwargs.values(), take), strict=True)))

    def compute(self, *inputs: Tensor) -> Sequence[Tensor]:
        output = self.output(*inputs)
        if self.is_flat:
            return (output,) if self.structure is None else output  # type: ignore[no-any-return]
        return [leaf for leaf, planned in zip(tree_leaves(output), self.leaves, strict=True) if type(planned) is Kind]


def make_plan(
    target: Callable[..., Any],
    args: Any,
    kwargs: dict[str, Any],
    inputs: list[Tensor],
    shared: Collection[int],
    row_dimensions: int | None = None,
) -> Plan | None:
    kinds = [tensor.kind if type(tensor) is Pending else kind_of(tensor) for tensor in inputs]
    if not kinds or any(kind.shape.numel() > MOST_ELEMENTS for kind in kinds):
        return None
    floats = [kind for kind in kinds if kind.dtype.is_floating_point]
    if len({kind.dtype for kind in floats}) > 1 and any(not kind.shape for kind in floats):
        return None  # A scalar in fp64 yields to a vector in fp32, but a stack of such scalars would not.
    keywords = {name: _template(value, shared) for name, value in kwargs.items()}
    plan = Plan(target, _template(args, shared), keywords, kinds, torch.is_grad_enabled())
    # On a stack of its own, so that no traceback from it can keep the sample's placeholders alive: see views.py.
    return greenlet(_tried).switch(plan, row_dimensions)  # type: ignore[no-any-return]


def _tried(plan: Plan, row_dimensions: int | None) -> Plan | None:
    try:
        if row_dimensions is None:
            _try_vmap(plan)
        return _with_output(plan, row_dimensions)
    except Exception:  # If the call itself is at fault, it fails again when it is made.
        return None


def _try_vmap(plan: Plan) -> None:
    """vmap refuses random numbers, shapes and branches that depend on values, and writes to the model's tensors."""

    def tensors(*inputs: Tensor) -> list[Tensor]:
        return [leaf for leaf in tree_leaves(plan.output(*inputs)) if leaf is not None]

    with warnings.catch_warnings(), _Handlers() as handlers:
        warnings.filterwarnings("error", "There is a performance drop")  # It would loop over the calls.
        torch.vmap(tensors)(*(torch.stack([_made_up(kind)] * 2) for kind in plan.inputs))
    if handlers.found:
        raise CannotPutOff


class _Handlers(TorchFunctionMode):
    """Finds an `except` in the user's code. One sample's error would send all the joined ones that way."""

    found = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        frame: Any = sys._getframe(1)
        while frame:
            self.found, frame = self.found or _has_handler(frame.f_code), frame.f_back
        return func(*args, **kwargs or {})


@functools.cache
def _has_handler(code: CodeType) -> bool:
    names = (one.opname for one in dis.get_instructions(code)) if is_users_file(code.co_filename) else ()
    return any(first == "PUSH_EXC_INFO" and then != "WITH_EXCEPT_START" for first, then in itertools.pairwise(names))


def _with_output(plan: Plan, row_dimensions: int | None) -> Plan | None:
    inputs = [_made_up(kind) for kind in plan.inputs]
    leaves, structure = tree_flatten(output := plan.output(*inputs))
    numbers = {id(tensor): number for number, tensor in enumerate(inputs)}
    if written := [number for number, tensor in enumerate(inputs) if tensor._version]:
        before = plan.inputs[0]
        if written != [0] or output is not inputs[0] or (before.requires_grad and not plan.has_grad):
            return None
        if kind_of(output)._replace(requires_grad=before.requires_grad) != before:
            return None
        plan, inputs, numbers = dataclasses.replace(plan, is_in_place=True), [], {}
    results = [leaf for leaf in leaves if leaf is not None and id(leaf) not in numbers]
    if any(
        type(one) is not Tensor or one.layout is not torch.strided or one.numel() > MOST_ELEMENTS for one in results
    ):
        return None
    if all(leaf is None for leaf in leaves):  # It is called for an effect.
        return None
    plan.weights = [tensor for tensor in weights_behind(results, {}) if isinstance(tensor, nn.Parameter)]
    plan.structure = None if structure.is_leaf() else structure
    plan.is_flat = list(map(id, output if type(output) is tuple else [output])) == list(map(id, results))
    plan.leaves = [None if leaf is None else numbers.get(id(leaf), kind_of(leaf)) for leaf in leaves]
    plan.results = [kind_of(one) for one in results]
    memory = {one.untyped_storage().data_ptr() for one in results}
    plan.viewed = [number for number, one in enumerate(inputs) if one.untyped_storage().data_ptr() in memory]
    plan.has_views = bool(plan.viewed) or len(memory) < len(results)
    plan.group, plan.row_dimensions = plan, row_dimensions
    if row_dimensions is not None:
        rows = [(row_shape(kind, row_dimensions), kind.dtype, kind.device, kind.requires_grad) for kind in plan.inputs]
        plan.group = (plan.target, plan.has_grad, *rows)
    return plan


def row_shape(kind: Kind, dimensions: int) -> torch.Size:
    return kind.shape[-1:] if dimensions else torch.Size()


def _made_up(kind: Kind) -> Tensor:
    """Whole numbers are 0, which is a valid index. Others are not, so that a write of them to a buffer shows."""
    like = kind.empty()
    size = like.untyped_storage().nbytes() // like.element_size()
    memory = like.new_full((size,), 0.5 if like.is_floating_point() else 0, requires_grad=kind.requires_grad)
    with torch.enable_grad():
        return memory.clone().as_strided(kind.shape, like.stride())

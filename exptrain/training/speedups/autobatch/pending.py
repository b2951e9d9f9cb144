"""The placeholder that stands for a call's result until the call is made."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from exptrain.data.loading.nested import map_leaves

_PROPERTIES = ("ndim", "layout", "is_cpu", "is_cuda", "is_sparse", "is_nested")
_METHODS = ("size", "dim", "numel", "__len__", "is_floating_point", "is_complex", "is_contiguous")
_KNOWN_IN_ADVANCE = {getattr(Tensor, name).__get__ for name in _PROPERTIES} | {getattr(Tensor, n) for n in _METHODS}
_OPERATORS = ("__add__", "__sub__", "__mul__", "__truediv__", "__matmul__", "__neg__")
"""With a `__getitem__` of its own, `torch.tensor` would take a placeholder for a list."""
_COMMONEST = (*_OPERATORS, "sigmoid", "tanh", "relu", "chunk", "view", "reshape", "squeeze", "unsqueeze", "sum", "mean")
_make_wrapper = Tensor._make_wrapper_subclass


class OneAtATime(BaseException):
    """These samples cannot run side by side, for the reason given. The user's `except Exception` must not catch it."""


class Kind(NamedTuple):
    """All that is known of a tensor without its values."""

    shape: torch.Size
    stride: tuple[int, ...] | None
    """None if it is contiguous."""
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool

    def empty(self) -> Tensor:
        if self.stride is None:
            return torch.empty(self.shape, dtype=self.dtype, device=self.device)
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=self.device)


def kind_of(tensor: Tensor) -> Kind:
    stride = None if tensor.is_contiguous() else tensor.stride()
    return Kind(tensor.shape, stride, tensor.dtype, tensor.device, tensor.requires_grad)


class Stack:
    """The results of joined calls, one in each row."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self._rows = tensor, tuple[Tensor, ...]()

    def row(self, number: int) -> Tensor:
        if not self._rows:  # Indexing would make a gradient as large as the stack for each row.
            with torch.enable_grad():
                self._rows = self.tensor.unbind()
        return self._rows[number]


class Value:
    """An input or a result of a recorded call. It never changes, so the calls can be made in any order."""

    __slots__ = ("call", "kind", "row", "source", "stack", "tensor")
    row: int

    def __init__(self, kind: Kind, call: Any = None, tensor: Tensor | None = None) -> None:
        self.kind, self.tensor = kind, tensor
        self.call = call
        """The call that gives it, until that has been made."""
        self.stack: Stack | None = None
        self.source = call if kind.requires_grad else None
        """The same call, kept for as long as a gradient may go back through it."""

    def get(self) -> Tensor:
        return self.stack.row(self.row) if self.tensor is None else self.tensor  # type: ignore[union-attr]


def _with_values(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs = settled(args), kwargs and settled(kwargs)
    with torch._C.DisableTorchFunctionSubclass():
        return function(*args, **kwargs)


class Pending(Tensor):
    """Has a shape and a type, but no values. torch hands each operation on it to the `handler`."""

    __slots__ = ("memory", "own", "value")
    handler: ClassVar[Callable[..., Any]] = _with_values
    shortcut: ClassVar[Callable[..., Any]] = staticmethod(lambda method, args: None)
    """Is tried first for the commonest methods. It returns None to leave the call to torch, and so to the handler."""
    with_values = staticmethod(_with_values)
    value: Value
    own: Tensor | None
    """A copy of the result, made when the values were needed, which from then on is the tensor that it stands for."""
    memory: Any
    """What views.py knows of the tensors that share its memory."""

    @staticmethod
    def of(value: Value) -> "Pending":
        # A further argument doubles the time that this takes, so `kind` answers for the rest, if not to `torch.tensor`.
        kind = value.kind
        if kind.dtype is torch.get_default_dtype():
            pending: Pending = _make_wrapper(Pending, kind.shape)
        else:
            pending = _make_wrapper(Pending, kind.shape, dtype=kind.dtype)
        pending.value, pending.own, pending.memory = value, None, None
        return pending

    @property
    def kind(self) -> Kind:
        return self.value.kind if self.own is None else kind_of(self.own)

    shape, dtype, device = (property(attrgetter(f"kind.{name}")) for name in ("shape", "dtype", "device"))  # type: ignore[assignment]
    requires_grad = property(attrgetter("kind.requires_grad"))  # type: ignore[assignment]

    def settle(self) -> Tensor:
        if self.own is None:
            with torch.enable_grad():
                self.own = self.value.get().clone()
        return self.own

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _KNOWN_IN_ADVANCE:
            return Pending.handler(func, args, kwargs or {})
        return func(args[0].kind.empty(), *args[1:], **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise OneAtATime(f"{func} got a module's output from code that is not Python's")


def _with_shortcut(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        output = None if kwargs else Pending.shortcut(method, args)
        return method(*args, **kwargs) if output is None else output

    return call


for _name in _COMMONEST:
    setattr(Pending, _name, _with_shortcut(getattr(Tensor, _name)))


def settled(nested: Any, settle: Callable[[Pending], Tensor] = Pending.settle) -> Any:
    """With real tensors in place of the placeholders."""
    return map_leaves(nested, lambda leaf: settle(leaf) if type(leaf) is Pending else leaf)

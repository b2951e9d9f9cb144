"""A faster `optimizer.step()` for torch's own optimizers: fused kernels, and no wrappers around the call.

It applies while the optimizer is just what torch ships. A hook or a patched `step` brings back the public call.
"""

import contextlib
import functools
import importlib
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, optim

from exptrain.config.settings import Spec

# These treat every element alike, so a slice of a parameter can be stepped apart from the rest.
_ELEMENT_WISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adagrad, optim.Adadelta),
    *(optim.Adamax, optim.NAdam, optim.RAdam, optim.RMSprop),
)
_FUSABLE = (optim.SGD, optim.Adam, optim.AdamW, optim.Adagrad)
_SGD_OPTIONS = ("lr", "momentum", "dampening", "weight_decay", "nesterov", "maximize")
_ADAM_OPTIONS = ("lr", "eps", "weight_decay", "amsgrad", "maximize")
_TORCH = str(Path(torch.__file__).parent) + "/"
_MODULE = importlib.import_module("torch.optim.optimizer")


def is_stock(kind: Any) -> bool:
    """Whether `kind` is one of torch's element-wise optimizers, with no patched `step` and no global hook."""
    return kind in _ELEMENT_WISE and _is_torchs(_unwrapped(kind.step)) and not _has_hooks(_MODULE, "_global_optimizer")


def can_fuse(kind: Any, options: Iterable[Spec], tensors: Sequence[Tensor]) -> bool:
    return (
        kind in _FUSABLE
        and not any({"fused", "foreach", "dampening"} & some.keys() for some in options)
        and (kind is not optim.Adagrad or tensors[0].is_cpu)  # Not every torch fuses it on a GPU.
        and all(tensor.is_floating_point() and _has_no_gaps(tensor) for tensor in tensors)
    )


class DirectStep:
    """Is called in place of `optimizer.step`."""

    def __init__(self, optimizer: optim.Optimizer) -> None:
        self._optimizer, self._kind = optimizer, type(optimizer)
        self._public, self._bare = self._kind.step, _unwrapped(self._kind.step)
        self._applies = is_stock(self._kind)
        is_sgd = self._kind is optim.SGD and hasattr(torch, "_fused_sgd_")
        self._is_fused_sgd = is_sgd and all(g["fused"] and not g["dampening"] for g in optimizer.param_groups)
        self._strides = self._present_strides() if optimizer.defaults.get("fused") else None
        self._is_unchanging, self._kernels = False, list[Callable[[], None]]()

    @property
    def applies(self) -> bool:
        optimizer, own = self._optimizer, vars(self._optimizer).get("step")
        return (
            self._applies
            and self._kind.step is self._public
            and (own is None or _is_torchs(own))  # A scheduler wraps it, to count the calls.
            and not _has_hooks(optimizer, "_optimizer_step")
            and not _has_hooks(_MODULE, "_global_optimizer")
        )

    @contextlib.contextmanager
    def unchanging(self) -> Iterator[None]:
        """In it, steps after the first call the fused kernels on the same tensors again, and check nothing."""
        self._is_unchanging = True
        try:
            yield
        finally:
            self._is_unchanging, self._kernels = False, []

    def __call__(self) -> None:
        for kernel in self._kernels:
            kernel()
        if not self._kernels:
            self._checked_step()
            if self._is_unchanging and self._strides is not None:
                self._kernels = self._fused_kernels()

    def _fused_kernels(self) -> list[Callable[[], None]]:
        groups = [group for group in self._optimizer.param_groups if group["params"]]
        if self._is_fused_sgd:
            return [functools.partial(_fused_sgd, group, *self._with_momentum(group)) for group in groups]
        if self._kind not in (optim.Adam, optim.AdamW) or any(group["amsgrad"] for group in groups):
            return []
        return [functools.partial(_fused_adam, group, *self._with_moments(group)) for group in groups]

    def _checked_step(self) -> None:
        optimizer = self._optimizer
        if self._strides is not None:
            self._unfuse_if_relaid()
        kernels = self._fused_kernels() if self._is_fused_sgd else []
        if not self.applies:
            optimizer.step()
            return
        if not kernels:
            self._bare(optimizer)
        for kernel in kernels:
            kernel()

    def _unfuse_if_relaid(self) -> None:
        """A fused kernel walks a weight and its state through memory side by side, so a model must not reorder it."""
        before, self._strides = self._strides or [], self._present_strides()
        if self._strides != before and len(self._strides) == len(before):
            self._is_fused_sgd, self._strides = False, None
            for group in self._optimizer.param_groups:
                group["fused"] = None

    def _present_strides(self) -> list[tuple[int, ...]]:
        return [tensor.stride() for group in self._optimizer.param_groups for tensor in group["params"]]

    def forget_layout(self) -> None:
        """For when the optimizer was given other tensors."""
        self._strides = None if self._strides is None else self._present_strides()

    def _with_momentum(self, group: dict[str, Any]) -> list[list[Any]]:
        """Fused SGD cannot start one parameter's momentum later than another's. From zero it gives the same values."""
        used = [tensor for tensor in group["params"] if tensor.grad is not None]
        states = [self._optimizer.state[tensor] for tensor in used if group["momentum"]]
        for tensor, state in zip(used, states, strict=False):
            if state.get("momentum_buffer") is None:
                state["momentum_buffer"] = torch.zeros_like(tensor)
        return [used, [tensor.grad for tensor in used], [state["momentum_buffer"] for state in states]]

    def _with_moments(self, group: dict[str, Any]) -> list[list[Any]]:
        used, state = group["params"], self._optimizer.state
        moments = ([state[tensor][key] for tensor in used] for key in ("exp_avg", "exp_avg_sq", "step"))
        return [used, [tensor.grad for tensor in used], *moments]


def _fused_sgd(group: dict[str, Any], used: list[Tensor], gradients: list[Tensor], momenta: list[Tensor]) -> None:
    if used:
        torch._fused_sgd_(used, gradients, momenta, is_first_step=False, **{key: group[key] for key in _SGD_OPTIONS})


def _fused_adam(group: dict[str, Any], *tensors: list[Tensor]) -> None:
    (used, gradients, means, squares, steps), (beta1, beta2) = tensors, group["betas"]
    kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
    torch._foreach_add_(steps, 1)
    options = {key: group[key] for key in _ADAM_OPTIONS}
    kernel(used, gradients, means, squares, [], steps, beta1=beta1, beta2=beta2, **options)


@contextlib.contextmanager
def without_dynamo() -> Iterator[None]:
    """Takes off the wrappers that hide these methods from torch.compile, whose import takes over a second."""
    wrapped = {name: getattr(optim.Optimizer, name) for name in ("add_param_group", "state_dict", "load_state_dict")}
    for name, method in wrapped.items():
        setattr(optim.Optimizer, name, _unwrapped(method))
    try:
        yield
    finally:
        for name, method in wrapped.items():
            setattr(optim.Optimizer, name, method)


def _unwrapped(function: Callable[..., Any]) -> Callable[..., Any]:
    return inspect.unwrap(function, stop=lambda wrapper: not _is_torchs(wrapper))  # type: ignore[no-any-return]


def _is_torchs(function: Any) -> bool:
    return hasattr(function, "__code__") and function.__code__.co_filename.startswith(_TORCH)


def _has_hooks(owner: Any, prefix: str) -> bool:
    return bool(getattr(owner, f"{prefix}_pre_hooks", True) or getattr(owner, f"{prefix}_post_hooks", True))


def _has_no_gaps(tensor: Tensor) -> bool:
    """Fused kernels would step the gaps in a slice of a larger tensor, and miss its end."""
    return torch.empty_like(tensor, device="meta").stride() == tensor.stride()

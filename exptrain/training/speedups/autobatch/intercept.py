"""Steps in between a model's code and its modules."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import _C, nn

_PLACE = "_compiled_call_impl"
"""Where `Module.compile` puts what is called in the module's stead."""


class ModuleCalls:
    def __init__(self, handler: Callable[..., Any]) -> None:
        def hand_over(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return handler(module, args, kwargs)

        # Always the same for one module, so that it does not look like a change of the model.
        self._stand_in = functools.cache(lambda module: functools.partial(hand_over, module))

    @contextlib.contextmanager
    def handed_over(self, modules: Iterable[nn.Module]) -> Iterator[None]:
        """In it, calling one of the modules calls `handler(module, args, kwargs)`."""
        before = {module: vars(module).get(_PLACE) for module in modules}
        for module in before:
            vars(module)[_PLACE] = self._stand_in(module)
        try:
            yield
        finally:
            for module, own in before.items():
                vars(module).update({_PLACE: own}) if own else vars(module).pop(_PLACE)


def plain_call(module: nn.Module) -> Callable[..., Any]:
    """Calls the module, with its hooks, past the handler."""
    return module._call_impl


@contextlib.contextmanager
def autograd_functions(handler: Callable[..., Any]) -> Iterator[None]:
    """`Function.apply` calls `handler(apply, args, kwargs)`. torch would take a placeholder for a constant."""
    base: Any = torch.autograd.Function
    own = vars(base)["apply"]

    def hand_over(function: Any, *args: Any, **kwargs: Any) -> Any:
        return handler(own.__get__(None, function), args, kwargs)

    base.apply = classmethod(hand_over)
    try:
        yield
    finally:
        base.apply = own


def is_in_autograd_function() -> bool:
    """Also in one that was called through a name for its `apply`, and so past the handler."""
    return not _C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def blocks() -> tuple[Any, ...]:
    """What `with` blocks and torch.func change for the whole thread, and so for other samples too."""
    return (
        _C._is_any_autocast_enabled(),
        _C._autograd._top_saved_tensors_default_hooks(True),
        _C._are_functorch_transforms_active(),
        _C._len_torch_function_stack(),
        _C._len_torch_dispatch_stack(),
        _C._is_fwd_grad_enabled(),  # It is off in inference mode, and in an autograd Function.
    )


def skipped_keys() -> int:
    """Of torch's dispatcher. `torch.tensor`, for one, turns off autograd while it asks for each number."""
    return _C._dispatch_tls_local_exclude_set().raw_repr()


def present_dispatch_keys() -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Makes `with` blocks in which the dispatcher is as it is now."""
    keys = _C._dispatch_tls_local_include_set(), _C._dispatch_tls_local_exclude_set()
    return functools.partial(_C._ForceDispatchKeyGuard, *keys)

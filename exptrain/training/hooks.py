"""Whether any of the user's code looks into a layer, which must then be called just as it was written."""

from torch import nn
from torch.nn.modules import module as modules

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def is_watched(layer: nn.Module) -> bool:
    has_hooks = any(getattr(layer, hooks) or getattr(modules, f"_global{hooks}") for hooks in _HOOKS)
    return has_hooks or "forward" in vars(layer) or layer._compiled_call_impl is not None

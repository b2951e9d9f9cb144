"""The private names of torch that training needs. Outside speedups/, no other module uses any."""

import contextlib
import importlib.util
import sys
from collections.abc import Iterable, Iterator

from torch import Tensor, nn
from torch.nn.modules import module as modules
from torch.optim import Optimizer

_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GRAPH_CHECKS = ("_accelerator_graph_capture_health_check", "_cuda_graph_capture_health_check")


def is_batch_norm(layer: nn.Module) -> bool:
    public = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
    return isinstance(layer, getattr(nn.modules.batchnorm, "_BatchNorm", public))


def has_module_hooks(layer: nn.Module) -> bool:
    return any(getattr(layer, name, True) or getattr(modules, f"_global{name}", True) for name in _MODULE_HOOKS)


def has_hooks(layer: nn.Module) -> bool:
    """Whether any code looks into a layer, which must then be called just as it was written. In doubt, it does."""
    is_replaced = "forward" in vars(layer) or getattr(layer, "_compiled_call_impl", None) is not None
    return is_replaced or has_module_hooks(layer)


def global_hooks() -> list[int]:
    """The ids of those that are registered for all modules."""
    return [hook for name in _MODULE_HOOKS for hook in getattr(modules, f"_global{name}", ())]


def has_gradient_hooks(tensors: Iterable[Tensor]) -> bool:
    return any(table for tensor in tensors for table in gradient_hooks_of(tensor))


def gradient_hooks_of(tensor: Tensor) -> list[dict[int, object]]:
    """torch's own tables, by the numbers of the hooks' handles."""
    return [getattr(tensor, name, None) or {} for name in ("_backward_hooks", "_post_accumulate_grad_hooks")]


def writes_to(value: object) -> int:
    """How often a tensor has been changed in place."""
    return getattr(value, "_version", 0)


@contextlib.contextmanager
def optimizers_leave_gpus_alone() -> Iterator[None]:
    """Adam and its kin ask at each step whether a CUDA graph is being captured, which starts CUDA."""
    checks = {name: vars(Optimizer)[name] for name in _GRAPH_CHECKS if name in vars(Optimizer)}
    for name in checks:
        setattr(Optimizer, name, lambda _: None)
    try:
        yield
    finally:
        for name, check in checks.items():
            setattr(Optimizer, name, check)


def has_loaded_dynamo() -> bool:
    return "torch._dynamo" in sys.modules


def load_dynamo() -> None:
    """An optimizer imports it on first use, which takes over a second. Before the fork, that is paid only once."""
    if importlib.util.find_spec("torch._dynamo"):
        importlib.import_module("torch._dynamo")

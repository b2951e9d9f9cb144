"""Which of a model's calls are put off, with the plans of those that it has seen."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from exptrain.data.loading.generators import generators_of
from exptrain.training.speedups.autobatch import intercept
from exptrain.training.speedups.autobatch.pending import Pending
from exptrain.training.speedups.autobatch.plans import CannotPutOff, Plan, describe, make_plan
from exptrain.training.speedups.autobatch.rows import row_dimensions
from exptrain.training.speedups.autobatch.turns import keeping_random_state
from exptrain.training.torch_internals import has_module_hooks

_MOST_PLANS, _MOST_ARGUMENTS = 20_000, 16
_UNKNOWN: Any = object()


class Planner:
    def __init__(self, model: nn.Module) -> None:
        self._model, self._generators = model, generators_of(model).values()
        self._of_modules: dict[tuple[Any, ...], Plan | None] = {}
        self._of_operations: dict[tuple[Any, ...], Plan | None] = {}
        self._shared: dict[int, tuple[Any, ...]] = {}
        """The model's own tensors, which are the same for all samples."""
        self.is_trying = False

    def look_at_model(self, side_effects: Mapping[str, str]) -> None:
        """Before each pass, since a hook may have changed it."""
        model = self._model
        self.names = {module: name for name, module in model.named_modules()}
        self.in_order = {module: "it has hooks" for module in self.names if has_module_hooks(module)}
        self.in_order |= {one: f"it changes {side_effects[n]}" for one, n in self.names.items() if n in side_effects}
        shared = {id(one): (one.shape, one.dtype, one.requires_grad) for one in (*model.parameters(), *model.buffers())}
        if shared != self._shared or len(self._of_modules) + len(self._of_operations) > _MOST_PLANS:
            self._shared, self._of_modules, self._of_operations = shared, {}, {}

    def forget_modules(self) -> None:
        self._of_modules = {}

    def for_operation(self, function: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Plan | None, list[Tensor]]:
        signature, inputs = self._describe(function, args, kwargs)
        if not signature or not inputs or not (_is_open(inputs[0]) or any(map(_is_open, inputs))):
            return None, inputs
        if (plan := self._of_operations.get(signature, _UNKNOWN)) is _UNKNOWN:
            plan = self._of_operations[signature] = self._try(function, args, kwargs, inputs, None)
        return plan, inputs

    def for_module(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Plan | None, list[Tensor]]:
        """Without a plan the module's own code runs, and the calls in that are put off."""
        if not _are_tensors(args, depth=2) or (kwargs and not _are_tensors(kwargs.values(), depth=2)):
            return None, []
        signature, inputs = self._describe(module, args, kwargs)
        if not signature:
            return None, inputs
        if (plan := self._of_modules.get(signature, _UNKNOWN)) is _UNKNOWN:
            plan = self._of_modules[signature] = self._try_module(module, args, kwargs, inputs)
        return plan, inputs

    def _describe(self, target: Any, args: Any, kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], list[Tensor]]:
        signature = [target, torch.is_grad_enabled(), *kwargs]
        inputs: list[Tensor] = []
        try:
            describe(args, signature, inputs, self._shared)
            if kwargs:
                describe(kwargs.values(), signature, inputs, self._shared)
        except CannotPutOff:
            return (), inputs
        return tuple(signature), inputs

    def _try_module(self, module: nn.Module, args: Any, kwargs: dict[str, Any], inputs: list[Tensor]) -> Plan | None:
        by_rows = None if kwargs or any(id(one) in self._shared for one in _flat(args)) else row_dimensions(module)
        is_layer = not any(True for _ in module.children()) and any(True for _ in module.parameters())
        # A matrix mostly has as many rows as its sample has parts. Then the layers inside have more like calls.
        if by_rows is None and not is_layer and not all(map(_is_vector, inputs)):
            return None
        before = [generator.state() for generator in self._generators]
        with keeping_random_state():
            plan = self._try(intercept.plain_call(module), args, kwargs, inputs, by_rows)
            has_drawn = before != [generator.state() for generator in self._generators]
        return None if has_drawn or not plan or plan.is_in_place else plan

    def _try(self, target: Any, args: Any, kwargs: Any, inputs: list[Tensor], by_rows: int | None) -> Plan | None:
        self.is_trying = True
        try:
            return make_plan(target, args, kwargs, inputs, self._shared, by_rows)
        finally:
            self.is_trying = False


def _is_open(tensor: Tensor) -> bool:
    return type(tensor) is Pending and tensor.own is None


def _are_tensors(items: Any, depth: int) -> bool:
    """Numbers, and deep or long lists, describe a sample: no other would make the same call."""
    for item in items:
        if type(item) is tuple or type(item) is list:
            if not depth or len(item) > _MOST_ARGUMENTS or not _are_tensors(item, depth - 1):
                return False
        elif not (isinstance(item, Tensor) or item is None or type(item) is bool):
            return False
    return True


def _flat(items: Any) -> list[Any]:
    return [leaf for item in items for leaf in (_flat(item) if type(item) in (tuple, list) else [item])]


def _is_vector(tensor: Tensor) -> bool:
    """Several whole numbers are a sequence of tokens or the like."""
    return tensor.numel() == (tensor.shape[-1] if tensor.is_floating_point() and tensor.ndim else 1)

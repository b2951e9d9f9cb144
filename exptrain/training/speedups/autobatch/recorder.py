"""One pass of some samples through the model: records their calls, and has them made when a value is needed."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from exptrain.data.loading.nested import map_leaves
from exptrain.training.speedups.autobatch import agenda, intercept, joining
from exptrain.training.speedups.autobatch.agenda import Call
from exptrain.training.speedups.autobatch.pending import Kind, OneAtATime, Pending, Value, settled
from exptrain.training.speedups.autobatch.planner import Planner
from exptrain.training.speedups.autobatch.plans import CannotPutOff, Plan
from exptrain.training.speedups.autobatch.report import Cost, Report, named
from exptrain.training.speedups.autobatch.turns import Turns
from exptrain.training.speedups.autobatch.views import Views, is_alone
from exptrain.training.speedups.autobatch.weight_gradients import WeightGradients

_MOST_CALLS = 50_000
"""So many may wait to be made."""
_OF_AUTOGRAD = {Tensor.backward, Tensor.register_hook, Tensor.retain_grad, torch.autograd.grad, torch.autograd.backward}
_RECORDING, _PLAIN, _JOINING = "recording", "plain", "joining"  # Looking up an enum's member is slow.


class Recorder:
    def __init__(self, planner: Planner, check_state: Callable[[], None]) -> None:
        self._planner, self.report, self._check_state = planner, Report(), check_state
        self._turns, self._recorded = Turns(), 0
        self._has_grad, self._blocks, self._keys = torch.is_grad_enabled(), intercept.blocks(), intercept.skipped_keys()
        self.weight_gradients = WeightGradients(planner.names if self._has_grad else ())
        self._calls: list[Call] = []
        self._mode = _RECORDING
        self._inside: str | None = None
        """The name of the module that the running sample is in."""
        self._views, self._with_usual_keys = Views(), intercept.present_dispatch_keys()
        self.copied_from: dict[Any, Value] = {}
        """By its node in autograd's graph, the result that each real tensor was made from."""

    def run(self, samples: list[Callable[[], Any]]) -> list[Any]:
        """The samples' results. Once there are many calls, the remaining samples are left for another pass."""
        results: list[Any] = []

        def take(number: int) -> None:
            results[number] = samples[number]()

        outside = Pending.handler, Pending.shortcut
        Pending.handler, Pending.shortcut = self._operation, self._method
        try:
            with intercept.autograd_functions(self._plainly):
                while len(results) < len(samples) and self._recorded < _MOST_CALLS:
                    results.append(None)
                    self._turns.start(functools.partial(take, len(results) - 1))
                self._turns.finish(self._make_calls)
        except BaseException:
            self._turns.abandon()
            raise
        finally:
            (Pending.handler, Pending.shortcut), self._mode = outside, _PLAIN
        self._views.check()
        return settled(results, self._settle)  # type: ignore[no-any-return]

    def module_call(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        planner, call = self._planner, intercept.plain_call(module)
        if planner.is_trying and module in planner.in_order:
            raise CannotPutOff
        if self._mode is _JOINING:
            return self.weight_gradients.layers.get(module, call)(*args, **kwargs)
        if self._mode is _PLAIN or planner.is_trying:
            return call(*args, **kwargs)
        name = planner.names[module]
        if reason := planner.in_order.get(module):
            self.report.add_obstacle(Cost.LATER_SAMPLES, f"{named(name)} runs call by call, since {reason}")
            self._wait(self._turns.wait_for_earlier)
            return self._plainly(call, args, kwargs)
        if name and intercept.blocks() == self._blocks and intercept.skipped_keys() == self._keys:
            plan, inputs = planner.for_module(module, args, kwargs)
            if plan:
                return self._put_off(plan, inputs, name)
        outer, self._inside = self._inside, name
        try:
            return call(*args, **kwargs)  # What it calls is recorded in its place.
        finally:
            self._inside = outer

    def _method(self, method: Any, args: Any) -> Any:
        """Saves the way through torch's own dispatch."""
        if self._mode is not _RECORDING or intercept.blocks() != self._blocks:
            return None
        plan, inputs = self._planner.for_operation(method, args, {})
        return plan and self._put_off(plan, inputs, self._inside)

    def _operation(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if function in _OF_AUTOGRAD:
            raise OneAtATime(f"the model or the step calls {function.__name__}")
        if intercept.blocks() != self._blocks or intercept.skipped_keys() != self._keys:
            if intercept.is_in_autograd_function():
                raise OneAtATime("an autograd Function is called by another name than `Class.apply`")
        elif self._mode is _RECORDING:
            if function is functional.dropout and kwargs["training"] and 0 < kwargs["p"] < 1 and args[0].own is None:
                return _dropout(args[0], kwargs["p"], inplace=kwargs["inplace"])
            plan, inputs = self._planner.for_operation(function, args, kwargs)
            if plan and (not plan.is_in_place or _may_change(inputs[0])):
                return self._put_off(plan, inputs, self._inside)
        args, kwargs = settled((args, kwargs), functools.partial(self._settle, function=function))
        map_leaves((args, kwargs), _refuse_subclass)
        output = Pending.with_values(function, args, kwargs)
        self._views.check(args[:1])  # Here the error can still name the user's line.
        return output

    def _plainly(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs code that records nothing. Its lists and dicts stay the caller's own, since it may change them."""
        args = [self._settle(one, function) if type(one) is Pending else one for one in args]
        mode, self._mode = self._mode, _PLAIN
        try:
            return function(*args, **kwargs)
        finally:
            self._mode = mode

    def _put_off(self, plan: Plan, inputs: list[Any], module: str | None) -> Any:
        values: list[Value] = []
        for tensor in inputs:
            is_open = type(tensor) is Pending and tensor.own is None
            values.append(tensor.value if is_open else _copy_of(tensor, plan.inputs[len(values)]))
        call = Call(plan, values, module)
        results = call.results
        if results:
            self._calls.append(call)
            self._recorded += 1
        if len(self._calls) >= _MOST_CALLS:
            self._wait(self._turns.wait)
        if plan.is_in_place:
            inputs[0].value = results[0]
            return inputs[0]
        if plan.structure is None and plan.is_flat and not plan.has_views:
            return Pending.of(results[0])
        new = tuple(map(Pending.of, results))
        if plan.has_views:
            self._views.add([inputs[number] for number in plan.viewed], new)
        if plan.is_flat:
            return new[0] if plan.structure is None else new
        take = iter(new).__next__
        leaves = [take() if isinstance(one, Kind) else None if one is None else inputs[one] for one in plan.leaves]
        return leaves[0] if plan.structure is None else plan.structure.unflatten(leaves)

    def _settle(self, pending: Pending, function: Any = None) -> Tensor:
        if pending.own is not None:
            return pending.own
        if pending.value.call is not None:
            if self._inside is not None:
                text = f"{named(self._inside)} waits for the values in {_name_of(function)}"
                self.report.add_obstacle(Cost.ITS_SAMPLE, text)
            self._wait(self._turns.wait)
        with self._with_usual_keys():
            own = self._views.settle(pending)
        if own.grad_fn:
            self.copied_from[own.grad_fn] = pending.value
        return own

    def _wait(self, how: Callable[[], None]) -> None:
        if intercept.blocks() != self._blocks:
            raise OneAtATime(
                "a module's output is used in a `with` block or a transform that would hold for all samples"
            )
        if self._mode is _JOINING or self._planner.is_trying:
            raise OneAtATime("a module uses another's output that it does not get as an argument")
        self._check_state()
        own, self._mode, self._inside = (self._mode, self._inside), _RECORDING, None
        with torch.set_grad_enabled(self._has_grad), self._with_usual_keys():
            how()
        self._mode, self._inside = own

    def _make_calls(self) -> None:
        self._mode = _JOINING
        for calls in agenda.in_groups(self._calls):
            self.report.add_group(len(calls), calls[0].module)
            joining.make(calls)
        self._mode = _RECORDING


def _copy_of(tensor: Tensor, kind: Kind) -> Value:
    real = tensor.settle() if type(tensor) is Pending else tensor
    return Value(kind, None, real.clone())  # The sample may change it before the call is made.


def _refuse_subclass(leaf: Any) -> Any:
    """Its own operators would be passed over."""
    if isinstance(leaf, Tensor) and type(leaf) not in (Tensor, nn.Parameter):
        raise OneAtATime(f"a module's output meets a {type(leaf).__name__}, which is a subclass of Tensor")
    return leaf


def _may_change(tensor: Tensor) -> bool:
    return type(tensor) is Pending and tensor.own is None and is_alone(tensor)


def _dropout(pending: Pending, probability: float, *, inplace: bool) -> Tensor:
    """The mask is drawn now, from the sample's own random numbers, and only the product is put off."""
    mask = functional.dropout(torch.ones_like(pending.kind.empty()), probability)
    return pending.mul_(mask) if inplace else pending * mask


def _name_of(function: Any) -> str:
    name = getattr(function, "__name__", "a function")
    return function.__self__.__name__ if name in ("__get__", "__set__") else name.replace("_call_impl", "a module")  # type: ignore[no-any-return]

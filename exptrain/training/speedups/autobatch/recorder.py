"""One pass of some samples through the model: records their calls, and has them made when a value is needed."""

import enum
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from exptrain.training.speedups.autobatch import agenda, intercept, joining
from exptrain.training.speedups.autobatch.agenda import Call
from exptrain.training.speedups.autobatch.pending import Kind, OneAtATime, Pending, Value, settled
from exptrain.training.speedups.autobatch.planner import Planner
from exptrain.training.speedups.autobatch.plans import CannotPutOff, Plan
from exptrain.training.speedups.autobatch.report import Cost, Report, named
from exptrain.training.speedups.autobatch.turns import Turns
from exptrain.training.speedups.autobatch.weight_gradients import WeightGradients

_MOST_CALLS = 50_000
"""So many may wait to be made."""
_OF_AUTOGRAD = {Tensor.backward, Tensor.register_hook, Tensor.retain_grad, torch.autograd.grad, torch.autograd.backward}


class _Mode(enum.Enum):
    RECORDING = enum.auto()
    PLAIN = enum.auto()
    JOINING = enum.auto()


class Recorder:
    def __init__(self, planner: Planner, check_state: Callable[[], None]) -> None:
        self._planner, self.report, self._check_state = planner, Report(), check_state
        self._turns, self._recorded = Turns(self._make_calls), 0
        self._has_grad, self._surroundings = torch.is_grad_enabled(), intercept.surroundings()
        self.weight_gradients = WeightGradients(planner.names if self._has_grad else ())
        self._calls: list[Call] = []
        self._mode = _Mode.RECORDING
        self._inside: str | None = None
        """The name of the module that the running sample is in."""
        self._aliased: list[tuple[Tensor, int]] = []
        """With their versions, the real tensors that would share memory with a placeholder."""

    def run(self, samples: list[Callable[[], Any]]) -> list[Any]:
        """The samples' results. Once there are many calls, the remaining samples are left for another pass."""
        results: list[Any] = []

        def take(number: int) -> None:
            results[number] = samples[number]()

        outside, Pending.handler = Pending.handler, self._operation
        try:
            with intercept.autograd_functions(self._plainly):
                while len(results) < len(samples) and self._recorded < _MOST_CALLS:
                    results.append(None)
                    self._turns.start(functools.partial(take, len(results) - 1))
                self._turns.finish()
        except BaseException:
            self._turns.abandon()
            raise
        finally:
            Pending.handler, self._mode = outside, _Mode.PLAIN
        if any(tensor._version != version for tensor, version in self._aliased):
            raise OneAtATime("a tensor is changed in place that shares its memory with another, as a view does")
        return settled(results)  # type: ignore[no-any-return]

    def module_call(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        planner, call = self._planner, intercept.plain_call(module)
        if planner.is_trying and module in planner.in_order:
            raise CannotPutOff
        if self._mode is _Mode.JOINING:
            return self.weight_gradients.layers.get(module, call)(*args, **kwargs)
        if self._mode is _Mode.PLAIN or planner.is_trying:
            return call(*args, **kwargs)
        name = planner.names[module]
        if reason := planner.in_order.get(module):
            self.report.add_obstacle(Cost.LATER_SAMPLES, f"{named(name)} runs call by call, since {reason}")
            self._wait(self._turns.wait_for_earlier)
            return self._plainly(call, args, kwargs)
        if name and intercept.surroundings() == self._surroundings and not intercept.is_in_autograd_function():
            plan, inputs = planner.for_module(module, args, kwargs)
            if plan:
                return self._put_off(plan, inputs, name)
        outer, self._inside = self._inside, name
        try:
            return call(*args, **kwargs)  # What it calls is recorded in its place.
        finally:
            self._inside = outer

    def _operation(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if function in _OF_AUTOGRAD:
            raise OneAtATime(f"the model or the step calls {function.__name__}")
        if self._mode is _Mode.RECORDING and intercept.is_in_autograd_function():
            raise OneAtATime("an autograd Function is called by another name than `Class.apply`")
        if self._mode is _Mode.RECORDING and intercept.surroundings() == self._surroundings:
            if function is functional.dropout and kwargs["training"] and 0 < kwargs["p"] < 1 and args[0].own is None:
                mask = function(
                    torch.empty_like(args[0].value.kind.empty()).fill_(1), kwargs["p"]
                )  # Drawn in its turn.
                return args[0].mul_(mask) if kwargs["inplace"] else args[0] * mask
            plan, inputs = self._planner.for_operation(function, args, kwargs)
            if plan and (not plan.is_in_place or _is_free(inputs[0])):
                return self._put_off(plan, inputs, self._inside)
        return Pending.with_values(function, *settled((args, kwargs), lambda one: self._settle(one, function)))

    def _plainly(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs code that must see real tensors only."""
        args, kwargs = settled((args, kwargs), lambda one: self._settle(one, function))
        mode, self._mode = self._mode, _Mode.PLAIN
        try:
            return function(*args, **kwargs)
        finally:
            self._mode = mode

    def _put_off(self, plan: Plan, inputs: list[Any], module: str | None) -> Any:
        call = Call(plan, list(map(_value_of, inputs, plan.inputs)), module)
        results = call.results
        if results:
            self._calls.append(call)
            self._recorded += 1
        if plan.has_views:
            self._note_views([inputs[number] for number in plan.viewed], results)
        if len(self._calls) >= _MOST_CALLS:
            self._wait(self._turns.wait)
        if plan.is_in_place:
            inputs[0].value = results[0]
            return inputs[0]
        if plan.is_flat:
            return Pending.of(results[0]) if plan.structure is None else tuple(map(Pending.of, results))
        new = map(Pending.of, results)
        leaves = [next(new) if isinstance(one, Kind) else None if one is None else inputs[one] for one in plan.leaves]
        return leaves[0] if plan.structure is None else plan.structure.unflatten(leaves)

    def _note_views(self, viewed: list[Any], results: list[Value]) -> None:
        for value in results:
            value.is_aliased = True
        for one in viewed:
            if type(one) is Pending and one.own is None:
                one.value.is_aliased = True
            else:
                self._aliased.append((_real(one), _real(one)._version))

    def _settle(self, pending: Pending, function: Any) -> Tensor:
        if pending.own is None and pending.value.call is not None:
            if self._inside is not None:
                name = getattr(getattr(function, "__self__", function), "__name__", "a module")
                self.report.add_obstacle(Cost.ITS_SAMPLE, f"{named(self._inside)} waits for the values in {name}")
            self._wait(self._turns.wait)
        if pending.own is None and pending.value.is_aliased:
            self._aliased.append((pending.settle(), 0))
        return pending.settle()

    def _wait(self, how: Callable[[], None]) -> None:
        if intercept.surroundings() != self._surroundings:
            raise OneAtATime("a module's output is used under an autocast, checkpoint or transform of the model's own")
        if self._mode is _Mode.JOINING or self._planner.is_trying:
            raise OneAtATime("a module uses another's output that it does not get as an argument")
        self._check_state()
        own, self._mode, self._inside = (self._mode, self._inside), _Mode.RECORDING, None
        with torch.set_grad_enabled(self._has_grad):
            how()
        self._mode, self._inside = own

    def _make_calls(self) -> None:
        self._mode = _Mode.JOINING
        for calls in agenda.in_groups(self._calls):
            self.report.add_group(len(calls), calls[0].module)
            joining.make(calls)
        self._mode = _Mode.RECORDING


def _value_of(tensor: Tensor, kind: Kind) -> Value:
    if type(tensor) is Pending and tensor.own is None:
        return tensor.value
    return Value(kind, None, _real(tensor).clone())  # The sample may change it before the call is made.


def _real(tensor: Tensor) -> Tensor:
    return tensor.settle() if type(tensor) is Pending else tensor


def _is_free(tensor: Tensor) -> bool:
    """Whether nothing but this placeholder would see a change in place."""
    return type(tensor) is Pending and tensor.own is None and not tensor.value.is_aliased

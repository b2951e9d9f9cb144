"""Takes samples side by side where that works, and one at a time where it does not."""

import cmath
import contextlib
import functools
import gc
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from exptrain import seeds
from exptrain.system.failure import describe, place_of
from exptrain.training.speedups.autobatch import intercept
from exptrain.training.speedups.autobatch.pending import OneAtATime
from exptrain.training.speedups.autobatch.planner import Planner
from exptrain.training.speedups.autobatch.reach import weights_behind
from exptrain.training.speedups.autobatch.recorder import Recorder
from exptrain.training.speedups.autobatch.report import Cost, Report
from exptrain.training.speedups.autobatch.side_effects import SideEffects, watch_of
from exptrain.training.state.objects import ObjectWatch
from exptrain.training.state.watch import StateWatch
from exptrain.training.torch_internals import has_gradient_hooks

MOST_SAMPLES = 64
"""So many run side by side, which bounds the memory whatever the batch size."""
_MOST_FRAMES = 16_000
"""What a stack of 8 MB holds safely, where each level of a recursion goes through a module."""
_IN_ONE_THREAD = threading.RLock()
"""A process has one handler for placeholders, and a server may predict in several threads."""
T = TypeVar("T")
LossOf = Callable[[T], Tensor | None]


def allow_deep_samples() -> None:
    sys.setrecursionlimit(max(sys.getrecursionlimit(), _MOST_FRAMES))


class Sample(NamedTuple):
    content: Any
    seed: int | None
    name: str
    """For an error, such as `row 7 of the train data`."""
    again: Callable[[], Any]
    """Gives the content anew, for a second run. The first may have used up its lists, or changed its tensors."""


class Autobatcher:
    def __init__(
        self,
        roots: Mapping[str, Any],
        side_effects: Mapping[bool, SideEffects],
        autocast: Callable[[], Any] = contextlib.nullcontext,
    ) -> None:
        """The model is the root called "". Its `side_effects` are given by its `training` flag."""
        self._roots, self._model, self._side_effects, self._autocast = roots, roots[""], side_effects, autocast
        self._planner, self.report = Planner(self._model), Report()
        self._module_calls = intercept.ModuleCalls(lambda *call: self._recorder.module_call(*call))
        self._recorder: Recorder
        self._watch: StateWatch | None = None

    def map(self, work: Callable[[Any], T], samples: Iterable[Sample], loss_of: LossOf[T] | None = None) -> Iterator[T]:
        """`work(content)` for each sample, in order. It goes backward from each result's loss, if that has one."""
        samples, waiting = iter(samples), list[Sample]()
        while waiting := waiting + list(islice(samples, MOST_SAMPLES - len(waiting))):
            results: list[T] = []
            if not (obstacle := self._known_obstacle(trains=bool(loss_of))):
                try:
                    with _without_collections():
                        results = self._side_by_side(work, waiting, loss_of)
                except OneAtATime as reason:
                    obstacle = f"{reason}{place_of(reason)}"
                except Exception as error:
                    obstacle = f"joined calls ended in {describe(error)}"
                if obstacle:
                    waiting = [sample._replace(content=sample.again()) for sample in waiting]
            # Outside the handlers, so that an error in the user's code shows as it would without all this.
            if obstacle:
                results = [self._alone(work, sample, loss_of, obstacle) for sample in waiting]
            waiting = waiting[len(results) :]
            yield from results

    @property
    def _expected(self) -> SideEffects:
        return self._side_effects.get(self._model.training, SideEffects())

    def _known_obstacle(self, *, trains: bool) -> str | None:
        is_hooked = trains and has_gradient_hooks(self._model.parameters())
        return "a parameter has a hook on its gradient" if is_hooked else self._expected.obstacle

    def _alone(self, work: Callable[[Any], T], sample: Sample, loss_of: LossOf[T] | None, obstacle: str) -> T:
        self.report.add_obstacle(Cost.ALL_SAMPLES, f"samples run one at a time, since {obstacle}")
        try:
            with self._autocast():
                result = _seeded(work, sample)
            if loss_of and (loss := loss_of(result)) is not None:
                loss.backward()  # type: ignore[no-untyped-call]
        except Exception as error:
            error.add_note(f"in {sample.name}")
            raise
        return result

    def _side_by_side(self, work: Callable[[Any], T], samples: list[Sample], loss_of: LossOf[T] | None) -> list[T]:
        """The results of as many samples as it takes on. If it raises, the model is as it was."""
        planner, expected = self._planner, self._expected
        weights: list[Tensor] = list(self._model.parameters()) if loss_of else []
        planner.look_at_model(expected.modules)
        with _IN_ONE_THREAD, self._module_calls.handed_over(planner.names):
            watch = self._marked_watch(expected)
            with _undone_on_failure(watch, weights):
                with self._autocast():
                    self._recorder = recorder = Recorder(planner, lambda: _refuse_changes(watch.objects, expected))
                    results = recorder.run([functools.partial(_seeded, work, sample) for sample in samples])
                _refuse_changes(watch.objects, expected, watch.tensors.changed())
                if loss_of:
                    _backward([loss for loss in map(loss_of, results) if loss is not None], recorder, weights)
        self.report.add(recorder.report)
        del self._recorder
        return results

    def _marked_watch(self, expected: SideEffects) -> StateWatch:
        if self._watch is None:
            self._watch = watch_of(self._roots)
        elif self._watch.objects.may_have_changed():
            if set(self._watch.objects.changed()) - expected.changed:
                self._planner.forget_modules()
            self._watch.accept()
        self._watch.tensors.accept()
        self._watch.mark()
        return self._watch


def _seeded(work: Callable[[Any], T], sample: Sample) -> T:
    if sample.seed is not None:
        seeds.seed_everything(sample.seed)
    return work(sample.content)


def _backward(losses: list[Tensor], recorder: Recorder, weights: list[Tensor]) -> None:
    """A result that its sample does not use gets a gradient of 0, where a plain loop would give it none."""
    recorder.weight_gradients.allow_backward()
    if losses:
        torch.autograd.backward(losses)
    found = ((tensor, tensor.grad) for tensor in weights if tensor.grad is not None)
    gradients = {tensor: one._values() if one.is_sparse else one for tensor, one in found}
    sums = {tensor: one.sum().item() for tensor, one in gradients.items()}
    if not all(map(cmath.isfinite, sums.values())):  # An infinite slope turns that 0 into NaN.
        raise OneAtATime("joined calls gave a gradient that is not finite")
    if perhaps_unused := {tensor for tensor, total in sums.items() if not total and not gradients[tensor].any()}:
        for tensor in perhaps_unused - weights_behind(losses, recorder.copied_from):
            tensor.grad = None


def _refuse_changes(objects: ObjectWatch, expected: SideEffects, tensors: Iterable[str] = ()) -> None:
    changed = {*tensors, *(objects.changed() if objects.may_have_changed() else ())}
    if unexpected := changed - expected.changed:
        raise OneAtATime(f"{min(unexpected).removesuffix('[…]')} changes as a sample runs")


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Python's garbage collector would go through the recorded calls again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def _undone_on_failure(watch: StateWatch, weights: list[Tensor]) -> Iterator[None]:
    earlier = [tensor.grad for tensor in weights]
    for tensor in weights:
        tensor.grad = None
    try:
        yield
    except BaseException:
        watch.rewind()
        for tensor in weights:
            tensor.grad = None
        raise
    finally:
        for tensor, gradient in zip(weights, earlier, strict=True):
            if gradient is not None:
                tensor.grad = gradient if tensor.grad is None else _sum(gradient, tensor.grad)


def _sum(first: Tensor, second: Tensor) -> Tensor:
    return second + first if first.is_sparse else first.add_(second)

"""Takes samples side by side where that works, and one at a time where it does not."""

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
from exptrain.data.loading.nested import map_leaves
from exptrain.system.failure import describe
from exptrain.training.speedups.autobatch import intercept
from exptrain.training.speedups.autobatch.pending import OneAtATime
from exptrain.training.speedups.autobatch.planner import Planner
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


def allow_deep_samples() -> None:
    sys.setrecursionlimit(max(sys.getrecursionlimit(), _MOST_FRAMES))


class Sample(NamedTuple):
    content: Any
    seed: int | None
    name: str
    """For an error, such as `row 7 of the train data`."""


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

    def map(
        self, work: Callable[[Any], T], samples: Iterable[Sample], backward: Callable[[list[T]], None] | None = None
    ) -> Iterator[T]:
        """`work(content)` for each sample, in order. `backward` gets the results that share a graph."""
        samples, waiting = iter(samples), list[Sample]()
        while waiting := waiting + list(islice(samples, MOST_SAMPLES - len(waiting))):
            try:
                results, obstacle = self._side_by_side(work, waiting, backward), None
            except OneAtATime as reason:
                results, obstacle = [], str(reason)
            except Exception as error:
                results, obstacle = [], f"joined calls ended in {describe(error)}"
            # Outside the handler, so that an error in the user's code is shown as it would be without all this.
            for sample in waiting if obstacle else ():
                self.report.add_obstacle(Cost.ALL_SAMPLES, f"samples run one at a time, since {obstacle}")
                results.append(self._alone(work, sample, backward))
            waiting = waiting[len(results) :]
            yield from results

    def _alone(self, work: Callable[[Any], T], sample: Sample, backward: Callable[[list[T]], None] | None) -> T:
        try:
            with self._autocast():
                result = _seeded(work, sample)
            if backward:
                backward([result])
        except Exception as error:
            error.add_note(f"in {sample.name}")
            raise
        return result

    def _side_by_side(
        self, work: Callable[[Any], T], samples: list[Sample], backward: Callable[[list[T]], None] | None
    ) -> list[T]:
        """The results of as many samples as it takes on. If it raises, the model is as it was."""
        planner, weights = self._planner, list(self._model.parameters())
        if backward and has_gradient_hooks(weights):
            raise OneAtATime("a parameter has a hook on its gradient")
        expected = self._side_effects.get(self._model.training, SideEffects())
        planner.look_at_model(expected.modules)
        with _IN_ONE_THREAD, self._module_calls.handed_over(planner.names):
            watch = self._marked_watch(expected)
            with _undone_on_failure(watch, weights if backward else []):
                with self._autocast(), _without_collections():
                    self._recorder = recorder = Recorder(planner, lambda: _refuse_changes(watch.objects, expected))
                    results = recorder.run([functools.partial(_on_copy, work, sample) for sample in samples])
                _refuse_changes(watch.objects, expected, watch.tensors.changed())
                if backward:
                    recorder.weight_gradients.allow_backward()
                    backward(results)
        self.report.add(recorder.report)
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


def _on_copy(work: Callable[[Any], T], sample: Sample) -> T:
    """A model may use up a sample's lists, and the sample may have to run again."""
    return _seeded(work, sample._replace(content=map_leaves(sample.content, lambda leaf: leaf)))


def _refuse_changes(objects: ObjectWatch, expected: SideEffects, tensors: Iterable[str] = ()) -> None:
    changed = {*tensors, *(objects.changed() if objects.may_have_changed() else ())}
    for name in sorted(changed - expected.changed):
        raise OneAtATime(f"{name.removesuffix('[…]')} changes as a sample runs")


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
        # A result that one sample does not use gets a gradient of 0, which an infinite slope turns into NaN.
        gradients = (tensor.grad for tensor in weights if tensor.grad is not None)
        sums = [(gradient._values() if gradient.is_sparse else gradient).sum().abs().float() for gradient in gradients]
        if sums and not torch.stack(sums).isfinite().all():
            raise OneAtATime("joined calls gave a gradient that is not finite")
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

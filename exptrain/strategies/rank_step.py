"""One rank's step under the synchronous strategies, and the other things that depend on how it is taken."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from exptrain.training.evaluation import evaluate
from exptrain.training.feed import Batch
from exptrain.training.optim.closures import Closure
from exptrain.training.optim.optimization import Optimization
from exptrain.training.speedups.compiled.steady import SteadySteps
from exptrain.training.step import Phase, Step
from exptrain.training.weights import Weights, load_into
from exptrain.training.worker import Worker


class _LeftToRank0(Exception):
    """Takes a rank that idles from now on out of its optimizer's step."""


class RankStep(Step):
    """As it stands, it is that of `single`. shared_step.py and fixed_shares.py have those for several ranks."""

    read_whole_batch: Callable[[], Batch]
    """The strategy sets it before each step."""
    is_alone = False
    """Whether rank 0 takes whole batches, and the other ranks idle."""

    def __init__(self, worker: Worker, optimizations: Mapping[str, Optimization]) -> None:
        """There is an optimization for each of `task.phases`, or else one under the name ""."""
        self.worker, self.optimizations = worker, dict(optimizations)
        self.optimization = next(iter(optimizations.values()))
        super().__init__(worker.gradients, self.optimization)
        self.steady: SteadySteps | None = None
        self._closures = worker.job.traits.closures
        if worker.job.settings.task.phases:
            self.phases = [self._phase(name, phase.every) for name, phase in worker.job.settings.task.phases.items()]
        if worker.job.hooks.get("after_step"):  # It sees the gradients, as in a plain loop. They are cleared after it.
            for optimization in optimizations.values():
                optimization.clears_gradients = False

    def __call__(self, batches: Iterable[Batch], *, whole: int, step: int, stream: int = 0) -> None:
        self._samples_before = self.worker.meter.samples
        super().__call__(batches, whole=whole, step=step, stream=stream)

    def take(self, phase: Phase, batches: Iterable[Batch], whole: int, step: int, stream: int) -> None:
        self.worker.meter.samples = self._samples_before  # They count once, however many phases see them.
        if self.is_alone and not self.worker.leads:
            return
        if not phase.optimization.clears_gradients:
            self.worker.job.model.zero_grad()
        if phase.gradients.phase not in self._closures:
            super().take(phase, batches, whole, step, stream)
            return
        calls = 0

        def closure() -> Tensor:
            nonlocal calls
            calls += 1
            return self._loss_and_gradients(phase, batches, whole, step, stream, is_first=calls == 1)

        with contextlib.suppress(_LeftToRank0):
            if self._closures[phase.gradients.phase] is Closure.AFTER_GRADIENTS:
                closure()
            self.seed_update(phase, step)
            phase.optimization.step_with(closure)

    def take_several(self, order: Tensor, epoch: int, index: int, step: int) -> int:
        """Takes as many steps in one go as speedups/compiled/steady.py can, from that batch of the epoch on."""
        return self.steady.take(order, epoch, index, step) if self.steady else 0

    def start(self) -> None:
        """The model is as training will find it."""

    def evaluate(self, part: str) -> dict[str, float] | None:
        return evaluate(self.worker, part)

    @contextlib.contextmanager
    def changing_weights(self) -> Iterator[None]:
        yield

    def load_weights(self, weights: Weights) -> None:
        with self.changing_weights():
            if self.worker.leads or not self.is_alone:
                load_into(self.worker.job.model, weights, from_earlier=True)

    def on_rank_0(self, work: Callable[[], None]) -> None:
        """Calls a hook, and gives the other ranks what it changed."""
        world, model, optimizations = self.worker.world, self.worker.job.model, self.optimizations.values()
        before = [one.signature() for one in optimizations if world.size > 1 and not self.is_alone]
        if self.worker.leads:
            work()
            for optimization in optimizations:
                optimization.adopt_new_parameters(model)
        model.zero_grad()
        if before:
            self.copy_model_from_rank_0()
        for optimization, signature in zip(optimizations, [] if self.is_alone else before, strict=False):
            if world.any(optimization.signature() != signature):
                state = world.broadcast(optimization.state() if self.worker.leads else {})
                if not self.worker.leads:
                    optimization.load(state)

    def copy_model_from_rank_0(self) -> None:
        """After a hook. With one rank there is nothing to do."""

    def state_dict(self) -> dict[str, Any]:
        return {f"optimizer{name and '/'}{name}": one.state() for name, one in self.optimizations.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, optimization in self.optimizations.items():
            optimization.load(state[f"optimizer{name and '/'}{name}"])

    def _phase(self, name: str, every: int) -> Phase:
        job = self.worker.job.of_phase(name)
        own = {*job.trainable().values(), *job.frozen().values()}
        gradients = dataclasses.replace(self.worker.gradients, task=job.task, phase=name)
        return Phase(gradients, self.optimizations[name], every, [t for t in job.model.parameters() if t not in own])

    def _loss_and_gradients(
        self, phase: Phase, batches: Iterable[Batch], whole: int, step: int, stream: int, *, is_first: bool
    ) -> Tensor:
        """One call of a closure, of which only the first is logged. Every rank gets the whole batch's loss."""
        meter, gradients = self.worker.meter, phase.gradients
        earlier = copy.copy(meter)
        meter.clear_losses()
        self.worker.job.model.zero_grad()
        with torch.enable_grad():
            weight = self.merged_gradients(phase, batches, whole, step, stream)
        sums = torch.tensor(meter.loss_of(gradients.phase), dtype=torch.float64)
        meter.add_losses(earlier) if is_first else meter.forget_samples_since(earlier)
        if self.is_alone and not self.worker.leads:
            raise _LeftToRank0
        if not self.is_alone:
            self.worker.world.sum(sums)
        phase.optimization.scale_and_clip(gradients.correction(weight, whole))
        loss = sums[0] if gradients.task.sums or not sums[1] else sums[0] / sums[1]
        return loss.to(next(iter(phase.optimization.tensors.values())).real.dtype)

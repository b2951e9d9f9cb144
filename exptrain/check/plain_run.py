"""Gives the plain loop its model, optimizers, batches and hooks, in a throwaway process, and watches it."""

import contextlib
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from exptrain.check.difference import with_average
from exptrain.check.draws import WithoutDraws
from exptrain.check.plain_batches import Batches
from exptrain.check.plain_hooks import Run
from exptrain.check.reference import Phase, plain_loop
from exptrain.system.cores import granted_cores
from exptrain.system.process import isolated
from exptrain.training.job import Job
from exptrain.training.prepare.fine_tuning import start_from_saved
from exptrain.training.prepare.trial import with_traits
from exptrain.training.weights import snapshot


@dataclass(frozen=True)
class PlainResult:
    weights: bytes
    drew: bool
    """Whether the model or the loss drew random numbers in training."""
    steps: int
    """Fewer than were planned, if a hook stopped it."""


@dataclass(frozen=True)
class PlainRun:
    job: Job
    scratch: Path
    steps_per_epoch: int
    without_draws: bool = False

    def result(self, *, nudged: bool = False) -> PlainResult:
        """With `nudged`, the first weights are off by a rounding error, which shows how much such errors grow."""
        return isolated(lambda: self._train(nudged))

    def computes_below_fp64(self) -> bool:
        """Whether a model in fp64 takes some of its gradient through a shorter type, as with `x.float()`."""

        def watched() -> bool:
            with _ShortTypes() as watcher:
                self._train(nudged=False)
            return watcher.seen

        return isolated(watched)

    def _train(self, nudged: bool) -> PlainResult:
        job = self.job.with_settings(self.job.settings.changed("trainer", speedups=False))
        if job.settings.trainer.weights:
            start_from_saved(job.model, job.settings.trainer)
        for weight in job.trainable().values() if nudged else ():
            weight.detach().copy_(weight.detach().nextafter(torch.randn_like(weight)))
        draws = WithoutDraws() if self.without_draws else contextlib.nullcontext()
        with draws, tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            job = with_traits(job)  # They tell which optimizers need a closure, and how the readers mask tokens.
            torch.set_num_threads(granted_cores())
            phases = [Phase(job, name, self.steps_per_epoch) for name in job.phase_names]
            batches = Batches(job, self.steps_per_epoch)
            run = Run(job, {phase.name: phase.optimizer for phase in phases}, Path(folder))
            average = plain_loop(job, phases, batches, run)
        return PlainResult(with_average(snapshot(job.model), average), batches.drew, run.step)


class _ShortTypes(TorchFunctionMode):
    seen = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        self.seen |= isinstance(result, Tensor) and result.requires_grad and torch.finfo(result.dtype).bits < 64
        return result

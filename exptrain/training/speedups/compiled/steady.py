"""Several compiled steps to one call, with the bits that they give one at a time.

Between two things that the loop must do, such as logging, none of the user's code runs, and a program that writes to
nothing cannot change the model. So the guards, the watch on the model and the ranks' vote are needed only once.
"""

import operator
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from exptrain import seeds
from exptrain.training.length import RunLength
from exptrain.training.optim.optimization import Optimization
from exptrain.training.speedups.compiled.gradients import CompiledGradients, attempt
from exptrain.training.speedups.compiled.program import Program
from exptrain.training.speedups.optimizer import DirectStep
from exptrain.training.worker import Worker

_MOST_SECONDS = 0.1  # Then the loop looks at signals and clocks again.
_BYTES_AT_A_TIME = 1 << 18  # More batches would push the weights out of the core's cache.
_LEAST_AT_A_TIME = 8  # Large batches do that anyway, and each read costs Python's time.


class Update(Protocol):
    gradients: dict[Tensor, Tensor]
    """For each parameter, where its gradient is to be written."""

    def merge_written(self, weight: float, *, veto: bool) -> float | None: ...

    def step(self, factor: float) -> None: ...


class OwnUpdate:
    """Of a rank that has no others."""

    def __init__(self, optimization: Optimization) -> None:
        self.gradients = {tensor: torch.empty_like(tensor) for tensor in optimization.tensors.values()}
        self._optimization = optimization

    def merge_written(self, weight: float, *, veto: bool) -> float | None:
        for tensor, gradient in () if veto else self.gradients.items():
            tensor.grad = gradient
        return None if veto else weight

    def step(self, factor: float) -> None:
        self._optimization.step(factor)


def applies(worker: Worker, optimization: Optimization) -> bool:
    """As far as the run's settings tell. All ranks answer alike."""
    job, gradients, trainer = worker.job, worker.gradients, worker.job.settings.trainer
    return (
        isinstance(gradients, CompiledGradients)
        and not any(program.written for program in gradients.programs.by_graph.values())
        and job.readers["train"].makes_whole_batches
        and isinstance(optimization.call_step, DirectStep)
        and optimization.schedule.is_stock
        and not (job.settings.task.phases or job.settings.loader.workers or job.hooks.get("after_step"))
        and trainer.ema is None
        and trainer.accumulate == 1
    )


class SteadySteps:
    def __init__(self, worker: Worker, optimization: Optimization, update: Update) -> None:
        assert isinstance(worker.gradients, CompiledGradients)
        self._worker, self._gradients, self._optimization, self._update = worker, worker.gradients, optimization, update
        self._reader, trainer = worker.job.readers["train"], worker.job.settings.trainer
        length = RunLength(trainer, worker.gradients.steps_per_epoch)
        intervals = trainer.log_every_steps, trainer.checkpoint_every_steps, length.steps_per_validation, length.steps
        self._intervals = [interval for interval in intervals if interval]
        self._is_plain: dict[Any, bool] = {}

    def take(self, order: Tensor, epoch: int, index: int, step: int) -> int:
        """From the epoch's batch `index` on. Returns how many steps it took: the same on all ranks, and maybe none."""
        worker, batching, advance_to = self._worker, self._worker.job.batching, self._optimization.schedule.advance_to
        most = min(self._full_batches(order) - index, *(interval - step % interval for interval in self._intervals))
        if most < 1:
            return 0
        advance_to(step)
        first = batching.rows(order, index, worker.world.rank, worker.world.size)
        compute = self._bound(self._reader.read(first, epoch), len(first)) if len(first) else None
        if worker.world.any(compute is None) or compute is None:
            return 0
        shares = first.as_strided((most, len(first)), (batching.size * first.stride(0), first.stride(0)))
        with torch.no_grad(), self._optimization.unchanging():
            batches = enumerate(self._batches(compute, shares, epoch), step)
            return self._steps(compute, batches, len(first), worker.world.rank, advance_to)

    def take_alone(
        self, order: Tensor, epoch: int, index: int, steps: Sequence[int], stream: int, set_rates: Callable[[int], None]
    ) -> int:
        """Likewise for a client, which takes whole batches. `steps` has the run's step for each of the epoch's."""
        size = self._worker.job.batching.size
        rows = order[: self._full_batches(order) * size].reshape(-1, size)[index:]
        if not len(rows) or not (compute := self._bound(self._reader.read(rows[0], epoch), size)):
            return 0
        with torch.no_grad(), self._optimization.unchanging():
            batches = zip(steps[index:], self._batches(compute, rows, epoch), strict=False)
            return self._steps(compute, batches, size, stream, set_rates)

    def _full_batches(self, order: Tensor) -> int:
        batching = self._worker.job.batching
        return batching.count(len(order)) - (len(order) % batching.size > 0)

    def _steps(
        self,
        compute: "_Bound",
        batches: Iterable[tuple[int, Any]],
        count: int,
        stream: int,
        set_rates: Callable[[int], None],
    ) -> int:
        gradients, update, meter = self._gradients, self._update, self._worker.meter
        whole, taken = self._worker.job.batching.size, 0
        for step, batch in batches:
            set_rates(step)
            if compute.program.draws:
                torch.default_generator.manual_seed(seeds.derive("layers", gradients.seed, "train", step, stream))
            # Whatever is out of the ordinary is left to a single step, which takes this batch again.
            loss, weight, *values = (batch and compute(batch)) or (0.0, 0.0)
            total = update.merge_written(whole if count == whole else weight, veto=not weight)
            if total is None:
                break
            update.step(gradients.correction(total, whole))
            further = dict(zip(compute.further, values, strict=True)) if values else {}
            meter.add(count, gradients.task.total(loss, weight), weight, further)
            taken += 1
        gradients.pulse.beat()
        return taken

    def _batches(self, compute: "_Bound", shares: Tensor, epoch: int) -> Iterator[Any]:
        """Read several at a time. None ends the steps early: the time is up, or the shapes have changed."""
        deadline = time.perf_counter() + _MOST_SECONDS
        for rows in shares.split(max(_BYTES_AT_A_TIME // compute.batch_bytes, _LEAST_AT_A_TIME)):
            began = time.perf_counter()
            parts = [part.unflatten(0, rows.shape).unbind() for part in self._reader.read(rows.flatten(), epoch)]
            batches = list(zip(*parts, strict=True))
            self._worker.meter.load_s += time.perf_counter() - began
            yield from batches if began < deadline and _forms(batches[0]) == compute.forms else [None]

    def _bound(self, batch: Any, count: int) -> "_Bound | None":
        whole, into, call_step = self._worker.job.batching.size, self._update.gradients, self._optimization.call_step
        is_flat = type(batch) in (tuple, list) and all(type(part) is Tensor and len(part) == count for part in batch)
        found = is_flat and getattr(call_step, "applies", False) and self._gradients.find(batch, count, whole)
        if not found:
            return None
        program, call = found
        if call.graph not in self._is_plain:  # Dynamo makes a new tensor for each call from a number of numpy's.
            again = self._gradients.find(batch, count, whole)
            self._is_plain[call.graph] = again is not None and all(map(operator.is_, again[1].inputs, call.inputs))
        trained = [call.inputs[place] for place in program.differentiated]
        if not self._is_plain[call.graph] or set(trained) != into.keys():
            return None
        return _Bound(program, call.inputs + [into[tensor] for tensor in trained], batch, call.further)


class _Bound:
    """A program with all its arguments but the batch, whose parts must have these `forms`."""

    def __init__(self, program: Program, tensors: list[Tensor], batch: Any, further: tuple[str, ...]) -> None:
        self.program, self.further, self._tensors = program, further, tensors
        self.forms, self.batch_bytes = _forms(batch), sum(part.nbytes for part in batch)
        self._places = [(at, n) for at, tensor in enumerate(tensors) for n, part in enumerate(batch) if part is tensor]

    def __call__(self, batch: Any) -> list[float] | None:
        for at, number in self._places:
            self._tensors[at] = batch[number]
        return attempt(self.program, self._tensors)


def _forms(batch: Any) -> list[Any]:
    return [(part.shape, part.stride(), part.dtype) for part in batch]

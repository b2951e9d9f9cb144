"""A trial of whether a batch can be cut: do its two halves give the loss and the gradients of the whole?"""

import contextlib
import dataclasses
import functools
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from exptrain import seeds
from exptrain.data.loading.batches import cast
from exptrain.data.loading.generators import generators_of
from exptrain.data.loading.nested import map_leaves
from exptrain.system.failure import ChildFailed
from exptrain.system.process import isolated
from exptrain.tasks.base import Position
from exptrain.training import sync_batch_norm
from exptrain.training.job import Coupling, Job
from exptrain.training.length import RunLength

_SAMPLES = 8
_TOLERANCE = 1e-5
_TOLERANCE_WITHOUT_FP64 = 0.02


class _Pass(NamedTuple):
    loss: float
    weight: float
    gradients: list[float]
    """A random projection of each parameter's gradient, times the loss's weight."""
    norms: list[float]
    outputs: list[Any]
    drew: bool


def find_coupling(job: Job) -> Coupling:
    """A step may add a term only later in the run, so it is also tried as at the run's end."""
    found = _find_coupling(job)
    if found is Coupling.NONE and job.task.uses_position:
        length = RunLength(job.settings.trainer, job.count_batches(len(job.data.train)))
        job.task.position = Position(length.steps - 1, length.epochs)
        found, job.task.position = _find_coupling(job), Position()
    return found


def _find_coupling(job: Job) -> Coupling:
    """What looks like coupling in the run's precision is tried again in fp64, where rounding cannot explain it."""
    rows = job.data.train.rows[: _SAMPLES**2]
    rows = rows[:: max(len(rows) // _SAMPLES, 1)][: min(_SAMPLES, job.settings.trainer.batch_size)]
    if len(rows) < 2 or not job.settings.loader.collate:
        return Coupling.NONE
    # The user's step may add a loss only in training. A model alone is not made to train before the run does.
    for training in (True, False) if job.settings.task.has_own_step else (False,):
        with contextlib.suppress(ChildFailed):  # Most models are cleared in one process, which is quicker than three.
            at_once = functools.partial(_compare, job, rows, training, None, _TOLERANCE, run=operator.call)
            if isolated(at_once) is Coupling.NONE:
                return Coupling.NONE
        with contextlib.suppress(ChildFailed):  # The rank that meets the same error reports it.
            found = _compare(job, rows, training, None, _TOLERANCE)
            if found in (Coupling.IN_THE_MODEL, Coupling.IN_THE_LOSS) and job.settings.trainer.precision != "fp64":
                try:
                    found = _compare(job, rows, training, torch.float64, _TOLERANCE)
                except ChildFailed:
                    found = _compare(job, rows, training, None, _TOLERANCE_WITHOUT_FP64)
            if found is not Coupling.UNKNOWN:
                return found
    return Coupling.UNKNOWN


def _compare(
    job: Job, rows: Tensor, training: bool, dtype: torch.dtype | None, tolerance: float, run: Any = isolated
) -> Coupling:
    """By default each pass has a process of its own, so that what it changes in the model does not reach the next."""
    whole = run(lambda: _run(job, rows, training, dtype))
    if whole.drew:
        return Coupling.UNKNOWN
    halves = [run(functools.partial(_run, job, half, training, dtype)) for half in rows.tensor_split(2)]
    scale = 1.0 if job.task.sums else whole.weight / (sum(half.weight for half in halves) or 1)
    same_loss = abs(scale * sum(half.loss for half in halves) - whole.loss) <= tolerance * abs(whole.loss)
    summed = scale * torch.tensor([half.gradients for half in halves], dtype=torch.float64).sum(0)
    error = (summed - torch.tensor(whole.gradients, dtype=torch.float64)).norm()
    if same_loss and not error > tolerance * torch.tensor(whole.norms).norm():
        return Coupling.NONE
    is_torchs_loss = not job.settings.task.has_own_step and type(job.task.criterion).__module__.startswith("torch.nn.")
    outputs = zip(whole.outputs, *(half.outputs for half in halves), strict=False)
    if (
        same_loss
        or is_torchs_loss
        or any(_differ(*map(torch.from_numpy, some), tolerance=tolerance) for some in outputs)
    ):
        return Coupling.IN_THE_MODEL
    return Coupling.IN_THE_LOSS


def _differ(whole: Tensor, first: Tensor, second: Tensor, *, tolerance: float) -> bool:
    are_rows = whole.shape[1:] == first.shape[1:] == second.shape[1:] and len(whole) == len(first) + len(second)
    return are_rows and bool((torch.cat([first, second]) - whole).norm() > tolerance * whole.norm())


def _run(job: Job, rows: Tensor, training: bool, dtype: torch.dtype | None) -> _Pass:
    model, batch, outputs = job.model, job.readers["train"].read(rows, epoch=-1), []
    if dtype:
        model, batch = model.to(dtype), cast(batch, dtype)
        job = dataclasses.replace(job, settings=job.settings.changed("trainer", precision="fp64"))
    for module in model.modules():  # torch's own layers would only add dropout.
        module.training = training and (module is model or not type(module).__module__.startswith("torch.nn."))

    def keep(value: Any) -> None:
        if isinstance(value, Tensor) and value.ndim and value.is_floating_point() and not value.is_sparse:
            outputs.append(value.detach().double().numpy().copy())

    model.zero_grad()
    hook = model.register_forward_hook(lambda _, __, output: map_leaves(output, keep) and None)
    seeds.seed_everything(0)
    generators = generators_of(model).values()
    before = [generator.state() for generator in generators]
    # The run itself synchronises these layers, or says that it does not.
    with sync_batch_norm.replaced(sync_batch_norm.batch_norms(model), lambda _, values, *__: values.tanh()):
        loss, weight, _ = job.task.loss(model, batch, len(rows))
        if weight and loss.requires_grad:
            (loss if job.task.sums else loss * weight).backward()
    hook.remove()
    drew = [generator.state() for generator in generators] != before
    gradients = [torch.zeros(1) if tensor.grad is None else tensor.grad for tensor in job.trainable().values()]
    projections = [_projection(gradient) for gradient in gradients]
    norms = [float(gradient.norm()) for gradient in gradients]
    return _Pass(job.task.total(loss.item(), weight), weight, projections, norms, outputs, drew)


def _projection(gradient: Tensor) -> float:
    """Linear in the gradient, and about as large as its norm."""
    generator = torch.Generator().manual_seed(0)
    matrix = gradient.to_dense().real.reshape(len(gradient) if gradient.ndim else 1, -1)
    left, right = (torch.randn(size, generator=generator).to(matrix.dtype) for size in matrix.shape)
    return float(left @ matrix @ right)

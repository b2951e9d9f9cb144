"""Before the fork: captures and compiles the step for each share of a batch, and compares it with eager code."""

import functools
import random
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from exptrain import seeds
from exptrain.data.loading.generators import generators_of
from exptrain.system.failure import ChildFailed, describe, users_line
from exptrain.system.flags import Pulse
from exptrain.system.process import Channel, Child, isolated, redirect_output
from exptrain.training import sync_batch_norm
from exptrain.training.job import Job
from exptrain.training.meter import Meter
from exptrain.training.speedups.compiled import library
from exptrain.training.speedups.compiled.backward import Recipe, with_backward
from exptrain.training.speedups.compiled.capture import Call, Captures
from exptrain.training.speedups.compiled.gradients import CompiledGradients, Programs, unguarded_hook
from exptrain.training.speedups.compiled.program import Obstacle
from exptrain.training.step import Gradients

# The share of their norm by which results may differ. A ReLU that rounding tips over moves more than rounding does.
_ROUNDING = {"fp64": 1e-9, "fp32": 2e-3, "bf16": 0.15}


class _Piece(NamedTuple):
    """What one program is made from."""

    batch: Any
    call: Call
    recipe: Recipe
    folder: Path


def compile_step(
    job: Job, shares: Iterable[tuple[int, int]], threads: int, log: Path, *, synchronised: bool
) -> tuple[Programs | None, list[str]]:
    """`shares` are pairs: so many samples, of a batch of so many. Also returns notes, on the phases that stay eager."""
    captures, notes, shares = Captures(), list[str](), sorted(set(shares))
    programs = Programs(captures.match)
    rows = job.data.train.rows
    batches = isolated(lambda: {count: job.readers["train"].read(rows[:count], epoch=-1) for count, _ in shares})
    job.model.train()
    for name in job.phase_names:
        phase = job.of_phase(name)
        try:
            _refuse_unfit(phase)
            pieces = [
                _captured(phase, captures, batches[count], count, whole, threads, synchronised)
                for count, whole in shares
            ]
            isolated(functools.partial(_refuse_other_generators, phase, pieces[0]), may_take_long=True)
            if built := _provide(phase, pieces, log):
                notes.append(f"Compiled {built} program{'s' * (built > 1)}, which later runs will find on disk.")
            isolated(functools.partial(_compare, phase, captures, pieces, name), may_take_long=True)
            _add(programs, name, pieces)
        except Exception as error:
            reason = str(error) if isinstance(error, Obstacle | ChildFailed) else describe(error)
            notes.append(f"The step{name and ' of '}{name} is not compiled: {reason.removeprefix('Obstacle: ')}.")
    return programs if programs.by_graph else None, notes


def _refuse_unfit(job: Job) -> None:
    if job.task.uses_position:
        raise Obstacle("task.step takes the run's position, which changes")
    if job.traits.sparse_gradients:
        raise Obstacle("the model has sparse gradients")
    if hook := unguarded_hook(job.model):
        raise Obstacle(hook)
    if job.settings.task.whole_batch and not job.settings.task.has_own_step:
        raise Obstacle("task.whole_batch gathers the predictions in the middle of it")


def _captured(
    job: Job, captures: Captures, batch: Any, count: int, whole: int, threads: int, synchronised: bool
) -> _Piece:
    torch.set_num_threads(threads)  # It is among the guards.
    try:
        with job.autocast():
            call = captures.capture(job.task, job.model, batch, count)
    finally:
        torch.set_num_threads(1)
    if not all(type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_leaf for tensor in call.inputs):
        raise Obstacle("it uses a subclass of Tensor, or a tensor whose graph was made before the step")
    places = {id(tensor): index for index, tensor in enumerate(call.inputs)}
    trained = [places[id(tensor)] for tensor in call.inputs if tensor.requires_grad and tensor not in job.others]
    marks = sync_batch_norm.marks_of(sync_batch_norm.batch_norms(job.model)) if synchronised else []
    layers = {number: places[id(mark)] for number, mark in enumerate(marks) if id(mark) in places}
    recipe = Recipe(count, whole, job.task.sums, job.settings.trainer.precision, threads, trained, layers)
    return _Piece(batch, call, recipe, library.folder_of(call, recipe))


def _provide(job: Job, pieces: list[_Piece], log: Path) -> int:
    """Compiles those that are not on disk, side by side. Returns how many that were."""

    def work(piece: _Piece, channel: Channel) -> None:
        redirect_output(log)
        torch.set_num_threads(1)  # It renews a pool that the fork left behind, for which autograd's threads would race.
        joint = functools.partial(with_backward, piece.call, piece.recipe, job.autocast)
        try:
            channel.send(library.provide(piece.folder, joint, piece.recipe.threads))
        except Exception as error:
            traceback.print_exc()
            raise error if isinstance(error, Obstacle) else Obstacle(f"compiling failed, see {log}") from None

    missing = (piece for piece in pieces if not library.is_there(piece.folder))
    children = [Child("the compiler", functools.partial(work, piece), sign_errors=False) for piece in missing]
    try:
        return sum(child.expect() for child in children)
    finally:
        for child in children:
            child.kill()


def _add(programs: Programs, phase: str, pieces: list[_Piece]) -> None:
    programs.by_graph |= {(phase, one.call.graph, one.recipe.whole): library.load(one.folder) for one in pieces}


def _compare(job: Job, captures: Captures, pieces: list[_Piece], phase: str) -> None:
    """From the same weights and seed, both ways must leave the same loss, gradients, tensors and generator."""
    programs, trainer = Programs(captures.match), job.settings.trainer
    _add(programs, phase, pieces)
    parts = job.model, job.task, job.settings.seed, job.autocast, Meter(), Pulse()
    eager, compiled = Gradients(*parts, phase=phase), CompiledGradients(*parts, phase=phase, programs=programs)
    for piece in pieces:
        torch.set_num_threads(piece.recipe.threads)
        expected, found = _results(eager, piece), _results(compiled, piece)
        if compiled.missed:
            raise Obstacle("what it depends on changes from one call to the next")
        for name, values in expected.items():
            old, new = (
                torch.cat([one.double().flatten().nan_to_num() for one in some]) for some in (values, found[name])
            )
            if old.shape != new.shape or (new - old).norm() > _ROUNDING[trainer.precision] * old.norm():
                raise Obstacle(f"in a trial, compiled and eager code gave different {name}")


def _results(gradients: Gradients, piece: _Piece) -> dict[str, list[Tensor]]:
    inputs, recipe = piece.call.inputs, piece.recipe
    before = [tensor.detach().clone() for tensor in inputs]
    seeds.seed_everything(0)
    loss, weight = gradients.compute(piece.batch, recipe.share, recipe.whole)
    left = [gradient for index in recipe.trained if (gradient := inputs[index].grad) is not None]
    changed = [now.detach().clone() for now, old in zip(inputs, before, strict=True) if not torch.equal(now, old)]
    for tensor, old in zip(inputs, before, strict=True):
        tensor.grad = None
        if not torch.equal(tensor, old):
            tensor.data.copy_(old)
    return {
        "losses": [torch.tensor([loss.value.item(), *loss.further.values()], dtype=torch.float64)],
        "weights of the loss": [torch.tensor(weight, dtype=torch.float64)],
        "random numbers": [torch.rand(64)],
        "gradients": [torch.zeros(1), *left],
        "buffers": [torch.zeros(1), *changed],
    }


def _refuse_other_generators(job: Job, piece: _Piece) -> None:
    """Dynamo may take a draw from any generator but torch's global one for a constant."""
    lines: list[str] = []
    others = [generator for name, generator in generators_of(job.code_roots()).items() if name != "torch"]

    def on_call(frame: Any, event: str, function: Any) -> None:
        if event == "c_call" and isinstance(getattr(function, "__self__", None), random.Random):
            stack = traceback.walk_stack(frame)
            lines.append(users_line((one.f_code.co_filename, line, one.f_code.co_name) for one, line in stack))

    before = [generator.state() for generator in others]
    sys.setprofile(on_call)
    with job.autocast():
        job.task.loss(job.model, piece.batch, piece.recipe.share)
    sys.setprofile(None)
    if lines or [generator.state() for generator in others] != before:
        raise Obstacle(f"it draws random numbers from another generator than torch's{''.join(lines[:1])}")

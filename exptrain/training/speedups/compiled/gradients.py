"""`Gradients`, through a program wherever one fits the batch and the model as they are now."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from exptrain.tasks.base import Loss
from exptrain.training.speedups.compiled.program import Program
from exptrain.training.step import Gradients
from exptrain.training.sync_batch_norm import SyncBatchNorm
from exptrain.training.torch_internals import global_hooks, has_gradient_hooks


@dataclass
class Programs:
    """Made before the fork, for all ranks."""

    match: Callable[..., Any]
    """`Captures.match`."""
    by_graph: dict[tuple[str, Any, int], Program] = field(default_factory=dict)
    """By phase, captured graph, and the size of the whole batch."""


@dataclass
class CompiledGradients(Gradients):
    programs: Programs = field(kw_only=True)
    note: Callable[[str], None] = field(kw_only=True, default=lambda text: None)
    missed: int = 0
    """How many batches of a size that was compiled have been eager."""

    def __post_init__(self) -> None:
        self._sizes = {whole for phase, _, whole in self.programs.by_graph if phase == self.phase}
        self._hooks_so_far, self._has_told = -1, False

    def compute(self, content: Any, count: int, whole: int) -> tuple[Loss, float]:
        if whole not in self._sizes:
            return super().compute(content, count, whole)
        if (found := self.find(content, count, whole)) and (result := self._run(*found, count, whole)):
            return result
        result = super().compute(content, count, whole)  # After a program that failed, this says what is wrong.
        self.missed += 1
        if not self._has_told and math.isfinite(result[0].value.item()):
            self._has_told = True
            self.note(
                f"Step {self.task.position.step + 1} was eager, as is any step whose shapes, attributes, globals, "
                "hooks or trainable weights are not those that were compiled, or that has a value out of range."
            )
        return result

    def find(self, content: Any, count: int, whole: int) -> tuple[Program, Any] | None:
        """With the `Call` that has its inputs."""
        with self.autocast():
            call = self.programs.match(self.task, self.model, content, count)
        program = call and self.programs.by_graph.get((self.phase, call.graph, whole))
        if not program or (self._hooks_so_far != RemovableHandle.next_id and unguarded_hook(self.model)):
            return None
        self._hooks_so_far = RemovableHandle.next_id
        return program, call

    def _run(self, program: Program, call: Any, count: int, whole: int) -> tuple[Loss, float] | None:
        trained = [call.inputs[index] for index in program.differentiated]
        gradients = [torch.empty_like(tensor) for tensor in trained]
        before = {index: call.inputs[index].clone() for index in program.written}
        generator = torch.get_rng_state() if program.draws else None
        if not (outcome := attempt(program, call.inputs + gradients)):
            # Eager code takes the step again, and the user's may catch the error and go on.
            for index, old in before.items():
                call.inputs[index].data.copy_(old)
            if generator is not None:
                torch.set_rng_state(generator)
            return None
        loss, weight, *further = outcome
        if weight:
            for tensor, gradient in zip(trained, gradients, strict=True):
                tensor.grad = gradient if tensor.grad is None else tensor.grad.add_(gradient)
        elif SyncBatchNorm.active:  # Going backward from a loss of 0 / 0, this rank has sent NaN to the others.
            SyncBatchNorm.active.give_up()
        value = torch.tensor(loss, dtype=torch.float64, requires_grad=True)
        logged = dict(zip(call.further, further, strict=True))
        return Loss(value, weight, logged), whole if count == whole and weight else weight


def unguarded_hook(model: nn.Module) -> str | None:
    """Describes a hook that Dynamo's guards overlook, if there is one."""
    if global_hooks():
        return "a hook is registered for all modules"
    return "a parameter has a hook on its gradient" if has_gradient_hooks(model.parameters()) else None


def attempt(program: Program, tensors: list[Tensor]) -> list[float] | None:
    """The loss, its weight and the further values. None if an index is out of range or the loss is not finite."""
    try:
        outcome: list[float] = program.run(tensors)[0].tolist()
    except RuntimeError:
        return None
    return outcome if math.isfinite(outcome[0]) or not outcome[1] else None

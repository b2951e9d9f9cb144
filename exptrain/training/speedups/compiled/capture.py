"""Dynamo takes down a task's loss as one graph, and its guards tell for how long that graph is what Python would do."""

import contextlib
import logging
import re
import warnings
from collections.abc import Iterator, Sequence
from traceback import FrameSummary, StackSummary
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch._dynamo
from torch import Tensor, nn
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.nn import functional

from exptrain.system.failure import is_users_file, users_line
from exptrain.tasks.base import Task
from exptrain.training.speedups.compiled.program import Obstacle

_STRICT = {
    "side_effect_replay_policy": "error",
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "use_numpy_random_stream": True,  # Or numpy's draws would become torch's.
    "suppress_errors": False,
    "recompile_limit": 256,
}
_PURE_PACKAGES = "torch", "builtins", "_operator", "math", "einops"
_FRAME = re.compile(r'File "(.+)", line (\d+), in (\S+)')


class Call(NamedTuple):
    """A graph, and the tensors that it would be called with now."""

    graph: GraphModule
    inputs: list[Tensor]
    further: tuple[str, ...]
    """The graph returns one vector: the loss, its weight, and the values with these names."""

    def graphs(self) -> list[GraphModule]:
        """With those inside it, such as an autograd function's two passes."""
        return [part for part in self.graph.modules() if isinstance(part, GraphModule)]


class Captures:
    """Neither method runs any of the user's code."""

    def __init__(self) -> None:
        self._if_guards_hold = torch._dynamo.run(_outcome)
        self._last: tuple[GraphModule, list[Tensor]]
        self._writes: list[StackSummary] = []
        self._nothing = (torch.zeros(()),)

    def capture(self, task: Task, model: nn.Module, batch: Any, count: int) -> Call:
        options: Any = {"guard_filter_fn": _kept_guards}
        tracing = torch.compile(_outcome, backend=self._backend, fullgraph=True, dynamic=False, options=options)
        try:
            with _strictly():
                outcome = tracing(task, model, batch, count)
        except Exception as error:
            cause = str(error).strip().partition("\n")[0][:160].rstrip(".")
            if self._writes and "side effects" in cause:
                raise Obstacle(f"{_where(self._writes[0])} changes Python's state") from error
            raise Obstacle(
                f"Dynamo cannot capture {_where(getattr(error, 'real_stack', None) or ())}: {cause}"
            ) from error
        assert outcome is not None, "Dynamo is turned off"
        call = Call(*self._last, outcome[1])
        for node in (node for graph in call.graphs() for node in graph.graph.nodes):
            if has_free_unbacked_symbols(node.meta.get("example_value", ()) if _is_sized(node) else ()):
                raise Obstacle(f"a Python number or a shape depends on a tensor's values{_line_of(node)}")
            if node.op == "call_function" and _is_opaque(node.target):
                raise Obstacle(f"Dynamo cannot see what {node.target.__name__} depends on{_line_of(node)}")
        return call

    def match(self, task: Task, model: nn.Module, batch: Any, count: int) -> Call | None:
        """None if the batch has other shapes than were captured, or anything that the code read has changed."""
        outcome = self._if_guards_hold(task, model, batch, count)
        return outcome and Call(*self._last, outcome[1])  # type: ignore[no-any-return]

    def _backend(self, graph: GraphModule, *_: Any, **__: Any) -> Any:
        written = InstructionTranslator.current_tx().output.side_effects.mutation_user_stacks
        self._writes = [stacks[0] for variable, stacks in written.items() if variable.source]

        def take_note(*inputs: Tensor) -> tuple[Tensor]:
            self._last = graph, list(inputs)
            return self._nothing

        return take_note


def _outcome(task: Task, model: nn.Module, batch: Any, count: int) -> tuple[Tensor, tuple[str, ...]] | None:
    if not torch.compiler.is_compiling():  # A guard has failed.
        return None
    loss = task.loss(model, batch, count)
    logged = [_as_double(value).detach() for value in (loss.weight, *loss.further.values())]
    return torch.stack([_as_double(loss.value), *logged]), tuple(loss.further)


def _as_double(value: Any) -> Tensor:
    return value.double().reshape(()) if isinstance(value, Tensor) else torch.full((), value, dtype=torch.float64)


def _is_sized(node: torch.fx.Node) -> bool:
    return isinstance(node.meta.get("example_value"), Tensor | torch.SymInt | torch.SymFloat | torch.SymBool)


def _is_opaque(function: Any) -> bool:
    """A custom operator, or a function that was allowed in the graph, may read state that no guard or cache knows."""
    if isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return str(function).partition(".")[0] not in ("aten", "prims")
    return (getattr(function, "__module__", None) or "torch").partition(".")[0] not in _PURE_PACKAGES


def _line_of(node: torch.fx.Node) -> str:
    frames = [(file, int(line), name) for file, line, name in _FRAME.findall(node.stack_trace or "")]
    return users_line(frames[::-1])


def _kept_guards(guards: Sequence[Any]) -> list[bool]:
    """All but that on the function which sync_batch_norm.py replaces during a step."""
    return [not (guard.has_value and guard.value is functional.batch_norm) for guard in guards]


@contextlib.contextmanager
def _strictly() -> Iterator[None]:
    """It leaves the process fit to fork: Dynamo would start CUDA, or feign a GPU for autograd to start threads for."""
    logging.disable(logging.CRITICAL)
    try:
        with (
            torch._dynamo.config.patch(_STRICT),
            warnings.catch_warnings(action="ignore"),
            mock.patch("torch.cuda.get_rng_state", lambda: None),
            mock.patch("torch._C._ensureCUDADeviceGuardSet", lambda: None, create=True),
        ):
            yield
    finally:
        logging.disable(logging.NOTSET)


def _where(stack: Sequence[FrameSummary]) -> str:
    """The innermost of the user's lines, or else of anybody's."""
    for line in [frame for frame in stack if is_users_file(frame.filename)][-1:] or stack[-1:]:
        return f"`{line.line}` (at {line.filename}:{line.lineno}, in {line.name})"
    return "the step"

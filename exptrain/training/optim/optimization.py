"""An optimizer with its schedule, over named tensors: the model's parameters, or one rank's slices of them."""

import contextlib
import copy
import inspect
import operator
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, optim

from exptrain.config import targets
from exptrain.training.device import CPU, moved
from exptrain.training.job import Job
from exptrain.training.optim.param_groups import general_options, group_options, members
from exptrain.training.optim.schedule import SCHEDULED, Schedule

# These treat every element alike, so a slice of a parameter can be stepped apart from the rest.
_ELEMENT_WISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adagrad, optim.Adadelta),
    *(optim.Adamax, optim.NAdam, optim.RAdam, optim.RMSprop),
)
_FUSABLE = (optim.SGD, optim.Adam, optim.AdamW, optim.Adagrad)
_SGD_OPTIONS = ("lr", "momentum", "dampening", "weight_decay", "nesterov", "maximize")
_NOT_SAVED = (*SCHEDULED, "params", "initial_lr", "max_lr", "min_lr", "fused", "foreach")

Memory = defaultdict[Tensor, Any]
OptimizerState = dict[str, Any]
"""`tensors`: the optimizer's values for each parameter, by its name. `groups`: what it keeps in its groups."""


def is_element_wise(job: Job) -> bool:
    return targets.locate(job.settings.optimizer["_target_"], "optimizer._target_") in _ELEMENT_WISE


class Optimization:
    def __init__(self, job: Job, tensors: Mapping[str, Tensor], steps_per_epoch: int) -> None:
        self.tensors = dict(tensors)
        self.optimizer = _build_optimizer(job, tensors)
        self.schedule = Schedule(job, self.optimizer, steps_per_epoch)
        kind = type(self.optimizer)
        # Their wrappers serve torch.compile and the profiler, and import torch._dynamo, which takes over a second.
        self._step = inspect.unwrap(kind.step) if kind in _ELEMENT_WISE else operator.methodcaller("step")
        self._clip_norm = job.settings.trainer.clip_grad_norm
        is_fused_sgd = type(self.optimizer) is optim.SGD and self.optimizer.defaults["fused"]
        self._has_shortcut = is_fused_sgd and len(self.optimizer.state) == len(tensors) and job.device.type == "cpu"

    def step(self, factor: float = 1.0) -> None:
        """Steps on `factor` times the tensors' gradients, clipped, and clears them."""
        used = [tensor for tensor in self.tensors.values() if tensor.grad is not None]
        if factor != 1.0:
            for tensor in used:
                tensor.grad.mul_(factor)  # type: ignore[union-attr]
        if self._clip_norm:
            torch.nn.utils.clip_grad_norm_(used, self._clip_norm)
        self.apply_gradients()
        for tensor in used:
            tensor.grad = None

    @torch.no_grad()
    def apply_gradients(self) -> None:
        """`optimizer.step()`. For fused SGD with momentum, without the Python that takes longer than the kernel."""
        if not self._has_shortcut:
            self._step(self.optimizer)
            return
        for group in self.optimizer.param_groups:
            used = [tensor for tensor in group["params"] if tensor.grad is not None]
            if used:
                momenta = [self.optimizer.state[tensor]["momentum_buffer"] for tensor in used if group["momentum"]]
                options = {key: group[key] for key in _SGD_OPTIONS}
                torch._fused_sgd_(used, [tensor.grad for tensor in used], momenta, is_first_step=False, **options)

    def copy_of_memory(self) -> Memory:
        """What the optimizer remembers. Learners that take turns on one optimizer each set `optimizer.state`."""
        return _copied(self.optimizer.state)

    def restore_memory(self, memory: Memory) -> None:
        self.optimizer.state = _copied(memory)

    def state(self) -> OptimizerState:
        """On the CPU, wherever the tensors are."""
        state = self.optimizer.state
        kept = {
            "tensors": {name: dict(state[tensor]) for name, tensor in self.tensors.items() if state.get(tensor)},
            "groups": [
                {key: value for key, value in group.items() if key not in _NOT_SAVED}
                for group in self.optimizer.param_groups
            ],
        }
        return moved(kept, CPU)  # type: ignore[no-any-return]

    def load(self, state: OptimizerState) -> None:
        # As torch has it: the count of steps lies on the CPU, unless a kernel reads it.
        counts_on_device = self.optimizer.defaults.get("fused") or self.optimizer.defaults.get("capturable")
        for name, tensor in self.tensors.items():
            if name in state["tensors"]:
                kept = state["tensors"][name].items()
                self.optimizer.state[tensor] = {
                    key: copy.deepcopy(value)
                    if key == "step" and not counts_on_device
                    else _laid_out_like(tensor, value)
                    for key, value in kept
                }
        for group, saved in zip(self.optimizer.param_groups, state["groups"], strict=True):
            group.update(saved)


def _build_optimizer(job: Job, named: Mapping[str, Tensor]) -> optim.Optimizer:
    spec, own_options, tensors = general_options(job.settings), group_options(job.settings), list(named.values())
    every = [spec, *own_options.values()]
    # A rank that steps only a slice has the empty groups too, so that all ranks have the same.
    groups = [
        {"params": [tensor for name, tensor in named.items() if name in names], **options}
        for names, options in zip(members(job.settings, job.trainable()), [{}, *own_options.values()], strict=True)
    ]
    make = targets.bind(spec, "optimizer")
    can_fuse = (
        make.func in _FUSABLE
        and not any({"fused", "foreach", "dampening"} & options.keys() for options in every)
        and (make.func is not optim.Adagrad or job.device.type == "cpu")  # Not every torch fuses it on a GPU.
        and not job.traits.sparse_gradients
        and not job.traits.changes_own_weights
        and all(tensor.is_floating_point() and _has_no_gaps(tensor) for tensor in tensors)
    )
    with targets.blamed_on(f"optimizer ({', '.join(f'{name}={value}' for name, value in spec.items())})"), _no_dynamo():
        optimizer: optim.Optimizer = make(groups if own_options else tensors, **({"fused": True} if can_fuse else {}))
    may_have_momentum = any(options.get("momentum") for options in every) or job.settings.scheduler.spec.get("_target_")
    if can_fuse and make.func is optim.SGD and may_have_momentum:
        # Fused SGD cannot start one parameter's momentum later than another's. From zero it gives the same values.
        for tensor in tensors:
            optimizer.state[tensor]["momentum_buffer"] = torch.zeros_like(tensor)
    return optimizer


@contextlib.contextmanager
def _no_dynamo() -> Iterator[None]:
    wrapped = optim.Optimizer.add_param_group
    optim.Optimizer.add_param_group = inspect.unwrap(wrapped)  # type: ignore[method-assign]
    try:
        yield
    finally:
        optim.Optimizer.add_param_group = wrapped  # type: ignore[method-assign]


def _has_no_gaps(tensor: Tensor) -> bool:
    """Fused kernels would step the gaps in a slice of a larger tensor, and miss its end."""
    return torch.empty_like(tensor, device="meta").stride() == tensor.stride()


def _copied(memory: Memory) -> Memory:
    return defaultdict(dict, {tensor: copy.deepcopy(kept) for tensor, kept in memory.items()})


def _laid_out_like(tensor: Tensor, value: Any) -> Any:
    """Fused optimizers walk a parameter and its state through memory side by side."""
    if isinstance(value, Tensor) and value.shape == tensor.shape and not value.is_sparse:
        return torch.empty_like(tensor, dtype=value.dtype).copy_(value)
    return moved(copy.deepcopy(value), tensor.device)

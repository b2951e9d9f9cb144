"""Where a rank computes. CUDA does not survive a fork, so only ranks and throwaway children may start it."""

import contextlib
import contextvars
import copy
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from exptrain.config import targets
from exptrain.config.settings import Settings
from exptrain.data.loading.nested import map_leaves
from exptrain.errors import ConfigError
from exptrain.system import slurm
from exptrain.system.failure import ChildFailed
from exptrain.system.process import isolated, isolated_timeout, trains_in_calling_process

CPU = torch.device("cpu")

_PROBE_SECONDS = 120.0
# With the second, torch counts the devices without the driver, which would remember that there are none.
_NO_GPUS = {"CUDA_VISIBLE_DEVICES": "", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
_TORCH_REFUSES_THE_FORK = ("autograd's threading", "forked subprocess", "initialization error")


class Device:
    """The CPU, until a rank takes one of the host's `gpus`."""

    def __init__(self, gpus: int = 0) -> None:
        self.gpus, self.current, self.type = gpus, CPU, "cpu"

    def take_gpu(self, index: int) -> None:
        if index >= self.gpus:
            raise ConfigError(f"Each rank needs a GPU of its own, and this host has {self.gpus}. Start fewer here.")
        index = (index + slurm.variable("LOCALID")) % self.gpus  # Tasks that each train a run may see the same GPUs.
        self.current, self.type = torch.device("cuda", index), "cuda"
        torch.cuda.set_device(index)
        torch.backends.cudnn.deterministic = True
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # Without it cuDNN's RNNs may not repeat.
        self._copying = torch.cuda.Stream()  # type: ignore[no-untyped-call]

    def upload(self, content: Any) -> Any:
        """Copies a batch on a stream of its own, while the GPU is still at the last step's backward pass."""
        return _map_movable(content, self._upload)

    def _upload(self, value: Any) -> Any:
        if type(value) is not Tensor or value.layout is not torch.strided or value.is_nested or value.requires_grad:
            return value.to(self.current)
        pinned = torch.empty_like(value, pin_memory=True).copy_(value)
        with torch.cuda.stream(self._copying):
            uploaded = pinned.to(self.current, non_blocking=True)
        computing = torch.cuda.current_stream()
        computing.wait_stream(self._copying)
        uploaded.record_stream(computing)  # Or a later copy could get its memory while it is still being read.
        return uploaded


def moved(value: Any, device: torch.device) -> Any:
    """`value` with all its tensors on `device`. Those that are there already are not copied."""
    return _map_movable(value, lambda item: item.to(device))


def _map_movable(value: Any, move: Callable[[Any], Any]) -> Any:
    """Graphs, packed sequences and the like have a `to` of their own, which may work in place."""

    def is_movable(item: Any) -> bool:
        return callable(getattr(item, "to", None))

    def change(item: Any) -> Any:
        return move(item if isinstance(item, Tensor) else copy.copy(item)) if is_movable(item) else item

    return map_leaves(value, change, is_movable)


def choose_device(settings: Settings) -> Device:
    """From here on a run on the CPU sees no GPU, unless the process is the caller's, who may want one later."""
    gpus = count_gpus(required=settings.trainer.device == "cuda") if _asks_for_gpu(settings) else 0
    if not gpus and not trains_in_calling_process():
        os.environ.update(_NO_GPUS)
        if torch.cuda.device_count():  # The parent had started CUDA, so torch remembers the count.
            torch.cuda.device_count = lambda: 0
    return Device(gpus)


@contextlib.contextmanager
def gpus_hidden() -> Iterator[None]:
    before = {name: os.environ[name] for name in _NO_GPUS if name in os.environ}
    os.environ.update(_NO_GPUS)
    try:
        yield
    finally:
        for name in _NO_GPUS:
            os.environ.pop(name, None)
        os.environ.update(before)


def obstacle_to_forks(settings: Settings) -> str | None:
    """What this process has done, if a process forked from it could not train."""

    def attempt() -> str | None:
        if _asks_for_gpu(settings):
            if _is_due_to_fork(_start_cuda()[1]):
                return "used CUDA or called backward()"
        else:
            os.environ.update(_NO_GPUS)
        with torch.inference_mode(False):
            torch.zeros((), requires_grad=True, device=CPU).backward()  # type: ignore[no-untyped-call]
        return None

    context = contextvars.copy_context()
    context.run(isolated_timeout.set, _PROBE_SECONDS)
    try:
        return context.run(isolated, attempt)
    except ChildFailed as error:  # The supervisor meets and reports any other cause.
        if error.failure.death:  # macOS aborts some children of a process that has threads.
            return "started threads or libraries that a fork does not survive"
        return "called backward()" if _is_due_to_fork(error.failure.cause) else None


def _is_due_to_fork(cause: str) -> bool:
    return any(sign in cause for sign in _TORCH_REFUSES_THE_FORK)


def _asks_for_gpu(settings: Settings) -> bool:
    wanted, target = settings.trainer.device, settings.strategy.spec.get("_target_")
    if wanted == "cpu" or not target:
        return False
    keep_cuda_forkable()
    if not getattr(targets.locate(target, "strategy._target_"), "can_use_gpu", False):
        if wanted == "auto":
            return False
        raise ConfigError(
            f"strategy={settings.choices['strategy']} trains on CPU cores. For trainer.device=cuda, "
            "use strategy=single or prefetch on one GPU, or strategy=ddp_gpu on several."
        )
    return True


def keep_cuda_forkable() -> None:
    """Many modules ask `torch.cuda.is_available()` when they are imported, which would start the driver."""
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")


def count_gpus(*, required: bool) -> int:
    """The GPUs that the ranks can use."""
    count, obstacle = isolated(_start_cuda, may_take_long=True)
    if _is_due_to_fork(obstacle):
        raise ConfigError(
            "CUDA was started before the workers were forked, so they cannot use it. Build model and data on the "
            "CPU, and leave CUDA and backward() alone when your modules are imported."
        )
    if required and not count:
        raise ConfigError(
            f"trainer.device=cuda, but there is no GPU to use. {obstacle} Set trainer.device=cpu or auto."
        )
    return count


def _start_cuda() -> tuple[int, str]:
    try:
        if not torch.cuda.device_count():  # NVML answers this even where CUDA could not be started.
            return 0, f"torch {torch.__version__} sees none."
        torch.cuda.init()  # type: ignore[no-untyped-call]
    except RuntimeError as error:
        return 0, f"torch says: {' '.join(str(error).split())}"
    return torch.cuda.device_count(), ""


def refuse_unless_on_cpu(model: nn.Module) -> None:
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if not tensor.is_cpu:
            raise ConfigError(
                f"The model's {name} is on {tensor.device}. Build the model on the CPU and set trainer.device=cuda: "
                "each worker moves its own copy, since CUDA does not survive a fork."
            )

"""Where a rank computes. CUDA does not survive a fork, so only ranks and throwaway children may start it."""

import copy
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from exptrain.config import targets
from exptrain.config.settings import Settings
from exptrain.data.loading.nested import map_leaves
from exptrain.errors import ConfigError
from exptrain.system.process import isolated

CPU = torch.device("cpu")

_SIGNS_OF_AN_EARLIER_START = ("forked subprocess", "initialization error")


class Device:
    """The CPU, until a rank takes one of the host's `gpus`."""

    def __init__(self, gpus: int = 0) -> None:
        self.gpus, self.current, self.type = gpus, CPU, "cpu"

    def take_gpu(self, index: int) -> None:
        if index >= self.gpus:
            raise ConfigError(f"Each rank needs a GPU of its own, and this host has {self.gpus}. Start fewer here.")
        self.current, self.type = torch.device("cuda", index), "cuda"
        torch.cuda.set_device(index)
        torch.backends.cudnn.deterministic = True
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
    wanted, target = settings.trainer.device, settings.strategy.spec.get("_target_")
    if wanted == "cpu" or not target:
        return Device()
    if not getattr(targets.locate(target, "strategy._target_"), "can_use_gpu", False):
        if wanted == "auto":
            return Device()
        raise ConfigError(
            f"strategy={settings.choices['strategy']} trains on CPU cores. For trainer.device=cuda, "
            "use strategy=single or prefetch on one GPU, or strategy=ddp_gpu on several."
        )
    keep_cuda_forkable()
    return Device(count_gpus(required=wanted == "cuda"))


def keep_cuda_forkable() -> None:
    """Many modules ask `torch.cuda.is_available()` when they are imported, which would start the driver."""
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")


def count_gpus(*, required: bool) -> int:
    """The GPUs that a process forked from this one can use."""
    count, obstacle = isolated(_start_cuda, may_take_long=True)
    if any(sign in obstacle for sign in _SIGNS_OF_AN_EARLIER_START):
        raise ConfigError(
            "CUDA was started before the workers were forked, so they cannot use it. Train from the command line, "
            "or from a program that has not yet used CUDA, torch.cuda.is_available() or backward(), "
            "and build model and data on the CPU."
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

"""What `trainer.compile` comes to. No clock and no cache has a say, so a run repeats to the bit."""

import importlib
import math
import os
import shutil
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from exptrain.errors import ConfigError, suggest
from exptrain.system.operating_system import CAN_COMPILE_STEP
from exptrain.system.process import isolated, trains_in_calling_process
from exptrain.training.job import Compiling, Job
from exptrain.training.length import RunLength
from exptrain.training.prepare.trial import first_batch

HAS_RECENT_TORCH = torch.__version__ >= "2.14.0.dev"  # For Dynamo's report of side effects. torch compares as versions.

# Rough figures for two cores. On a slower machine, compiling and steps are slower alike.
_STEP_SECONDS, _OPERATION_SECONDS, _FLOPS = 250e-6, 12e-6, 120e9
_FIRST_SECONDS, _PROGRAM_SECONDS = 15, 15
_LEAST_GAIN, _LEAST_STEPS = 0.1, 2000
_LAYOUTS_TIMED, _BATCHES_COMPARED = 3, 8


class _Estimate(NamedTuple):
    """The seconds of an eager step."""

    overhead: float
    """Python, dispatch and autograd, which compiling saves."""
    arithmetic: float

    def least_steps(self, programs: int) -> float:
        """From which length of run it pays to compile so many."""
        if self.overhead < _LEAST_GAIN * sum(self):
            return math.inf
        return max((_FIRST_SECONDS + programs * _PROGRAM_SECONDS) / self.overhead, _LEAST_STEPS)


def compiler() -> str:
    return os.environ.get("CXX", "g++")


def missing_for_step() -> str | None:
    """What compiling the whole step needs, and this run lacks."""
    if not CAN_COMPILE_STEP:
        return "Linux"
    if trains_in_calling_process():
        return "forked processes"
    return None if shutil.which(compiler()) else "a C++ compiler, as g++ or in CXX"


def choose(job: Job, strategy: Any) -> tuple[Compiling, list[str]]:
    """Also returns notes. `strategy` is its class."""
    asked, samples = job.settings.trainer.compile, len(job.data.train)
    steps = job.count_batches(samples)
    sizes = [len(job.batching.span(samples, index)) for index in (0, steps - 1)]
    if not asked:
        return Compiling(), []
    if asked not in (True, "auto"):
        return of_model(str(asked))
    if job.device.gpus or not getattr(strategy, "compiles_step", False) or not job.settings.loader.collate:
        return of_model("inductor") if asked is True else (Compiling(), [])
    if asked == "auto":
        sizes = _that_pay(job, sizes, steps, _LAYOUTS_TIMED if strategy.measures_layout else 1)
    if sizes and not HAS_RECENT_TORCH:
        return Compiling(), [
            f"The step is not compiled: that needs torch 2.14 or later, and this is {torch.__version__}."
        ]
    return Compiling(batch_sizes=tuple(dict.fromkeys(sizes))), []


def of_model(backend: str) -> tuple[Compiling, list[str]]:
    """Each rank calls torch.compile on its own model, in place, so the names of its weights stay as they are."""
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # Else each rank starts a process for every core.
    dynamo = importlib.import_module("torch._dynamo")
    dynamo.config.suppress_errors = True  # What cannot be compiled runs as it is, and the rank's log says why.
    if backend not in (known := torch.compiler.list_backends(())):
        hint = suggest(backend, ["auto", *known])
        raise ConfigError(f"trainer.compile={backend}: should be auto, true, false or a backend. {hint}")
    if backend == "inductor" and not shutil.which(compiler()):
        return Compiling(), ["trainer.compile needs a C++ compiler, as g++ or in CXX. The model runs as it is."]
    return Compiling(backend), ["The first step compiles the model, which may take minutes and counts as training."]


def _that_pay(job: Job, sizes: list[int], steps_per_epoch: int, layouts: int) -> list[int]:
    """Of the sizes of a full batch and of an epoch's last, those whose steps would save more than compiling takes."""
    trainer = job.settings.trainer
    steps: float = RunLength(trainer, steps_per_epoch).steps
    if not trainer.speedups or steps < _LEAST_STEPS or not (estimate := isolated(lambda: estimate_step(job))):
        return []
    steps, phases = min(steps, (trainer.max_time or math.inf) / sum(estimate)), len(job.phase_names)
    if steps < estimate.least_steps(layouts * phases):
        return []
    return sizes if steps / steps_per_epoch * estimate.overhead > 2 * phases * _PROGRAM_SECONDS else sizes[:1]


def estimate_step(job: Job) -> _Estimate | None:
    """None if the batches differ in shape, as texts that are padded to their longest do."""
    size, reader = job.settings.trainer.batch_size, job.readers["train"]
    if not reader.stacks_samples:
        batches = job.data.train.rows.split(size)[: min(_BATCHES_COMPARED, len(job.data.train) // size)]
        if len({_shapes(reader.read(rows, epoch=-1)) for rows in batches}) > 1:
            return None
    batch, count = first_batch(job, "train")
    with _Counter() as counted:
        job.task.loss(job.model.eval(), batch, count)
    flops = 3 * counted.flops * min(size, len(job.data.train)) / count  # The backward pass takes twice as many.
    return _Estimate(_STEP_SECONDS + _OPERATION_SECONDS * counted.operations, flops / _FLOPS)


def _shapes(batch: Any) -> tuple[Any, ...]:
    if isinstance(batch, torch.Tensor):
        return tuple(batch.shape)
    parts = [value for _, value in batch.items()] if hasattr(batch, "items") else batch
    return tuple(map(_shapes, parts)) if isinstance(parts, list | tuple) else ()


class _Counter(TorchDispatchMode):
    """torch's FlopCounterMode would import Dynamo, which a run that is not compiled should not wait for."""

    operations = flops = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        self.operations += 1
        if name in ("mm", "bmm", "addmm", "baddbmm"):
            self.flops += 2 * result.numel() * args[-1].shape[-2]
        elif name == "convolution":
            self.flops += 2 * (args[0] if args[6] else result).numel() * args[1][0].numel()
        elif name == "mkldnn_rnn_layer":
            self.flops += 2 * args[0][..., 0].numel() * (args[1].numel() + args[2].numel())
        return result

"""`ddp_gpu`: the shares and steps of `ddp_cpu`, with torch's DistributedDataParallel summing the gradients."""

import datetime
import os
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from exptrain.errors import ConfigError, TrainingError
from exptrain.strategies import statistics
from exptrain.strategies.base import Feature
from exptrain.strategies.rank_step import RankStep
from exptrain.strategies.synchronous import Synchronous
from exptrain.training.job import Job
from exptrain.training.whole_batch import WholeBatchGradients
from exptrain.training.worker import Worker
from exptrain.world.base import World

# The watchdog finds and names a stuck rank; NCCL's own timeout would blame the ranks that wait for it.
_NEVER = datetime.timedelta(days=20)


class DataParallel(Synchronous):
    """One rank a GPU, over NCCL. With `trainer.device=cpu` the same runs over gloo."""

    features = frozenset({Feature.EMA, Feature.STEP_COUNTS})
    compiles_step = False
    why_unsupported = "torch's DistributedDataParallel merges one backward pass a step, of fixed weights"
    can_use_gpu = True
    needs_process_group = True

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        if job.traits.sparse_gradients or job.traits.changes_own_weights:
            raise ConfigError(
                "strategy=ddp_gpu cannot merge a model that has sparse gradients, or changes its weights in "
                "forward(). Use strategy=single trainer.device=cuda, or strategy=ddp_cpu."
            )

    def wanted_here(self, cores: int) -> int:
        return self.job.device.gpus or cores

    def share(self, world: World) -> None:
        if world.size > 1 and self.job.settings.task.whole_batch and self.job.settings.task.has_own_step:
            raise ConfigError("strategy=ddp_gpu cannot give task.step the whole batch. Use strategy=single.")
        self.notes += self.what_differs(world.size)
        gpus = self.job.device.gpus
        if gpus and world.size // world.hosts > gpus and self.job.settings.strategy.workers:
            raise ConfigError(
                f"strategy.workers={self.job.settings.strategy.workers}, but each rank needs a GPU of its own, "
                f"and this host has {gpus}. Lower it, or leave it out."
            )

    def join(self, worker: Worker) -> None:
        job, world = self.job, worker.world
        if len(set(world.all_gather(bool(job.device.gpus)))) > 1:  # NCCL and gloo would wait for each other.
            raise ConfigError("trainer.device=auto found a GPU on some hosts only. Set it to cpu, or use other hosts.")
        job.take_device(world.local_rank)
        if world.hosts == 1:  # NCCL would listen on the network.
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        group: Any = dist.new_group(backend="nccl" if job.device.gpus else "gloo", timeout=_NEVER)
        merge = _MergeThroughDDP(list(job.trainable().values()), world, group)
        # Otherwise a share takes many backward passes, and the merge adds a last one that goes through DDP.
        if isinstance(worker.gradients, WholeBatchGradients):
            worker.gradients.world = world
        elif job.settings.loader.collate and job.settings.trainer.accumulate == 1:
            worker.gradients.before_backward = merge.through_ddp
        self.worker, self.optimization = worker, job.optimization(self.steps_per_epoch)
        self.take_step = RankStep(worker, {"": self.optimization})
        self.take_step.merge, self._group = merge, group
        if world.size > 1:
            self.take_step.seeds_update, self.optimization.on_unfreezing = True, _refuse_unfreezing

    def rounds(self, step: int) -> Iterator[int]:
        """Also averages the model's statistics, where they lie. DDP itself would hand out rank 0's."""
        worker, world = self.worker, self.worker.world
        average = statistics.for_whole_model(self.job.model, self.job.traits.moving, worker.note)
        samples = worker.meter.samples
        for reached in super().rounds(step):
            whole = len(self.job.batching.span(len(self.job.data.train), (reached - 1) % self.steps_per_epoch))
            share, samples = (worker.meter.samples - samples) / whole, worker.meter.samples
            if world.size > 1:
                average.average(world, share, lambda flat: dist.all_reduce(flat, group=self._group))
            yield reached


def _refuse_unfreezing(name: str) -> None:
    raise TrainingError(f"{name} was unfrozen, and strategy=ddp_gpu merges only what trained at first. Use one GPU")


class _Weights(nn.Module):
    """What DistributedDataParallel wraps. The loss passes through it, so `task.step` gets the user's own model."""

    def __init__(self, weights: Iterable[nn.Parameter]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(weights)
        # DDP waits for one gradient before it sends any. This gives it one on a rank that has no sample.
        self.zero = nn.Parameter(self.weights[0].new_zeros(()))

    def forward(self, loss: Tensor) -> Tensor:
        return loss + self.zero


class _MergeThroughDDP:
    """Each rank makes exactly one backward pass a step through DDP, which sends gradients as they appear."""

    def __init__(self, weights: list[nn.Parameter], world: World, group: dist.ProcessGroup) -> None:
        self._weights, self._world, self._wrapped = weights, world, _Weights(weights)
        self._ddp = DistributedDataParallel(self._wrapped, process_group=group, find_unused_parameters=True)
        self._total_weight: float | None = None

    def __call__(self, weight: float) -> float:
        if self._total_weight is None:
            self.through_ddp(torch.zeros_like(self._wrapped.zero), weight).backward()  # type: ignore[no-untyped-call]
        for gradient in (tensor.grad for tensor in self._weights if tensor.grad is not None):
            gradient.mul_(self._world.size)  # DDP takes the mean over the ranks, and we need the sum.
        total, self._total_weight, self._wrapped.zero.grad = self._total_weight, None, None
        return total or 0.0

    def through_ddp(self, loss: Tensor, weight: float) -> Tensor:
        # Summed first, so that a rank waits for the others where the watchdog can tell that it does.
        total = torch.tensor([weight], dtype=torch.float64)
        self._world.sum(total)
        self._total_weight = total.item()
        return self._ddp(loss)  # type: ignore[no-any-return]

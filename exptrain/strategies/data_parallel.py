"""`ddp_gpu`: the shares and steps of `ddp_cpu`, with torch's DistributedDataParallel summing the gradients."""

import datetime
import os
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from exptrain.errors import ConfigError
from exptrain.strategies.synchronous import Synchronous
from exptrain.strategies.weighted_average import WeightedAverage, statistics_of
from exptrain.training.job import Job
from exptrain.training.step import Step
from exptrain.training.worker import Worker
from exptrain.world.base import World

# The watchdog finds and names a stuck rank; NCCL's own timeout would blame the ranks that wait for it.
_NEVER = datetime.timedelta(days=20)


class DataParallel(Synchronous):
    """One rank a GPU, over NCCL. With `trainer.device=cpu` the same runs over gloo."""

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
        if job.settings.loader.collate and job.settings.trainer.accumulate == 1:
            worker.gradients.before_backward = merge.through_ddp
        self.worker, self.optimization = worker, job.optimization(self.steps_per_epoch)
        self.take_step = Step(worker.gradients, self.optimization, merge, seeds_update=world.size > 1)
        self.statistics = (
            _AverageInGroup(statistics_of(job.model, job.traits.moving), group) if world.size > 1 else None
        )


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


class _AverageInGroup(WeightedAverage):
    """Averages the model's statistics where they lie. DDP itself would hand out rank 0's."""

    def __init__(self, tensors: Callable[[], list[Tensor]], group: dist.ProcessGroup) -> None:
        super().__init__(tensors)
        self._group = group

    def sum_over(self, world: World) -> None:
        for buffer in self._buffers:
            dist.all_reduce(buffer, group=self._group)

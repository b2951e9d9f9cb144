"""`ddp_gpu`: the shares and steps of `ddp_cpu`, with torch's DistributedDataParallel summing the gradients."""

import datetime
import os
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from exptrain.errors import ConfigError
from exptrain.strategies.replicated import ReplicatedUpdate
from exptrain.strategies.synchronous import Synchronous
from exptrain.strategies.weighted_average import Drift, statistics_of
from exptrain.training.job import Job
from exptrain.training.optim.optimization import Optimization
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
        self.worker, self.update = worker, _ReducedUpdate(job, group)
        self.optimization = self.update.join(worker, self.steps_per_epoch)
        self.statistics = _GroupDrift(job, group) if world.size > 1 else None


class _Weights(nn.Module):
    """What DistributedDataParallel wraps. The loss passes through it, so `task.step` gets the user's own model."""

    def __init__(self, weights: Iterable[nn.Parameter]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(weights)
        # DDP waits for one gradient before it sends any. This gives it one on a rank that has no sample.
        self.zero = nn.Parameter(self.weights[0].new_zeros(()))

    def forward(self, loss: Tensor) -> Tensor:
        return loss + self.zero


class _ReducedUpdate(ReplicatedUpdate):
    """Each rank makes exactly one backward pass a step through DDP, which sends gradients as they appear."""

    def __init__(self, job: Job, group: dist.ProcessGroup) -> None:
        super().__init__(job)
        self._wrapped = _Weights(self._weights)
        self._ddp = DistributedDataParallel(self._wrapped, process_group=group, find_unused_parameters=True)
        self._total_weight: float | None = None

    def join(self, worker: Worker, steps_per_epoch: int) -> Optimization:
        settings = self._job.settings
        # Otherwise a share takes many passes, and `step` adds the last.
        if settings.loader.collate and settings.trainer.accumulate == 1:
            worker.learner.before_backward = self._through_ddp
        return super().join(worker, steps_per_epoch)

    def step(self, weight: float, whole: int) -> None:
        if self._total_weight is None:
            self._through_ddp(torch.zeros_like(self._wrapped.zero), weight).backward()  # type: ignore[no-untyped-call]
        # DDP takes the mean over the ranks, but each share is scaled already.
        factor = self._world.size * self._learner.correction(self._total_weight or 0.0, whole)
        if factor != 1.0 and (gradients := [tensor.grad for tensor in self._weights if tensor.grad is not None]):
            torch._foreach_mul_(gradients, factor)
        self._optimization.step()
        self._total_weight = self._wrapped.zero.grad = None

    def _through_ddp(self, loss: Tensor, weight: float) -> Tensor:
        # Summed first, so that a rank waits for the others where the watchdog can tell that it does.
        total = torch.tensor([weight], dtype=torch.float64)
        self._world.sum(total)
        self._total_weight = total.item()
        return self._ddp(loss)  # type: ignore[no-any-return]


class _GroupDrift(Drift):
    """Averages the model's statistics where they lie. DDP itself would hand out rank 0's."""

    def __init__(self, job: Job, group: dist.ProcessGroup) -> None:
        super().__init__(statistics_of(job))
        self._group = group

    def sum_over(self, world: World) -> None:
        for buffer in self._buffers:
            dist.all_reduce(buffer, group=self._group)

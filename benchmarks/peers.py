"""What a user would run instead of exptrain. Prints one contender's samples a second.

python -m benchmarks.peers ddp mlp 60000 stock
"""

import contextlib
import ctypes
import gc
import itertools
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from benchmarks.workloads import WORKLOADS

BATCH_SIZE, WORKERS = 128, 2
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1", "MLFLOW_DISABLE_TELEMETRY": "true"}
_MOST_SAMPLES = 60_000
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


@dataclass(frozen=True)
class Work:
    name: str
    samples: int
    """How many are timed, after the warm-up."""
    loading: str
    batch_size: int = BATCH_SIZE
    workers: int = WORKERS

    @property
    def share(self) -> int:
        return self.batch_size // self.workers

    @property
    def warm_up_steps(self) -> int:
        return min(max(self.samples // self.batch_size // 8, 2), 20)

    @property
    def steps(self) -> int:
        return self.warm_up_steps + self.samples // self.batch_size

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        return WORKLOADS[self.name].model()

    def data(self) -> Dataset:
        return getattr(WORKLOADS[self.name], self.loading)(min(self.steps * self.batch_size, _MOST_SAMPLES))

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        return WORKLOADS[self.name].loss(model(batch[0]), batch[1])


class Stopwatch:
    """Counts the samples after the warm-up."""

    def __init__(self, work: Work) -> None:
        self.warm_up_steps, self.steps, self.samples = work.warm_up_steps, 0, 0

    def before_step(self, samples: int) -> None:
        if self.steps == self.warm_up_steps:
            self.samples, self.began = 0, time.perf_counter()
        self.steps, self.samples = self.steps + 1, self.samples + samples

    def rate(self) -> float:
        return self.samples / (time.perf_counter() - self.began)


def optimizer_for(model: nn.Module, **options: Any) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9, **options)


def fit(
    work: Work,
    model: nn.Module,
    epoch: Callable[[], Iterable[Any]],
    ready: Any = None,
    optimizer: Any = None,
    backward: Callable[[Tensor], None] = Tensor.backward,
) -> float:
    optimizer, stopwatch = optimizer or optimizer_for(model), Stopwatch(work)
    if ready:
        ready.wait()
    for batch in itertools.islice((batch for _ in itertools.count() for batch in epoch()), work.steps):
        stopwatch.before_step(len(batch[1]))
        optimizer.zero_grad()
        backward(work.loss(model, batch))
        optimizer.step()
    return stopwatch.rate()


def one_process(work: Work) -> float:
    return fit(work, work.model(), DataLoader(work.data(), work.batch_size, shuffle=True).__iter__)


def tuned(work: Work) -> float:
    """The expert, who also knows of channels-last, denormals and glibc's allocator."""
    torch.set_flush_denormal(True)
    for option, value in ((_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, 2**31 - 1)):
        ctypes.CDLL(None).mallopt(option, value)
    return expert(work, torch.channels_last)


def expert(work: Work, memory_format: torch.memory_format = torch.contiguous_format) -> float:
    """One process on all cores, with no DataLoader and a fused optimizer."""
    tensors, model = work.data().tensors, work.model().to(memory_format=memory_format)

    def epoch() -> Iterator[list[Tensor]]:
        for rows in torch.randperm(len(tensors[0])).split(work.batch_size):
            yield [tensor.index_select(0, rows) for tensor in tensors]

    return fit(work, model, epoch, optimizer=optimizer_for(model, fused=True))


def ddp(work: Work) -> float:
    with tempfile.TemporaryDirectory() as folder:
        return _on_all_workers(_ddp_rank, work, f"file://{folder}/meet")


def accelerate(work: Work) -> float:
    with tempfile.TemporaryDirectory() as folder:
        return _on_all_workers(_accelerate_rank, work, f"file://{folder}/meet")


def hogwild(work: Work) -> float:
    torch.set_num_threads(1)  # A pool of threads would not survive the fork.
    return _on_all_workers(_hogwild_rank, work, work.model().share_memory())


def no_overhead(work: Work) -> float:
    """Independent processes on batches that lie ready: no loading, no merging, no logging."""
    return _on_all_workers(_independent_rank, work, None)


def lightning(work: Work) -> float:
    """DDP with MLflow. Its store is in the working directory."""
    import lightning.pytorch as pl

    torch.set_num_threads(1)  # As Lightning's `ddp` does for each of two ranks on two cores.
    rates = torch.zeros(work.workers).share_memory_()

    class Module(pl.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model, self.stopwatch = work.model(), Stopwatch(work)

        def training_step(self, batch: Any) -> Tensor:
            self.stopwatch.before_step(len(batch[1]))
            self.log("loss", loss := work.loss(self.model, batch))
            return loss

        def on_train_epoch_end(self) -> None:
            rates[self.global_rank] = self.stopwatch.rate()

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return optimizer_for(self.model)

    logger = pl.loggers.MLFlowLogger(tracking_uri=f"sqlite:///{Path.cwd()}/lightning.db", artifact_location="artifacts")
    quiet = dict.fromkeys(("enable_progress_bar", "enable_checkpointing", "enable_model_summary"), False)
    trainer = pl.Trainer(
        accelerator="cpu", devices=work.workers, strategy="ddp_fork", max_steps=work.steps, logger=logger, **quiet
    )
    trainer.fit(Module(), DataLoader(work.data(), work.share, shuffle=True))
    return float(rates.sum())


def _shard(work: Work, rank: int) -> Callable[[], Iterator[Any]]:
    data = work.data()
    return DataLoader(data, work.share, sampler=DistributedSampler(data, work.workers, rank)).__iter__


def _ddp_rank(rank: int, work: Work, meeting: str, ready: Any) -> float:
    dist.init_process_group("gloo", meeting, rank=rank, world_size=work.workers)
    return fit(work, nn.parallel.DistributedDataParallel(work.model()), _shard(work, rank), ready)


def _accelerate_rank(rank: int, work: Work, meeting: str, ready: Any) -> float:
    from accelerate import Accelerator

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), OMP_NUM_THREADS="1")
    os.environ.update(WORLD_SIZE=str(work.workers), LOCAL_WORLD_SIZE=str(work.workers))
    dist.init_process_group("gloo", meeting, rank=rank, world_size=work.workers)
    accelerator, model = Accelerator(cpu=True), work.model()
    loader = DataLoader(work.data(), work.share, shuffle=True)
    model, optimizer, loader = accelerator.prepare(model, optimizer_for(model), loader)
    if not isinstance(model, nn.parallel.DistributedDataParallel):
        raise RuntimeError("Accelerate's ranks would train apart.")
    return fit(work, model, loader.__iter__, ready, optimizer, accelerator.backward)


def _hogwild_rank(rank: int, work: Work, model: nn.Module, ready: Any) -> float:
    return fit(work, model, _shard(work, rank), ready)


def _independent_rank(rank: int, work: Work, _: None, ready: Any) -> float:
    inputs, labels = (tensor[rank :: work.workers].clone().split(work.share) for tensor in work.data().tensors)
    return fit(work, work.model(), lambda: zip(inputs, labels, strict=True), ready)


def _on_all_workers(rank_main: Callable[..., float], work: Work, shared: Any) -> float:
    rates, ready = (
        torch.zeros(work.workers).share_memory_(),
        torch.multiprocessing.get_context("fork").Barrier(work.workers),
    )
    torch.multiprocessing.start_processes(
        _enter, (rates, rank_main, work, shared, ready), work.workers, start_method="fork"
    )
    return float(rates.sum())


def _enter(rank: int, rates: Tensor, rank_main: Callable[..., float], *arguments: Any) -> None:
    torch.set_num_threads(1)
    rates[rank] = rank_main(rank, *arguments)
    arguments[-1].wait()  # Leaving would cut the other rank's connection.


PEERS = {peer.__name__: peer for peer in (one_process, expert, tuned, ddp, accelerate, hogwild, no_overhead, lightning)}


def run_quietly(name: str, work: Work, scratch: Path) -> float:
    """For a process that was forked after the imports, and is thrown away."""
    gc.freeze()  # Or collections would go through what other peers import.
    with contextlib.chdir(scratch), Path("peers.log").open("a") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
        return PEERS[name](work)


if __name__ == "__main__":
    os.environ.update(ON_LOOPBACK)
    name, model_name, samples, loading = sys.argv[1:]
    print(PEERS[name](Work(model_name, int(samples), loading)))

"""What a user would run instead of exptrain. Prints one contender's samples a second.

python -m benchmarks.peers ddp mlp 60000 stock
"""

import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from benchmarks import workloads

BATCH_SIZE, WORKERS, WARM_UP_STEPS = 128, 2, 20
SHARE = BATCH_SIZE // WORKERS


@dataclass(frozen=True)
class Work:
    model_name: str
    samples: int
    loading: str

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        return getattr(workloads, self.model_name)()

    def data(self) -> Dataset:
        return (workloads.Stock if self.loading == "stock" else workloads.preloaded)(self.samples)


class Stopwatch:
    """Counts the samples after the warm-up."""

    def __init__(self) -> None:
        self.steps = self.samples = 0

    def before_step(self, samples: int) -> None:
        if self.steps == WARM_UP_STEPS:
            self.samples, self.began = 0, time.perf_counter()
        self.steps, self.samples = self.steps + 1, self.samples + samples

    def rate(self) -> float:
        return self.samples / (time.perf_counter() - self.began)


def optimizer_for(model: nn.Module, **options: Any) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9, **options)


def fit(model: nn.Module, batches: Iterable[tuple[Tensor, Tensor]], ready: Any = None, **options: Any) -> float:
    optimizer, stopwatch = optimizer_for(model, **options), Stopwatch()
    if ready:
        ready.wait()
    for inputs, labels in batches:
        stopwatch.before_step(len(labels))
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    return stopwatch.rate()


def one_process(work: Work) -> float:
    return fit(work.model(), DataLoader(work.data(), BATCH_SIZE, shuffle=True))


def expert(work: Work) -> float:
    """One process on all cores, with no DataLoader and a fused optimizer."""
    tensors = work.data().tensors
    shuffled = torch.randperm(work.samples).split(BATCH_SIZE)
    return fit(work.model(), ([t.index_select(0, rows) for t in tensors] for rows in shuffled), fused=True)


def ddp(work: Work) -> float:
    with tempfile.TemporaryDirectory() as folder:
        return _on_all_workers(_ddp_rank, work, f"file://{folder}/meet")


def hogwild(work: Work) -> float:
    return _on_all_workers(_hogwild_rank, work, work.model().share_memory())


def no_overhead(work: Work) -> float:
    """Independent processes on batches that lie ready: no loading, no merging, no logging."""
    return _on_all_workers(_independent_rank, work, None)


def lightning(work: Work) -> float | None:
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model, self.stopwatch = work.model(), Stopwatch()

        def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
            self.stopwatch.before_step(WORKERS * len(batch[1]))
            loss = nn.functional.cross_entropy(self.model(batch[0]), batch[1])
            self.log("loss", loss)
            return loss

        def on_train_epoch_end(self) -> None:
            self.rate = self.stopwatch.rate()

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return optimizer_for(self.model)

    with tempfile.TemporaryDirectory() as folder:
        logger = pl.loggers.MLFlowLogger(tracking_uri=f"sqlite:///{folder}/mlflow.db", artifact_location=folder)
        quiet = dict.fromkeys(("enable_progress_bar", "enable_checkpointing", "enable_model_summary"), False)
        trainer = pl.Trainer(accelerator="cpu", devices=WORKERS, strategy="ddp", max_epochs=1, logger=logger, **quiet)
        trainer.fit(module := Module(), DataLoader(work.data(), SHARE, shuffle=True))
    return module.rate if trainer.is_global_zero else None


def _shard(work: Work, rank: int) -> DataLoader:
    data = work.data()
    return DataLoader(data, SHARE, sampler=DistributedSampler(data, WORKERS, rank))


def _ddp_rank(rank: int, work: Work, meeting: str, ready: Any) -> float:
    dist.init_process_group("gloo", meeting, rank=rank, world_size=WORKERS)
    rate = fit(nn.parallel.DistributedDataParallel(work.model()), _shard(work, rank), ready)
    dist.destroy_process_group()
    return rate


def _hogwild_rank(rank: int, work: Work, model: nn.Module, ready: Any) -> float:
    return fit(model, _shard(work, rank), ready)


def _independent_rank(rank: int, work: Work, _: None, ready: Any) -> float:
    inputs, labels = (tensor[rank::WORKERS].clone().split(SHARE) for tensor in work.data().tensors)
    return fit(work.model(), zip(inputs, labels, strict=True), ready)


def _on_all_workers(rank_main: Callable[..., float], work: Work, shared: Any) -> float:
    rates, ready = torch.zeros(WORKERS).share_memory_(), torch.multiprocessing.get_context("spawn").Barrier(WORKERS)
    torch.multiprocessing.spawn(_enter, (rates, rank_main, work, shared, ready), WORKERS)
    return float(rates.sum())


def _enter(rank: int, rates: Tensor, rank_main: Callable[..., float], *arguments: Any) -> None:
    torch.set_num_threads(1)
    rates[rank] = rank_main(rank, *arguments)


PEERS = {peer.__name__: peer for peer in (one_process, expert, ddp, hogwild, no_overhead, lightning)}

if __name__ == "__main__":
    os.environ.update(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1", MLFLOW_DISABLE_TELEMETRY="true")
    name, model_name, samples, loading = sys.argv[1:]
    if rate := PEERS[name](Work(model_name, int(samples), loading)):
        print(rate)

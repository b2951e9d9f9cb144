"""Validation and testing, shared out over the ranks. Each sample counts exactly once."""

import functools
from collections.abc import Iterable

import torch
from torch import Tensor

from exptrain.tasks.base import Tally, add_tallies
from exptrain.tasks.own_metrics import Observations
from exptrain.training.worker import Worker


def evaluate(worker: Worker, part: str) -> dict[str, float] | None:
    """The part's metrics, the same on every rank, or None if the run was told to stop meanwhile.

    Ranks take whole batches in turn, so the batches are those that one process would see.
    """
    job, world = worker.job, worker.world
    rows, size = getattr(job.data, part).rows, job.batch_size_of(part)
    if not len(rows):
        return {}
    mine = (rows[start : start + size] for start in range(world.rank * size, len(rows), world.size * size))
    observations = Observations() if job.own_metrics else None
    tallies = world.all_gather(measure(worker, part, mine, observations))
    if None in tallies:
        return None
    metrics = job.task.metrics(functools.reduce(add_tallies, filter(None, tallies)))
    if observations:
        of_ranks = world.gather(observations)
        metrics |= world.broadcast(job.own_metrics.values(of_ranks) if worker.leads else {})
    return metrics


@torch.no_grad()
def measure(
    worker: Worker, part: str, requests: Iterable[Tensor], observations: Observations | None = None
) -> Tally | None:
    """This rank's own tally of some batches, or None if the run was told to stop."""
    job = worker.job
    tally: Tally = {}
    job.model.eval()
    for batch in worker.feed.batches(part, 0, requests):
        row = int(batch.rows[0])
        observer = functools.partial(job.own_metrics.observe, observations, row) if observations else None
        for content, count in batch.seeded_micro_batches(job.settings.seed, part, row):
            if worker.stop.signal:
                return None
            with job.autocast():
                tally = add_tallies(tally, job.task.measure(job.model, content, count, observer))
            worker.world.pulse.beat()
    job.model.train()
    return tally

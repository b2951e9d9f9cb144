"""Validation and testing, shared out over the ranks. Each sample counts exactly once."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from exptrain.tasks.base import Observer, Tally, add_tallies
from exptrain.tasks.own_metrics import Observations
from exptrain.training.feed import Batch
from exptrain.training.sketches import Sketches, sketch_of
from exptrain.training.speedups.autobatch import passes as autobatch
from exptrain.training.worker import Worker


def evaluate(
    worker: Worker, part: str, *, ranks: int | None = None, on_each_rank: bool = False
) -> dict[str, float] | None:
    """The part's metrics, the same on every rank, or None if the run was told to stop meanwhile.

    The first `ranks` ranks take whole batches in turn, so the batches are those that one process would see.
    With `on_each_rank` every rank takes them all, for a model that changes as it is evaluated.
    """
    job, world = worker.job, worker.world
    rows, size = getattr(job.data, part).rows, job.batch_size_of(part)
    if not len(rows):
        return {}
    ranks = 1 if on_each_rank else ranks or world.size
    places = range(-(-len(rows) // size))[0 if on_each_rank else world.rank :: ranks]
    mine = (rows[place * size : (place + 1) * size] for place in places if world.rank < ranks or on_each_rank)
    observations = Observations() if job.own_metrics else None
    is_last_part = part == "test" or not job.data.test
    sketches = Sketches() if is_last_part else None
    tallies = world.all_gather(measure(worker, part, mine, observations, places, sketches))
    if None in tallies:
        return None
    # Added in the batches' order, so that the rounding does not depend on the number of ranks.
    in_order = itertools.chain.from_iterable(itertools.zip_longest(*filter(None, tallies[:ranks])))
    metrics = job.task.metrics(total := functools.reduce(add_tallies, filter(None, in_order)))
    if worker.leads and not (worker.baselines or job.whole_data.baselines) and is_last_part:
        worker.baselines.update(job.task.baselines(total))
    if sketches:
        worker.found.sketch = sketch_of(world.gather(sketches)[:ranks], job.data, part, total)
    if observations:
        of_ranks = world.gather(observations)[:ranks]
        own, worker.found.many_values = job.own_metrics.values_and_files(of_ranks) if worker.leads else ({}, {})
        metrics |= world.broadcast(own)
    return metrics


@torch.no_grad()
def measure(
    worker: Worker,
    part: str,
    requests: Iterable[Tensor],
    observations: Observations | None = None,
    places: range | None = None,
    sketches: Sketches | None = None,
) -> list[Tally] | None:
    """A tally for each batch, or None if the run was told to stop. `places` number the batches in their pass."""
    job, tallies = worker.job, list[Tally]()
    with in_evaluation_mode(job.model):
        for number, batch in enumerate(worker.feed.batches(part, 0, requests)):
            job.task.position = job.task.position._replace(index=places[number] if places else number)
            row = int(batch.rows[0])
            observer = functools.partial(job.own_metrics.observe, observations, row) if observations else None
            tallies.append({})
            for offset, tally in _tallies_of(worker, batch, part, observer):
                if worker.stop.signal:
                    return None
                tallies[-1] = add_tallies(tallies[-1], tally)
                if sketches:
                    sketches.add(job.data, part, tally, batch.rows, offset)
                worker.world.pulse.beat()
    return tallies


def _tallies_of(worker: Worker, batch: Batch, part: str, observer: Observer | None) -> Iterator[tuple[int, Tally]]:
    """Each with the place in the batch of its first sample."""
    job, offset = worker.job, 0
    if worker.autobatcher:
        samples = autobatch.samples_of(batch, worker.feed, part, job.settings.seed, part)
        yield from enumerate(autobatch.measure(worker.autobatcher, job.task, job.model, samples, observer))
        return
    for content, count in batch.seeded_micro_batches(job.settings.seed, part, int(batch.rows[0])):
        with job.autocast():
            tally = job.task.measure(job.model, content, count, observer)
        yield offset, tally
        offset += count


@contextlib.contextmanager
def in_evaluation_mode(model: nn.Module) -> Iterator[None]:
    """A layer that was in evaluation mode before, as a hook may have left it, is so afterwards too."""
    resting = [module for module in model.modules() if not module.training]
    model.eval()
    yield
    model.train()
    for module in resting:
        module.training = False

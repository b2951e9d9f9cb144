"""The best model's test metrics on each client's rows, and the client that it serves worst."""

import functools
import math

from torch import Tensor

from exptrain.storage.events import Metrics, Standing
from exptrain.strategies.partition import Client
from exptrain.tasks.base import add_tallies
from exptrain.tasks.own_metrics import Observations
from exptrain.training.evaluation import measure
from exptrain.training.job import Job
from exptrain.training.worker import Worker

ByClient = dict[str, dict[str, float]]


def report_client_tests(worker: Worker, clients: list[Client]) -> bool:
    """All ranks call it together. Returns False if the run was told to stop meanwhile."""
    world, tested = worker.world, [client for client in clients if len(client.test)]
    if len(tested) < 2:  # A lone one, such as the file `test.csv`, is just the test part.
        return True
    mine = {client.name: _metrics(worker, client.test) for client in tested[world.rank :: world.size]}
    found = {name: one for some in world.all_gather(mine) for name, one in some.items() if one}
    if len(found) < len(tested):
        return False
    metrics: ByClient = {client.name: found[client.name][0] for client in tested}
    if failed := [client.name for client in tested if found[client.name][1]]:
        error = found[failed[0]][1]
        worker.note(f"task.metrics failed on {len(failed):,} of the clients' test rows, first on {failed[0]}: {error}")

    worst, position = _worst(metrics, worker.job), worker.job.task.position
    logged = {f"worst_client/test_{metric}": value for metric, value in metrics[worst].items()}
    logged |= {f"client_test_{m}/{name}": value for name, own in metrics.items() for m, value in own.items()}
    worker.report(Metrics(position.step, position.epoch, logged))
    summary = {
        client.name: {
            "samples": {"train": len(client.train), "val": len(client.val), "test": len(client.test)},
            "test": metrics.get(client.name, {}),
        }
        for client in clients
    }
    worker.report(Standing({"clients": summary, "worst_client": worst}))
    return True


def _metrics(worker: Worker, rows: Tensor) -> tuple[dict[str, float], str | None] | None:
    """With the error of `task.metrics`, if any. An AUC is not defined on a client with one class."""
    job = worker.job
    observations = Observations() if job.own_metrics else None
    if (tallies := measure(worker, "test", rows.split(job.batch_size_of("test")), observations)) is None:
        return None
    metrics = job.task.metrics(functools.reduce(add_tallies, tallies))
    try:
        return metrics | (job.own_metrics.values([observations]) if observations else {}), None
    except Exception as error:
        return metrics, f"{type(error).__name__}: {error}"


def _worst(metrics: ByClient, job: Job) -> str:
    """By the metric that picks the best model, or by the loss if no client has that."""
    monitored = job.settings.trainer.monitor.removeprefix("val/")
    values = {name: own[monitored] for name, own in metrics.items() if not math.isnan(own.get(monitored, math.nan))}
    if not values:
        return max(metrics, key=lambda name: metrics[name]["loss"])
    return (max if job.traits.mode == "min" else min)(values, key=values.__getitem__)

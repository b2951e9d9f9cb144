"""`fedavg`: clients train on their own data for some epochs, and are averaged by their samples."""

import copy
import functools
import heapq
from collections.abc import Iterator
from typing import Annotated, Any

import torch
from pydantic import Field

from exptrain import seeds
from exptrain.config.settings import Count, Positive
from exptrain.errors import ConfigError
from exptrain.storage.events import File
from exptrain.strategies.averaging import Averaging
from exptrain.strategies.local_training import LocalTraining
from exptrain.strategies.partition import Partition, make_clients
from exptrain.tasks.base import add_tallies
from exptrain.training.evaluation import measure
from exptrain.training.job import Job
from exptrain.training.optim.schedule import Hyperparameters
from exptrain.training.progress import crossed
from exptrain.training.weights import as_file, snapshot
from exptrain.training.worker import Worker
from exptrain.world.base import World

_USUAL_ALPHA, _USUAL_CLASSES = 0.5, 2


class FedAvg(Averaging):
    precise = True

    def __init__(
        self,
        job: Job,
        clients: Count | None = None,
        partition: Partition | None = None,
        alpha: Positive | None = None,
        local_epochs: Count = 1,
        fraction: Annotated[float, Field(gt=0, le=1)] = 1.0,
        keep_clients: bool = False,
        classes_per_client: Count | None = None,
    ) -> None:
        super().__init__(job)
        groups = job.data.groups
        self._partition = partition or ("group" if groups and clients in (None, len(groups.names)) else "iid")
        self._count, self._alpha, self._local_epochs = clients, alpha or _USUAL_ALPHA, local_epochs
        self._fraction, self._keep_clients = fraction, keep_clients
        self._classes = classes_per_client or _USUAL_CLASSES
        if self._partition == "group":
            if not groups:
                raise ConfigError("strategy.partition=group needs data with groups, such as a list in data.train.")
            if clients not in (None, len(groups.names)):
                raise ConfigError(
                    f"strategy.clients={clients}, but strategy.partition=group gives {len(groups.names)}."
                )
            self._count = len(groups.names)
        elif clients and clients > len(job.data.train):
            raise ConfigError(f"strategy.clients={clients} is more than the {len(job.data.train)} training samples.")
        if alpha and not self._partition.startswith("dirichlet"):
            raise ConfigError("strategy.alpha applies only to strategy.partition=dirichlet and dirichlet_capped.")
        if classes_per_client and self._partition != "classes":
            raise ConfigError("strategy.classes_per_client applies only to strategy.partition=classes.")

    def processes(self, workers: int, *, asked: bool) -> int:
        if self._count is None:
            return min(super().processes(workers, asked=asked), len(self.job.data.train))
        return min(workers, self._drawn_of(self._count))

    def micro_batches_of(self, whole: int, ranks: int) -> set[int]:
        """Full batches only, since each client's last one has a size of its own."""
        is_full = whole == len(self.job.batching.span(len(self.job.data.train), 0))
        return super().micro_batches_of(whole, ranks) if is_full else set()

    def share(self, world: World) -> None:
        job, self._count = self.job, self._count or world.size
        clients = make_clients(
            job.data, self._partition, self._count, self._alpha, job.settings.split.seed, self._classes
        )
        self._clients = [client for client in clients if len(client.train)]
        if empty := len(clients) - len(self._clients):
            self.notes.append(f"{empty} of the {len(clients)} clients got no training sample, and take no part.")
        for client in self._clients:
            job.sampler.check(client.train, f"client {client.name}")
        sizes = [len(client.train) for client in self._clients]
        if min(sizes) < job.traits.least_batch:
            raise ConfigError("A client has one sample, and the model's BatchNorm needs 2. Lower strategy.clients.")
        self.notes.append(f"{len(sizes)} clients ({self._partition}) of {min(sizes):,} to {max(sizes):,} samples.")
        self.steps_per_epoch = sum(map(job.count_batches, sizes))

    def join(self, worker: Worker) -> None:
        super().join(worker)
        self._losses: dict[str, float] = {}

    def rounds(self, step: int) -> Iterator[int]:
        worker, schedule, last = self.worker, self.optimization.schedule, self.job.settings.trainer.epochs
        for first in range(step // self.steps_per_epoch, last, self._local_epochs):
            epochs = range(first, min(first + self._local_epochs, last))
            rates = schedule.record(range(step, epochs.stop * self.steps_per_epoch))
            drawn, before = self._draw(first), copy.copy(worker.meter)
            samples = sum(len(self._clients[number].train) for number in drawn)
            is_whole = True
            for number in self._clients_of_this_rank(drawn):
                is_whole = is_whole and self._take_turn(number, epochs, rates)
                self.end_turn(len(self._clients[number].train) / samples)
            if worker.world.any(not is_whole):
                # A round may last hours, so a run that is told to stop goes back to the last average.
                worker.meter.forget_samples_since(before)
                yield step
                return
            schedule.apply(rates[-1])
            self.merge()
            step = epochs.stop * self.steps_per_epoch
            yield step

    def metrics(self) -> dict[str, float]:
        ranks, self._losses = self.worker.world.gather(self._losses), {}
        return dict(sorted(item for losses in ranks for item in losses.items()))

    def state(self) -> dict[str, Any]:
        return {"fixed": {"clients": self._count}}

    def load(self, state: dict[str, Any]) -> None:
        """A client's optimizer starts afresh each round, so there is nothing to restore."""

    def _take_turn(self, number: int, epochs: range, rates: list[Hyperparameters]) -> bool:
        """Trains one client. Returns False if the run was told to stop first."""
        job, worker, client = self.job, self.worker, self._clients[number]
        training = LocalTraining(worker, self.optimization.fresh(), number, rates, epochs.start * self.steps_per_epoch)
        count, loss, weight = job.count_batches(len(client.train)), worker.meter.loss, worker.meter.weight
        for epoch in epochs:
            order = job.sampler.order(client.train, seeds.generator("order", job.settings.seed, epoch, number))
            # Whatever its size, a client goes through the epoch's whole stretch of the schedule.
            steps = [epoch * self.steps_per_epoch + index * self.steps_per_epoch // count for index in range(count)]
            if not training.epoch(epoch, order, steps):
                return False
        if worker.meter.weight > weight:
            self._losses[f"client_loss/{client.name}"] = (worker.meter.loss - loss) / (worker.meter.weight - weight)
        if len(client.val) and self._is_validated(epochs):
            if (tallies := measure(worker, "val", client.val.split(job.batch_size_of("val")))) is None:
                return False
            self._losses[f"client_val_loss/{client.name}"] = job.task.metrics(functools.reduce(add_tallies, tallies))[
                "loss"
            ]
        if self._keep_clients:
            worker.send(File(f"clients/{client.name}.pt", as_file(snapshot(job.model))))
        return True

    def _is_validated(self, epochs: range) -> bool:
        trainer = self.job.settings.trainer
        return epochs.stop == trainer.epochs or crossed(epochs.start, epochs.stop, trainer.validate_every_epochs)

    def _drawn_of(self, clients: int) -> int:
        return max(round(self._fraction * clients), 1)

    def _draw(self, epoch: int) -> list[int]:
        order = torch.randperm(len(self._clients), generator=seeds.generator("clients", self.job.settings.seed, epoch))
        return sorted(order[: self._drawn_of(len(self._clients))].tolist())

    def _clients_of_this_rank(self, drawn: list[int]) -> list[int]:
        """Largest first, each to the rank with the least work so far."""
        loads, ours = [(0, rank) for rank in range(self.worker.world.size)], []
        for number in sorted(drawn, key=lambda number: -len(self._clients[number].train)):
            load, rank = loads[0]
            heapq.heapreplace(loads, (load + len(self._clients[number].train), rank))
            if rank == self.worker.world.rank:
                ours.append(number)
        return ours

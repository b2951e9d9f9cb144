"""`fedavg`: clients train on their own data for some epochs, and are averaged by their samples."""

import copy
import functools
from collections.abc import Iterator
from typing import Annotated, Any

import torch
from pydantic import Field

from exptrain import seeds
from exptrain.config.settings import Count, Positive
from exptrain.errors import ConfigError
from exptrain.storage.events import File
from exptrain.strategies.averaging import Averaging
from exptrain.strategies.balance import spread
from exptrain.strategies.client_tests import report_client_tests
from exptrain.strategies.local_training import LocalTraining, Proximal
from exptrain.strategies.partition import Partition, make_clients
from exptrain.strategies.server_optimizer import ServerOptimizer, try_server_optimizer
from exptrain.tasks.base import add_tallies
from exptrain.training.evaluation import measure
from exptrain.training.job import Job
from exptrain.training.optim.optimization import Optimization
from exptrain.training.optim.schedule import Hyperparameters
from exptrain.training.progress import crossed
from exptrain.training.weights import as_file, snapshot
from exptrain.training.worker import Worker
from exptrain.world.base import World

_USUAL_ALPHA, _USUAL_CLASSES = 0.5, 2


class FedAvg(Averaging):
    precise = True
    unbuilt_arguments = ("server_optimizer",)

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
        proximal: Annotated[float, Field(ge=0, allow_inf_nan=False, strict=True)] | None = None,
        server_optimizer: Any = None,
    ) -> None:
        super().__init__(job)
        groups = job.data.groups
        self._partition = partition or ("group" if groups and clients in (None, len(groups.names)) else "iid")
        self._count, self._alpha, self._local_epochs = clients, alpha or _USUAL_ALPHA, local_epochs
        self._fraction, self._keep_clients = fraction, keep_clients
        self._classes = classes_per_client or _USUAL_CLASSES
        self._proximal, self._server_spec = proximal, server_optimizer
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
        if proximal and str(job.settings.optimizer.get("_target_")).endswith(".SparseAdam"):
            raise ConfigError("strategy.proximal makes every gradient dense, which SparseAdam refuses. Use Adam.")
        if server_optimizer is not None:
            try_server_optimizer(server_optimizer, job.trainable().values())

    def memory(self, ranks: int) -> int:
        """A server optimizer has gradients, and up to two moments."""
        return super().memory(ranks) + ranks * 3 * self.job.weight_bytes * bool(self._server_spec)

    def checkpoint_bytes(self, ranks: int) -> int:
        return 2 * self.job.weight_bytes * bool(self._server_spec)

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
        self._all_clients, self._clients = clients, [client for client in clients if len(client.train)]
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
        self._anchors = dict[torch.Tensor, torch.Tensor](
            zip(self.job.trainable().values(), self.weights.anchor, strict=True)
        )
        self._server = ServerOptimizer(self._server_spec, self.weights) if self._server_spec else None

    def rounds(self, step: int) -> Iterator[int]:
        worker, schedule, last = self.worker, self.optimization.schedule, self.job.settings.trainer.epochs
        for first in range(step // self.steps_per_epoch, last, self._local_epochs):
            epochs = range(first, min(first + self._local_epochs, last))
            rates = schedule.record(range(step, epochs.stop * self.steps_per_epoch))
            sizes = {number: len(self._clients[number].train) for number in self._draw(first)}
            samples, before, is_whole = sum(sizes.values()), copy.copy(worker.meter), True
            for number in spread(sizes, worker.world.size)[worker.world.rank]:
                is_whole = is_whole and self._take_turn(number, epochs, rates)
                self.end_turn(sizes[number] / samples)
            if worker.world.any(not is_whole):
                # A round may last hours, so a run that is told to stop goes back to the last average.
                worker.meter.forget_samples_since(before)
                yield step
                return
            schedule.apply(rates[-1])
            if self._server:  # If it draws, it must draw the same on all ranks.
                seeds.seed_everything(seeds.derive("layers", self.job.settings.seed, "server", first))
            self.merge()
            step = epochs.stop * self.steps_per_epoch
            yield step

    def move_weights(self) -> None:
        if self._server:
            self._server.step()
        else:
            super().move_weights()

    def run_evaluation(self, part: str) -> dict[str, float] | None:
        metrics = super().run_evaluation(part)
        is_stopped = part == "test" and metrics and not report_client_tests(self.worker, self._all_clients)
        return None if is_stopped else metrics

    def metrics(self) -> dict[str, float]:
        ranks, self._losses = self.worker.world.gather(self._losses), {}
        return dict(sorted(item for losses in ranks for item in losses.items()))

    def state(self) -> dict[str, Any]:
        of_server = {"server": self._server.state()} if self._server else {}
        return {"fixed": {"clients": self._count}} | of_server

    def load(self, state: dict[str, Any]) -> None:
        """A client's optimizer starts afresh each round, so only the server's is restored."""
        if self._server:
            self._server.load(state["server"])

    def _client_optimization(self) -> Optimization:
        if self._proximal:
            return Proximal(self.optimization, self._anchors, self._proximal)
        return self.optimization.fresh()

    def _take_turn(self, number: int, epochs: range, rates: list[Hyperparameters]) -> bool:
        """Trains one client. Returns False if the run was told to stop first."""
        job, worker, client = self.job, self.worker, self._clients[number]
        training = LocalTraining(
            worker, self._client_optimization(), number, rates, epochs.start * self.steps_per_epoch
        )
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
            metrics = job.task.metrics(functools.reduce(add_tallies, tallies))
            self._losses[f"client_val_loss/{client.name}"] = metrics["loss"]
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

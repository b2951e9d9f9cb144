"""A strategy from outside the package: workers train apart, and every few steps average with one random neighbour."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.utils import parameters_to_vector

from exptrain import seeds
from exptrain.strategies.base import Strategy
from exptrain.training.job import Job
from exptrain.world.base import World
from exptrain.world.memory import shared_zeros


class Gossip(Strategy):
    crosses_hosts = False  # The copies are in one host's memory.

    def __init__(self, job: Job, local_steps: int) -> None:
        super().__init__(job)
        self.local_steps = local_steps
        self.tensors = [t for t in job.model.state_dict(keep_vars=True).values() if t.is_floating_point()]

    def share(self, world: World) -> None:
        size = sum(tensor.numel() for tensor in self.tensors)
        self.copies = shared_zeros(world.size, size, dtype=self.tensors[0].dtype)

    def rounds(self, step: int) -> Iterator[int]:
        worker, world = self.worker, self.worker.world
        for epoch, _ in self.epochs_from(step):
            order, stretch = worker.feed.order(epoch), self.local_steps * world.size
            for start in range(0, self.steps_per_epoch, stretch):
                mine = range(start + world.rank, min(start + stretch, self.steps_per_epoch), world.size)
                batches = worker.training_batches(epoch, [self.job.batch_rows(order, index) for index in mine])
                for index, batch in zip(mine, batches, strict=True):
                    self.take_step([batch], whole=len(batch.rows), step=step + index)
                self.average(self.our_pair(step + start))
            # The loop validates and saves one model, so all must agree before they yield.
            self.average(list(range(world.size)))
            step += self.steps_per_epoch
            yield step

    def our_pair(self, step: int) -> list[int]:
        world, generator = self.worker.world, seeds.generator("gossip", self.job.settings.seed, step)
        pairs = torch.randperm(world.size, generator=generator).split(2)
        return next(pair.tolist() for pair in pairs if world.rank in pair)

    @torch.no_grad()
    def average(self, ranks: list[int]) -> None:
        world = self.worker.world
        self.copies[world.rank] = parameters_to_vector(tensor.contiguous() for tensor in self.tensors)
        world.barrier()
        means = self.copies[ranks].mean(0).split([tensor.numel() for tensor in self.tensors])
        for tensor, mean in zip(self.tensors, means, strict=True):
            tensor.copy_(mean.view(tensor.shape))
        world.barrier()

    def state(self) -> dict[str, Any]:
        return {"optimizers": self.worker.world.gather(self.optimization.state())}

    def load(self, state: dict[str, Any]) -> None:
        self.optimization.load(state["optimizers"][self.worker.world.rank % len(state["optimizers"])])

"""All that one rank has to work with."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from exptrain.system.flags import StopFlag
from exptrain.training.feed import Batch, Feed
from exptrain.training.job import Job
from exptrain.training.learner import Learner
from exptrain.training.meter import Meter
from exptrain.world.base import World


@dataclass(frozen=True)
class Worker:
    job: Job
    world: World
    feed: Feed
    learner: Learner
    meter: Meter
    stop: StopFlag
    send: Callable[[Any], None]
    """Sends an event to the runner."""
    unsent: Callable[[], list[Any]] = list
    """On a host without the folder: takes the events that wait for rank 0 to send them."""

    @classmethod
    def of(cls, job: Job, world: World, feed: Feed, stop: StopFlag, send: Callable[[Any], None]) -> "Worker":
        meter = Meter()
        return cls(job, world, feed, Learner(job, meter, world.pulse), meter, stop, send)

    @property
    def leads(self) -> bool:
        return self.world.rank == 0

    def report(self, event: Any) -> None:
        """Sends an event that every rank knows of, once."""
        if self.leads:
            self.send(event)

    def training_batches(self, epoch: int, requests: Iterable[Tensor]) -> Iterator[Batch]:
        return self.feed.batches("train", epoch, requests, self.meter)

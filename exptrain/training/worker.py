"""All that one rank has to work with."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from exptrain.storage.events import Note
from exptrain.system.flags import StopFlag
from exptrain.tasks.base import Baselines
from exptrain.training.feed import Batch, Feed
from exptrain.training.job import Job
from exptrain.training.meter import Meter
from exptrain.training.sketches import Sketch
from exptrain.training.speedups.autobatch.batcher import Autobatcher
from exptrain.training.speedups.autobatch.passes import AutobatchedGradients
from exptrain.training.speedups.compiled.gradients import CompiledGradients, Programs
from exptrain.training.step import Gradients
from exptrain.training.whole_batch import WholeBatchGradients
from exptrain.world.base import World


@dataclass
class Found:
    """What the last evaluation found beside its metrics, on rank 0."""

    sketch: Sketch | None = None
    many_values: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Worker:
    job: Job
    world: World
    feed: Feed
    gradients: Gradients
    meter: Meter
    stop: StopFlag
    send: Callable[[Any], None]
    """Sends an event to the runner."""
    unsent: Callable[[], list[Any]] = list
    """On a host without the run's folder: takes the events that wait for rank 0 to send them."""

    give_cores_to_rank_0: Callable[[], None] = lambda: None
    told: set[str] = field(default_factory=set)
    baselines: Baselines = field(default_factory=dict)
    """Found while the last held-out part is evaluated, if the reader has none of its own."""
    found: Found = field(default_factory=Found)

    @classmethod
    def of(
        cls,
        job: Job,
        world: World,
        feed: Feed,
        stop: StopFlag,
        send: Callable[[Any], None],
        programs: Programs | None = None,
    ) -> "Worker":
        meter = Meter()
        is_gathered = job.settings.task.whole_batch and not job.settings.task.has_own_step
        parts = job.model, job.task, job.settings.seed, job.autocast, meter, world.pulse
        gradients = (WholeBatchGradients if is_gathered else Gradients)(*parts)
        if programs:
            gradients = CompiledGradients(*parts, programs=programs, note=lambda text: worker.note(text))
        elif job.settings.loader.autobatch:
            batcher = Autobatcher(job.code_roots(), job.traits.side_effects, job.autocast)
            gradients = AutobatchedGradients(*parts, batcher=batcher, feed=feed)
        worker = cls(job, world, feed, gradients, meter, stop, send)
        return worker

    @property
    def learner(self) -> Gradients:
        """Another name for `gradients`, which users' strategies have."""
        return self.gradients

    @property
    def autobatcher(self) -> Autobatcher | None:
        return self.gradients.batcher if isinstance(self.gradients, AutobatchedGradients) else None

    @property
    def leads(self) -> bool:
        return self.world.rank == 0

    def report(self, event: Any) -> None:
        """Sends an event that every rank knows of, once."""
        if self.leads:
            self.send(event)

    def note(self, text: str) -> None:
        """Tells the user, once, of what every rank knows."""
        if text not in self.told:
            self.told.add(text)
            self.report(Note(text))

    def training_batches(self, epoch: int, requests: Iterable[Tensor]) -> Iterator[Batch]:
        return self.feed.batches("train", epoch, requests, self.meter)

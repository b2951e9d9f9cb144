"""The real run, with its supervisor, strategy and workers, on a job that is built already."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from exptrain.check.difference import with_average
from exptrain.check.draws import WithoutDraws
from exptrain.config.resolved import Config
from exptrain.errors import ConfigError, TrainingError
from exptrain.launch.supervisor import Supervisor
from exptrain.storage.drafts import Draft
from exptrain.storage.events import Checkpoint, File, Note, Prepared
from exptrain.storage.folder import RunFolder
from exptrain.system.failure import Failure
from exptrain.system.flags import StopFlag
from exptrain.system.process import Channel, Child, Done
from exptrain.training import storable
from exptrain.training.job import Job


@dataclass
class Outcome:
    plan: Prepared
    notes: list[str] = field(default_factory=list)
    """Those that came during training."""
    last_weights: bytes = b""
    """With their average, under `trainer.ema`."""
    checkpoint: Checkpoint | None = None
    """The first one at or after `trainer.checkpoint_every_steps`, or else the last."""


@dataclass(frozen=True)
class Rehearsal:
    """Each call forks, so `job` stays as it was built."""

    config: Config
    scratch: Path
    job: Job
    without_draws: bool = False

    def changed(self, section: str, **values: Any) -> "Rehearsal":
        return dataclasses.replace(self, job=self.job.with_settings(self.job.settings.changed(section, **values)))

    def prepare(self) -> Prepared:
        """Makes all of a run's checks and choices, and trains nothing."""
        with self._supervisor(None) as supervisor:
            return _plan_of(supervisor)

    def train(self, start: Checkpoint | None = None) -> Outcome:
        wanted, last = self.job.settings.trainer.checkpoint_every_steps or 0, b""
        with self._supervisor(start) as supervisor:
            outcome = Outcome(_plan_of(supervisor))
            supervisor.send("train")
            while not isinstance(event := supervisor.receive(), Done):
                match event:
                    case Failure():
                        raise TrainingError(event.cause, event.details)
                    case Note():
                        outcome.notes.append(event.text)
                    case File():
                        content = _taken(event.content)
                        outcome.last_weights = content if event.name == "last.pt" else outcome.last_weights
                    case Checkpoint():
                        last = _taken(event.content)
                        if not outcome.checkpoint or outcome.checkpoint.step < wanted:
                            outcome.checkpoint = Checkpoint(event.step, last)
        if self.job.settings.trainer.ema is not None:
            weights, saved = storable.from_bytes(outcome.last_weights), storable.from_bytes(last)
            outcome.last_weights = with_average(weights, saved["ema"])
        return outcome

    def resume(self, earlier: Outcome) -> Outcome:
        assert earlier.checkpoint
        try:
            return self.train(earlier.checkpoint)
        except (ConfigError, TrainingError) as error:
            cause = f"The run cannot resume from its checkpoint of step {earlier.checkpoint.step}: {error}"
            raise TrainingError(cause, error.details) from None

    @contextlib.contextmanager
    def _supervisor(self, start: Checkpoint | None) -> Iterator[Child]:
        def supervise(channel: Channel) -> None:
            config = dataclasses.replace(self.config, settings=self.job.settings)
            with WithoutDraws() if self.without_draws else contextlib.nullcontext():
                Supervisor(config, {}, folder, StopFlag(), job=self.job).run(channel)

        with tempfile.TemporaryDirectory(dir=self.scratch) as path:
            folder = RunFolder(path)
            folder.logs.mkdir()
            folder.write("summary.json", {"steps": start.step if start else 0})
            if start:
                folder.write_checkpoint(start.step, start.content)
            child = Child("the supervisor process", supervise, sign_errors=False)
            try:
                yield child
            finally:
                child.kill()


def _taken(content: bytes | Draft) -> bytes:
    if isinstance(content, bytes):
        return content
    if content.error:
        raise TrainingError(
            f"cannot write to {content.path.parent}: {content.error.strerror}. Make room, or set TMPDIR"
        )
    taken = content.path.read_bytes()
    content.path.unlink()
    return taken


def _plan_of(supervisor: Child) -> Prepared:
    event = supervisor.receive()
    if isinstance(event, Failure):
        raise (TrainingError if event.death else ConfigError)(event.cause, event.details)
    assert isinstance(event, Prepared)
    return event

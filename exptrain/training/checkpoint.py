"""What a checkpoint holds, and when one is taken. None of it depends on the number of workers."""

import copy
import functools
import time
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from exptrain.errors import ConfigError
from exptrain.storage.drafts import Draft
from exptrain.storage.events import Checkpoint, File, KeptWeights
from exptrain.training import storable
from exptrain.training.progress import Progress, crossed
from exptrain.training.weights import Weights, sharing_with, snapshot
from exptrain.training.worker import Worker

FORMAT = 2
"""Format 1 held the optimizer's state by parameter name. Format 2 holds the optimizer's own `state_dict()`."""

# After a validation a checkpoint is taken whenever that costs less than this share of the time.
_CHEAP = 0.01

Saved = dict[str, Any]


class Stateful(Protocol):
    """A part of a run that goes into the checkpoint. All ranks call both methods together; rank 0's state is saved."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any) -> None: ...


def newest_whole(paths: list[Path]) -> tuple[Saved | None, list[str]]:
    """Of checkpoints that are listed newest first, the first that is undamaged. Also returns notes."""
    notes = []
    for path in paths:
        try:
            with zipfile.ZipFile(path) as archive:
                if archive.testzip():  # torch.load does not look at the checksums.
                    raise zipfile.BadZipFile
            saved: Saved = storable.load(path)
            found = saved["format"]
        except Exception:
            notes.append(f"The checkpoint {path.name} is damaged, so the run goes back to the one before it.")
            continue
        if found not in range(1, FORMAT + 1):
            raise ConfigError(f"{path} has format {found}, and this exptrain reads up to {FORMAT}. Upgrade it.")
        return saved, notes
    if paths:
        raise ConfigError(
            f"Every checkpoint in {paths[0].parent} is damaged. best.pt is kept; to train on, start a new run."
        )
    return None, notes


class Checkpointer:
    """Files are written from the tensors where they lie. The only copy that it makes is of the best weights."""

    def __init__(
        self, worker: Worker, progress: Progress, folder: Path, parts: Mapping[str, Stateful], constants: Saved
    ) -> None:
        """Each of `parts` is saved under its name. `constants`, such as the config, are saved as they are."""
        self._worker, self._progress, self._parts, self._constants = worker, progress, parts, constants
        self._folder, self._has_listed_kept = folder, False
        self.best: Weights = {}
        """The weights of the best validation, on rank 0."""
        self._saved_step, self._saved_at, self._cost = progress.step, time.monotonic(), 0.0

    def restore(self, saved: Saved) -> None:
        """All but the weights, which are loaded once, before the fork, and the progress."""
        for name, part in self._parts.items():
            if name in saved:
                part.load_state_dict(saved[name])
        if self._worker.leads and saved["best"]:
            self.best = copy.deepcopy(saved["best"])  # It shares tensors with the weights, which a model may have kept.
            self._send_weights("best.pt", self.best)  # The file may be from later than this checkpoint.

    def keep_validated_weights(self) -> None:
        """As best.pt if they are the best so far, and under weights/ if they are among those of `trainer.keep`."""
        worker, progress = self._worker, self._progress
        if worker.leads and not progress.since_best:
            self.best = snapshot(worker.job.model, overwriting=self.best)
            self._send_weights("best.pt", self.best)
        if worker.leads and progress.keeps_last_validation:
            self._send_weights(f"weights/step-{progress.step:09}.pt", snapshot(worker.job.model, in_place=True))
            # With `all`, only files from before a crash can be too many.
            may_displace = progress.trainer.keep != "all" or not self._has_listed_kept
            # After `max_time`, a run that resumes would miss the file that this one displaced.
            if may_displace and progress.stopped_by != "max_time":
                worker.send(KeptWeights([f"step-{step:09}.pt" for step in progress.kept_steps()]))
                self._has_listed_kept = True

    def is_due(self, *, validated: bool) -> bool:
        """By this rank's clock. The ranks may disagree."""
        trainer, elapsed = self._progress.trainer, time.monotonic() - self._saved_at
        return (
            elapsed > trainer.checkpoint_every_seconds
            or crossed(self._saved_step, self._progress.step, trainer.checkpoint_every_steps)
            or (validated and elapsed * _CHEAP > self._cost)
        )

    def save(self) -> None:
        began, worker, progress = time.monotonic(), self._worker, self._progress
        states = {name: part.state_dict() for name, part in self._parts.items()}
        if worker.leads:
            weights = snapshot(worker.job.model, in_place=True)
            best = sharing_with(self.best, weights, states.get("ema", {}))
            content = {"format": FORMAT, "weights": weights, "best": best} | self._constants | states | progress.state()
            draft = Draft.write(self._folder, "checkpoint", functools.partial(storable.write, content))
            worker.send(Checkpoint(progress.step, draft))
            self._send_weights("last.pt", weights)
        worker.world.barrier()
        self._saved_step, self._saved_at = progress.step, time.monotonic()
        self._cost = self._saved_at - began

    def _send_weights(self, name: str, weights: Weights) -> None:
        fill = functools.partial(storable.write, weights, plain=True)
        self._worker.send(File(name, Draft.write(self._folder, Path(name).parts[0], fill)))

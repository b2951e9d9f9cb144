"""What a checkpoint holds, and when one is taken. None of it depends on the number of workers."""

import time
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from exptrain.errors import ConfigError
from exptrain.storage.events import Checkpoint, File, KeptWeights
from exptrain.training import storable
from exptrain.training.progress import Progress, crossed
from exptrain.training.weights import Weights, as_file, snapshot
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
    def __init__(self, worker: Worker, progress: Progress, parts: Mapping[str, Stateful], constants: Saved) -> None:
        """Each of `parts` is saved under its name. `constants`, such as the config, are saved as they are."""
        self._worker, self._progress, self._parts, self._constants = worker, progress, parts, constants
        self.best: Weights = {}
        """The weights of the best validation, on rank 0."""
        self._saved_step, self._saved_at, self._cost = progress.step, time.monotonic(), 0.0

    def restore(self, saved: Saved) -> None:
        """All but the weights, which are loaded once, before the fork, and the progress."""
        for name, part in self._parts.items():
            if name in saved:
                part.load_state_dict(saved[name])
        self.best = saved["best"]
        if self.best:  # The file may be from later than this checkpoint.
            self._worker.report(File("best.pt", as_file(self.best)))

    def keep_validated_weights(self) -> None:
        """As best.pt if they are the best so far, and under weights/ if they are among those of `trainer.keep`."""
        worker, progress, keep = self._worker, self._progress, self._progress.trainer.keep
        kept = progress.best_steps()[: None if keep == "all" else keep] if keep else []
        if not worker.leads or (progress.since_best and progress.step not in kept):
            return
        weights = snapshot(worker.job.model)
        content = as_file(weights)
        if not progress.since_best:
            self.best = weights
            worker.send(File("best.pt", content))
        if progress.step in kept:
            worker.send(File(f"weights/step-{progress.step:09}.pt", content))
            if (
                progress.stopped_by != "max_time"
            ):  # Else a run that resumes would miss the file that this one displaced.
                worker.send(KeptWeights([f"step-{step:09}.pt" for step in kept]))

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
            weights = snapshot(worker.job.model)
            content = {"format": FORMAT, "weights": weights, "best": self.best} | self._constants | states
            content |= progress.state()
            worker.send(Checkpoint(progress.step, storable.to_bytes(content)))
            worker.send(File("last.pt", as_file(weights)))
        worker.world.barrier()
        self._saved_step, self._saved_at = progress.step, time.monotonic()
        self._cost = self._saved_at - began

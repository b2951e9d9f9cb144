"""Refuses a run whose files the disk has no room for, before it has trained."""

import shutil

from exptrain.errors import ConfigError
from exptrain.storage.drafts import remove_drafts
from exptrain.storage.folder import CHECKPOINTS_KEPT, RunFolder
from exptrain.strategies.base import Strategy

_GB = 1 << 30


def refuse_if_disk_too_small(strategy: Strategy, ranks: int, folder: RunFolder) -> None:
    """A new checkpoint and a new last.pt are whole before the old ones go, so the run needs more than it leaves."""
    remove_drafts(folder.path)  # A kill may have left one.
    job = strategy.job
    trainer, model = job.settings.trainer, job.traits.model_bytes
    has_other_best = len(job.data.val) > 0 and trainer.best != "last"
    checkpoint = model * (1 + has_other_best + (trainer.ema is not None)) + strategy.checkpoint_bytes(ranks)
    kept = trainer.keep if isinstance(trainer.keep, int) else 0
    has_already = {
        (status := path.stat()).st_ino: status.st_size
        for path in (*folder.checkpoints(), *folder.path.glob("*.pt"), *folder.path.glob("weights/*.pt"))
    }
    needed = max((CHECKPOINTS_KEPT + 1) * checkpoint + (2 + kept) * model - sum(has_already.values()), checkpoint)
    disk = shutil.disk_usage(folder.path)
    if disk.total and needed > disk.free:  # Some mounts of object stores tell no size.
        elsewhere = "move the run's folder to another disk" if has_already else "set hydra.run.dir to another disk"
        raise ConfigError(
            f"This run's checkpoints and weights need about {needed / _GB:.2f} GB, and the disk of {folder.path} has "
            f"{disk.free / _GB:.2f} GB free. Make room, or {elsewhere}."
        )

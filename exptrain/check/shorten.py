"""Cuts a job down to a few steps."""

import dataclasses
from typing import Any

import torch

from exptrain.data.base import Part
from exptrain.training.job import Job

_EPOCHS = 2
_FULL_BATCHES = {"train": 2, "val": 2, "test": 1}


def shortened(job: Job) -> Job:
    """Two epochs of a few batches, each with a validation. The last batch is as short as the real run's."""
    strategy = job.settings.strategy.spec
    owners = strategy.get("clients") or strategy.get("learners") or 1  # Each must get a sample.
    parts: dict[str, Any] = {}
    for name, part in job.data.parts():
        size = job.batch_size_of(name)
        usable = job.sampler.drawable(part) if name == "train" else part
        parts[name] = _thinned(usable, max(_FULL_BATCHES[name], -(-owners // size)) * size + len(part) % size)
    settings = job.settings.changed("trainer", epochs=_EPOCHS, validate_every_epochs=1, patience=None)
    return dataclasses.replace(job, settings=settings, data=dataclasses.replace(job.data, **parts))


def _thinned(part: Part, count: int) -> Part:
    """Rows from all over the part, which may be sorted by class or by group."""
    return part if count >= len(part) else Part(part.dataset, part.rows[torch.arange(count) * len(part) // count])

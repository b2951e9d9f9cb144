"""Cuts a job down to a few steps."""

import dataclasses
from typing import Any

import torch

from exptrain.config.settings import Settings
from exptrain.data.base import Part
from exptrain.training.job import Job

_EPOCHS = 2
_LONGEST_WAIT = 2
"""In steps, for a phase or a validation, which so few steps might otherwise not reach."""
_FULL_BATCHES = {"train": 2, "val": 2, "test": 1}


def shortened(job: Job) -> Job:
    """Two epochs of a few batches, each with a validation. The last batch is as short as the real run's."""
    strategy = job.settings.strategy.spec
    owners = strategy.get("clients") or strategy.get("learners") or 1  # Each must get a sample.
    parts: dict[str, Any] = {}
    for name, part in job.data.parts():
        size = job.batch_size_of(name)
        usable = job.sampler.drawable(part) if name == "train" else part
        count = max(_FULL_BATCHES[name], -(-owners // size)) * size + len(part) % size
        keeps_order = not job.settings.trainer.shuffle and not job.settings.loader.sampler
        parts[name] = _thinned(usable, count, size if keeps_order else 1)
    settings = _short_settings(job.settings, _EPOCHS * job.count_batches(len(parts["train"])))
    return dataclasses.replace(job, settings=settings, data=dataclasses.replace(job.data, **parts))


def _short_settings(settings: Settings, steps: int) -> Settings:
    trainer = settings.trainer
    if phases := settings.task.phases:
        sooner = {name: one.model_copy(update={"every": min(one.every, _LONGEST_WAIT)}) for name, one in phases.items()}
        settings = settings.changed("task", phases=sooner)
    return settings.changed(
        "trainer",
        epochs=_EPOCHS,
        max_steps=trainer.max_steps and min(trainer.max_steps, steps),
        max_time=None,
        patience=None,
        validate_every_epochs=1,
        validate_every_steps=trainer.validate_every_steps and min(trainer.validate_every_steps, _LONGEST_WAIT),
        log_every_steps=1,  # A hook then finds the last step's losses in `run.metrics`, as in the plain loop.
    )


def _thinned(part: Part, count: int, together: int) -> Part:
    """Rows from all over the part, which may be sorted by class or by group.

    They are taken so many `together`, since rows that the user has put in order may fit only their own batch.
    """
    if count >= len(part):
        return part
    whole = len(part) // together
    blocks = part.rows[: whole * together].reshape(whole, together)
    chosen = blocks[torch.arange(count // together) * whole // (count // together)]
    return Part(part.dataset, torch.cat([chosen.flatten(), part.rows[whole * together :]]))

"""Builds the task that the settings and the data call for."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from exptrain.config import targets
from exptrain.config.settings import Settings, Spec
from exptrain.data.base import Data, Part
from exptrain.errors import ConfigError
from exptrain.tasks.base import Task
from exptrain.tasks.dict_batches import DictBatches
from exptrain.tasks.phases import Phases
from exptrain.tasks.step import UserStep
from exptrain.tasks.usual_metrics import TASKS


def build_task(settings: Settings, data: Data, dtype: torch.dtype) -> Task:
    chosen, batched = settings.task, settings.loader.collate
    probabilities = chosen.outputs == "probabilities"
    if chosen.step or settings.loader.collate_fn:  # It may change the targets, so baselines cannot use the stored ones.
        data = dataclasses.replace(data, train=Part(data.train.dataset, data.train.rows[:0]))
    if chosen.phases:
        steps = {name: settings.changed("task", step=phase.step, phases=None) for name, phase in chosen.phases.items()}
        for name, phase in chosen.phases.items():
            targets.check(
                {"_target_": phase.step} if isinstance(phase.step, str) else phase.step, f"task.phases.{name}.step"
            )
        return Phases({name: build_task(one, data, dtype) for name, one in steps.items()})
    if chosen.step:
        if chosen.loss or probabilities:
            raise ConfigError("task.step computes the loss itself, so task.loss and task.outputs do not apply.")
        step = targets.callable_of(chosen.step, "task.step")
        return UserStep(data, step, probabilities=False, batched=batched, kind=chosen.kind)
    kind = data.task if chosen.kind == "auto" else chosen.kind
    if probabilities and kind in ("regression", "restoration"):
        raise ConfigError(f"task.outputs=probabilities does not apply to task={kind}.")
    loss = _build_loss(chosen.loss, kind, dtype) if chosen.loss else None
    if probabilities and isinstance(loss, nn.CrossEntropyLoss | nn.BCEWithLogitsLoss):
        raise ConfigError(f"task.loss: {type(loss).__name__} takes logits, but task.outputs=probabilities.")
    task = TASKS[kind](data, loss, probabilities=probabilities, batched=batched)
    task.prediction_key, task.for_dicts = chosen.prediction_key, DictBatches(task, settings)
    return task


def _build_loss(spec: Spec, kind: str, dtype: torch.dtype) -> Callable[..., Any]:
    """Without a `_target_`, the keys are arguments to the task's usual loss."""
    usual = {"classification": "torch.nn.CrossEntropyLoss", "binary": "torch.nn.BCEWithLogitsLoss"}
    spec = {"_target_": usual.get(kind, "torch.nn.MSELoss"), **spec}
    for name in ("weight", "pos_weight"):
        if isinstance(spec.get(name), list) and spec["_target_"].startswith("torch."):
            with targets.blamed_on(f"task.loss.{name}"):
                spec[name] = torch.tensor(spec[name], dtype=dtype)
    loss = targets.callable_of(spec, "task.loss")
    return loss.to(dtype) if isinstance(loss, nn.Module) else loss

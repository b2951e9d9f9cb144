"""The plain loop's forward pass and loss. Like the loop, it must call nothing of exptrain's step."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from exptrain.config.targets import parameters_of
from exptrain.training.job import Job

_IGNORED = -100


class _Loss(NamedTuple):
    value: Tensor
    weight: float
    """Beside other samples' losses. It is 0 where every target is ignored."""
    further: Mapping[str, Any] = {}


def batch_loss(
    job: Job, inputs: Iterable[Any], samples: int, position: dict[str, int]
) -> tuple[Tensor, dict[str, float]]:
    """Also returns the means that a run logs. `inputs` are one whole batch, or its samples."""
    losses = [loss for loss in (_loss(job, one, position) for one in inputs) if loss.weight]
    total = sum(loss.weight for loss in losses)
    terms = (loss.value.reshape(()) * (1 if job.task.sums else loss.weight / total) for loss in losses)
    value = sum(terms, torch.zeros(()))
    means = {"loss": value.item() / (samples if job.task.sums else 1)} if losses else {}
    for loss in losses:
        for name, further in loss.further.items():
            number = further.tolist() if isinstance(further, Tensor | np.generic) else further
            if name not in ("loss", "weight") and isinstance(number, int | float):
                means[name] = means.get(name, 0.0) + number * loss.weight / total
    return value, means


def _loss(job: Job, batch: Any, position: dict[str, int]) -> _Loss:
    if job.settings.task.has_own_step:
        return _own_step(job.task.criterion, job.model, batch, position)
    if isinstance(batch, Mapping):
        return _by_keywords(job, batch)
    inputs, target = batch if isinstance(batch, tuple | list) else (batch, batch.y)
    return _compared(job, _prediction(job, job.model(inputs)), _tensor(target, job.task.batched))


def _own_step(step: Any, model: nn.Module, batch: Any, position: dict[str, int]) -> _Loss:
    parameters = list(parameters_of(step.forward if isinstance(step, nn.Module) else step).values())[2:]
    unset = {p.name for p in parameters if p.default is p.empty or p.default is None}
    result = step(model, batch, **{name: value for name, value in position.items() if name in unset})
    values = result if isinstance(result, Mapping) else {"loss": result}
    return _Loss(values["loss"], float(values.get("weight", 1)), values)


def _by_keywords(job: Job, batch: Mapping[str, Any]) -> _Loss:
    if job.task.batched and not job.settings.loader.collate_fn:
        batch = {name: _tensor(value, True) if _are_columns(value) else value for name, value in batch.items()}
    output = job.model(**_keywords(job.model, batch))
    own, output = _split_off_loss(output)
    labels = next((batch[name] for name in ("shift_labels", "labels", "label") if name in batch), None)
    labels = torch.as_tensor(labels) if isinstance(labels, Tensor | int | float) else None
    scores = _prediction(job, output)
    are_tokens = labels is not None and labels.ndim == 2 and not labels.is_floating_point()
    if labels is not None and are_tokens and (scores is None or scores.shape[:-1] == labels.shape):
        if "shift_labels" not in batch and _is_causal(job.model, own, scores, labels):
            labels = functional.pad(labels[:, 1:], (0, 1), value=_IGNORED)
        if scores is not None and scores.shape[-1] > 1:
            scores, labels = scores.flatten(0, 1), labels.flatten()
    if own is None or job.settings.task.loss:
        return _compared(job, scores, labels)
    return _Loss(own, 1 if labels is None else int((labels != _IGNORED).sum()))


def _keywords(model: nn.Module, batch: Mapping[str, Any]) -> dict[str, Any]:
    taken, keywords = parameters_of(model.forward), dict(batch)
    if "label" in batch and "labels" not in batch and "labels" in taken and "label" not in taken:
        keywords["labels"] = keywords.pop("label")
    takes_any = not taken or any(p.kind is p.VAR_KEYWORD for p in taken.values())
    return {name: value for name, value in keywords.items() if takes_any or name in taken}


def _split_off_loss(output: Any) -> tuple[Tensor | None, Any]:
    if hasattr(output, "_asdict") and hasattr(output, "loss"):
        output = output._asdict()
    if isinstance(output, Mapping):
        return output.get("loss"), output
    first, *rest = output if isinstance(output, tuple | list) else [output]
    return (first, rest) if isinstance(first, Tensor) and not first.ndim else (None, output)


def _is_causal(model: Any, own: Tensor | None, scores: Tensor | None, labels: Tensor) -> bool:
    """Whether each position predicts the next label. The model's own loss tells, or else its kind."""
    if own is not None and scores is not None and labels.max() < scores.shape[-1]:
        pairs = (scores, labels), (scores[:, :-1], labels[:, 1:])
        tried = (functional.cross_entropy(s.flatten(0, 1), t.flatten().long()).item() for s, t in pairs)
        same, shifted = (math.isclose(value, own.item(), rel_tol=1e-5) for value in tried)
        if same != shifted:
            return shifted
    return hasattr(model, "can_generate") and model.can_generate() and not model.config.is_encoder_decoder


def _prediction(job: Job, output: Any) -> Any:
    """None if there is none, which a model with a loss of its own may do without."""
    key = job.settings.task.prediction_key
    if key and hasattr(output, "_asdict"):
        output = output._asdict()
    if isinstance(output, Mapping):
        names = [name for name in (key, "logits", "out", *output) if name in output and name != "loss"]
        output = [output[name] for name in names]
    first = next(iter(output), None) if isinstance(output, tuple | list) else output
    return first if isinstance(first, Tensor) else None


def _compared(job: Job, prediction: Any, target: Any) -> _Loss:
    prediction, target = job.task.align(prediction, target)
    return _Loss(job.task.criterion(prediction, target), 1 if job.task.sums else job.task.weight(target, 1))


def _are_columns(value: Any) -> bool:
    """Collating turns a list into a tensor for each of its places."""
    return isinstance(value, list) and bool(value) and (isinstance(value[0], Tensor) or _are_columns(value[0]))


def _tensor(target: Any, batched: bool) -> Tensor:
    if isinstance(target, Tensor):
        return target
    if batched and isinstance(target, list | tuple) and isinstance(target[0], Tensor | list):
        return torch.stack([_tensor(column, batched) for column in target], 1)
    return torch.as_tensor(np.asarray(target))

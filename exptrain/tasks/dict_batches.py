"""Batches that are dicts, as Hugging Face's are. They go in as keyword arguments, and the model's own loss is used."""

import contextlib
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from exptrain.config.settings import Settings
from exptrain.data.samples import target_of
from exptrain.errors import ConfigError
from exptrain.tasks.base import FITTING, Baselines, Loss, Observer, Tally, Task, as_number, as_tensor
from exptrain.tasks.calling import call, prediction_of, usual_key
from exptrain.tasks.classification import IGNORED_LABEL
from exptrain.tasks.usual_metrics import Fitting, UsualMetrics, are_classes


class _Result(NamedTuple):
    loss: Tensor | None
    """The model's own, if it is to be used."""
    prediction: Tensor | None
    labels: Tensor | None


class DictBatches(Task):
    """`task` compares prediction and labels if the model gives no loss, or if `task.loss` is set."""

    def __init__(self, task: Task, settings: Settings) -> None:
        super().__init__(task.data, task.criterion, probabilities=task.probabilities, batched=task.batched)
        self._task, self._settings = task, settings.task
        self._is_stacked = task.batched and not settings.loader.collate_fn
        self._usual = UsualMetrics(task.data, settings.task.kind, batched=task.batched)
        self._shifts: bool | None = None

    def loss(self, model: nn.Module, batch: Any, count: int) -> Loss:
        result = self._run(model, batch)
        if result.loss is None:
            return Loss(*self._task.compare(*self._aligned(result), count))
        return Loss(result.loss, _weight(result.labels, count))

    def measure(self, model: nn.Module, batch: Any, count: int, observer: Observer | None = None) -> Tally:
        loss, prediction, labels = result = self._run(model, batch)
        if loss is None:
            return self._task.score(*self._aligned(result), count, observer)
        weight = _weight(labels, count)
        tally = {"loss": self.total(loss.item(), weight), "weight": weight}
        if prediction is None or labels is None:
            if observer:
                raise ConfigError("task.metrics needs `labels` in the batch, and task.prediction_key for this model.")
            return tally | {FITTING: Fitting({})}
        if observer:
            pair = prediction, labels
            with contextlib.suppress(ConfigError):  # What does not fit the task is passed as it is.
                pair = self._aligned(result)
            observer(*self._task.for_user_metrics(pair[0].cpu(), pair[1].cpu()))
        return tally | self._usual.tally(prediction, labels)

    def summarize(self, tally: Tally) -> dict[str, float]:
        return self._usual.summarize(tally)

    def baselines(self, tally: Tally) -> Baselines:
        return self._usual.baselines(tally)

    def predict(self, model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
        return self._aligned(self._run(model, batch))

    def _aligned(self, result: _Result) -> tuple[Tensor, Tensor]:
        if result.labels is None or result.prediction is None:
            raise ConfigError(
                "A batch that is a dict needs a model that returns `loss`, or numbers under `labels` or `label` to "
                "compare with the model's output. For other batches, set task.step."
            )
        return self._task.align(result.prediction, result.labels)

    def _run(self, model: nn.Module, batch: Mapping[str, Any]) -> _Result:
        if self._is_stacked:
            batch = {name: restacked(value) for name, value in batch.items()}
        own, output = _loss_and_rest(call(model, batch, as_keywords=True))
        loss = None if self._settings.loss else own
        if loss is not None and self._settings.whole_batch:
            raise ConfigError("task.whole_batch does not apply to the model's own loss. Set task.loss or task.step.")
        key, labels = self._settings.prediction_key, batch.get("shift_labels", target_of(batch))
        if isinstance(labels, int | float):
            labels = torch.tensor(labels)
        labels = labels if isinstance(labels, Tensor) else None
        if loss is not None and key is None and not _has_prediction(output):
            if labels is not None and labels.ndim > 1 and "shift_labels" not in batch and _generates(model):
                labels = labels[:, 1:]
            return _Result(loss, None, labels)
        prediction = prediction_of(output, key)
        if prediction.dtype == torch.bfloat16:
            prediction = prediction.float()
        if labels is not None and _are_tokens(prediction, labels):
            if "shift_labels" not in batch and self._predicts_next(model, own, prediction, labels):
                labels = functional.pad(labels[:, 1:], (0, 1), value=IGNORED_LABEL)
            prediction, labels = prediction.flatten(0, 1), labels.flatten()
        return _Result(loss, prediction, labels)

    def _predicts_next(self, model: nn.Module, loss: Tensor | None, scores: Tensor, labels: Tensor) -> bool:
        """Causal language models shift the labels themselves. The first loss that tells shows whether this one does."""
        if self._shifts is None and loss is not None and are_classes(labels, scores.shape[2]):
            with torch.no_grad():
                pairs = (scores, labels), (scores[:, :-1], labels[:, 1:])
                tried = [functional.cross_entropy(s.flatten(0, 1), t.flatten().long()).item() for s, t in pairs]
            plain, shifted = (math.isclose(value, loss.item(), rel_tol=1e-5) for value in tried)
            if math.isnan(loss.item()) and math.isnan(tried[0]) != math.isnan(tried[1]):
                return math.isnan(tried[1])
            if plain != shifted:
                self._shifts = shifted
            elif not plain and math.isfinite(loss.item()):  # The loss has further terms.
                self._shifts = _generates(model)
        return _generates(model) if self._shifts is None else self._shifts


def _loss_and_rest(output: Any) -> tuple[Tensor | None, Any]:
    if isinstance(output, Mapping):
        loss = output.get("loss")
        if loss is not None and not (isinstance(loss, Tensor) and loss.numel() == 1):
            raise ConfigError("The model's `loss` must be a tensor of one value, the mean. Otherwise set task.step.")
        return loss, output
    if hasattr(output, "_asdict") and hasattr(output, "loss"):
        return _loss_and_rest(output._asdict())
    items = list(output) if isinstance(output, tuple | list) else [output]
    if items and isinstance(items[0], Tensor) and not items[0].ndim and (len(items) > 1 or output is items[0]):
        return items[0], items[1:]
    return None, output


def _has_prediction(output: Any) -> bool:
    if isinstance(output, Mapping):
        return (key := usual_key(output)) is not None and isinstance(output[key], Tensor)
    return bool(output) and isinstance(output[0], Tensor)


def _are_tokens(scores: Tensor, labels: Tensor) -> bool:
    """Whether there is a class for each position, with the scores in the last dimension."""
    if scores.ndim != 3 or scores.shape[:2] != labels.shape or labels.is_floating_point():
        return False
    return scores.shape[2] > 1


def _generates(model: Any) -> bool:
    """Whether it is one of Hugging Face's causal language models."""
    return hasattr(model, "can_generate") and model.can_generate() and not model.config.is_encoder_decoder


def _weight(labels: Tensor | None, count: int) -> float:
    """What the model's loss is taken to be the mean over: the labels that are not ignored, or else the samples."""
    if labels is None:
        return count
    return labels.numel() if labels.is_floating_point() else as_number((labels != IGNORED_LABEL).count_nonzero())


def restacked(value: Any) -> Any:
    """A data set's column of lists, of which torch's collating makes a tensor for each place in the list."""
    first = value
    while isinstance(first, list) and first:
        first = first[0]
    return as_tensor(value, batched=True) if first is not value and isinstance(first, Tensor) else value

"""From a batch to the best model's prediction."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from exptrain.config.targets import parameters_of
from exptrain.data.loading.batches import cast
from exptrain.data.queries import WholeBatch
from exptrain.inference.saved_run import SavedRun
from exptrain.tasks.calling import call, prediction_of
from exptrain.tasks.dict_batches import restacked
from exptrain.training.job import dtype_of
from exptrain.training.speedups.autobatch import passes as autobatch


@torch.no_grad()
def predictions_for(run: SavedRun, inputs: Iterable[Any]) -> Iterator[Tensor]:
    predict = functools.partial(prediction_for, run)
    yield from autobatch.predict(run.model, predict, inputs) if run.settings.loader.autobatch else map(predict, inputs)


@torch.no_grad()
def prediction_for(run: SavedRun, inputs: Any) -> Tensor:
    """Probabilities if the task has classes, and else the model's own output."""
    inputs = cast(inputs, dtype_of(run.settings))
    outputs = _output_for_batch(run, inputs.batch) if isinstance(inputs, WholeBatch) else run.model(inputs)
    output, task = prediction_of(outputs, run.settings.task.prediction_key), run.fitted.task
    if task == "classification" and output.ndim == 1:
        output = output[None]
    if task == "classification" and _scores_each_token(run, output, inputs):
        output = output.movedim(2, 1)  # The readers' writers expect the classes in dimension 1.
    if run.settings.task.outputs == "probabilities" or task not in ("classification", "binary"):
        return output
    return output.softmax(1) if task == "classification" else output.sigmoid()


def _output_for_batch(run: SavedRun, batch: Any) -> Any:
    """A `task.step` may have called the model with any part of the batch, so `forward` says which it takes."""
    model, parameters = run.model, parameters_of(run.model.forward)
    if isinstance(batch, Mapping):
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        keywords = {name: value for name, value in batch.items() if takes_any or name in parameters}
        if run.settings.loader.collate and not run.collate_fn:
            keywords = {name: restacked(value) for name, value in keywords.items()}
        output = call(model, keywords or batch, as_keywords=bool(keywords))
        has_loss = type(output) is tuple and len(output) > 1 and getattr(output[0], "ndim", None) == 0
        return output[1:] if has_loss else output
    if isinstance(batch, tuple | list):
        needed = sum(p.kind is p.POSITIONAL_OR_KEYWORD and p.default is p.empty for p in parameters.values())
        return model(*batch[: max(needed, 1)])
    return model(batch)


def _scores_each_token(run: SavedRun, output: Tensor, inputs: Any) -> bool:
    """Hugging Face's models put the classes last, and with a `task.step` any model may."""
    batch = inputs.batch if isinstance(inputs, WholeBatch) else inputs
    if isinstance(inputs, WholeBatch) and isinstance(batch, Mapping):
        values = list(map(restacked, batch.values()))
    else:
        values = [batch[0] if isinstance(batch, tuple | list) else batch] if run.task_is_a_guess else []
    tokens = (value for value in values if isinstance(value, Tensor) and not value.is_floating_point())
    return output.ndim == 3 and any(value.shape == output.shape[:2] for value in tokens)

"""From a batch to the best model's prediction."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from exptrain.config.targets import parameters_of
from exptrain.data.loading.batches import cast
from exptrain.data.queries import WholeBatch
from exptrain.inference.saved_run import SavedRun
from exptrain.tasks.calling import call, prediction_of
from exptrain.training.job import dtype_of


@torch.no_grad()
def prediction_for(run: SavedRun, inputs: Any) -> Tensor:
    """Probabilities if the task has classes, and else the model's own output."""
    inputs = cast(inputs, dtype_of(run.settings))
    outputs = _output_for_batch(run.model, inputs.batch) if isinstance(inputs, WholeBatch) else run.model(inputs)
    output, task = prediction_of(outputs, run.settings.task.prediction_key), run.fitted.task
    if task == "classification" and output.ndim == 1:
        output = output[None]
    if run.settings.task.outputs == "probabilities" or task not in ("classification", "binary"):
        return output
    return output.softmax(1) if task == "classification" else output.sigmoid()


def _output_for_batch(model: nn.Module, batch: Any) -> Any:
    """A `task.step` may have called the model with any part of the batch, so `forward` says which it takes."""
    parameters = parameters_of(model.forward)
    if isinstance(batch, Mapping):
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        keywords = {name: value for name, value in batch.items() if takes_any or name in parameters}
        return call(model, keywords or batch, as_keywords=bool(keywords))
    if isinstance(batch, tuple | list):
        needed = sum(p.kind is p.POSITIONAL_OR_KEYWORD and p.default is p.empty for p in parameters.values())
        return model(*batch[: max(needed, 1)])
    return model(batch)

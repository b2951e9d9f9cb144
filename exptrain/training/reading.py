"""Calls the reader that the settings name, and takes the model's sizes from its data."""

import inspect
from typing import Any

import torch

from exptrain import seeds
from exptrain.config import targets
from exptrain.config.settings import Settings
from exptrain.config.targets import FROM_DATA
from exptrain.data.base import Data, Fitted
from exptrain.data.split import Splitter
from exptrain.errors import ConfigError, suggest
from exptrain.system.process import isolated
from exptrain.tasks.classification import IGNORED_LABEL


def as_it_began(settings: Settings, saved: dict[str, Any] | None) -> Fitted | None:
    """Other readers may take `fitted` to mean that no training part is needed, so they fit again."""
    if not saved or "_target_" not in settings.data:
        return None
    reader = inspect.getmodule(targets.locate(settings.data["_target_"], "data._target_"))
    return Fitted(saved["task"], saved["classes"], saved["data"]) if hasattr(reader, "RESUMES_AS_FITTED") else None


def _feeds_built_in_model(settings: Settings) -> bool:
    """Whether one of our models takes the reader's samples as they come, with nothing of the user's in between."""
    is_ours = str(settings.model.get("_target_")).startswith("exptrain.models.")
    is_handled = settings.loader.collate_fn or settings.task.has_own_step
    return is_ours and settings.model.get("input_shape") == FROM_DATA and not is_handled


def read_data(
    settings: Settings, splitter: Splitter, given: dict[str, Any], fitted: Fitted | None, dtype: torch.dtype
) -> Data:
    # Data that is made up at random then stays the same through a sweep over `seed`.
    seeds.seed_everything(settings.split.seed)
    offered: dict[str, Any] = {
        "split": splitter,
        "task": fitted.task if fitted else settings.task.kind,
        "fitted": fitted,
        "collate": settings.loader.collate,
        "dtype": dtype,
        "model_needs_sizes": FROM_DATA in settings.model.values(),
        "built_in_model": "model" not in given and _feeds_built_in_model(settings),
        "ignored_label": (settings.task.loss or {}).get("ignore_index", IGNORED_LABEL),
    }
    if "data" in given:
        return targets.bind(settings.data | {"_target_": "exptrain.data.custom.read"}, "data", **offered)(
            **given["data"]
        )  # type: ignore[no-any-return]
    data = targets.build(settings.data, "data", **offered)
    if not isinstance(data, Data):
        raise ConfigError("data._target_ names a reader. For a Dataset, use data=custom data.train._target_=….")
    return data


def model_sizes(data: Data, wanted: list[str]) -> dict[str, Any]:
    def shapes() -> tuple[list[int], list[int]]:
        with targets.blamed_on("Taking the model's sizes from the first sample, a pair of arrays or numbers,"):
            inputs, target = data.train.dataset[int(data.train.rows[0])]
            return list(torch.as_tensor(inputs).shape), list(torch.as_tensor(target).shape)

    known = dict(data.sizes)
    if data.classes is not None:
        outputs = [] if data.task == "binary" else [len(data.classes)]
        known = {"classes": len(data.classes), "output_shape": outputs} | known
    if {"input_shape", "output_shape"} & set(wanted) - known.keys():
        inputs, outputs = isolated(shapes)
        known = {"input_shape": inputs, "output_shape": outputs} | known
    for name in set(wanted) - known.keys():
        raise ConfigError(f"model.{name}={FROM_DATA}, but this data does not tell it. {suggest(name, known)}")
    return {name: known[name] for name in wanted}

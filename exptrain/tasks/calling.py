"""Calling a model on a sample's inputs, and finding the prediction in what it returns."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from exptrain.config.targets import parameters_of
from exptrain.errors import ConfigError, suggest

_USUAL_KEYS = ("logits", "out")
"""Hugging Face's name, and that of torchvision's segmentation models."""


def call(model: Callable[..., Any], inputs: Any, as_keywords: bool) -> Any:
    """`as_keywords` is for a sample that is itself a dict. A dict that is the input half of a pair goes in whole."""
    if not as_keywords:
        return model(inputs)
    named, takes_any = _keywords_of(getattr(type(model), "forward", None))
    if "label" in inputs and "labels" not in inputs and "labels" in named and "label" not in named:
        inputs = {"labels" if name == "label" else name: value for name, value in inputs.items()}
    taken = {name: value for name, value in inputs.items() if takes_any or name in named}
    if not taken:
        raise ConfigError(
            f"A sample that is a dict goes in as keyword arguments, but the model takes none of {list(inputs)}. "
            "To pass the dict whole, return a pair (dict, target), or set task.step."
        )
    return model(**taken)


@functools.cache
def _keywords_of(forward: Callable[..., Any] | None) -> tuple[frozenset[str], bool]:
    """The names of its parameters, and whether it takes others too."""
    parameters = parameters_of(forward) if callable(forward) else {}
    return frozenset(parameters), not parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def prediction_of(output: Any, key: str | None) -> Tensor:
    """`key` is `task.prediction_key`."""
    if key is not None and hasattr(output, "_asdict"):
        output = output._asdict()
    if isinstance(output, Mapping):
        if (key := key or usual_key(output)) is None:
            raise ConfigError(f"The model returned {list(output)}. Set task.prediction_key to the prediction's name.")
        if key not in output:
            known = suggest(key, [str(name) for name in output])
            raise ConfigError(f"task.prediction_key={key} is not in the model's output. {known}")
        output = output[key]
    elif key is not None:
        raise ConfigError(f"task.prediction_key={key} needs a dict, but the model returned a {type(output).__name__}.")
    elif isinstance(output, tuple | list):
        output = output[0]
    if not isinstance(output, Tensor):
        raise ConfigError(f"The model returned a {type(output).__name__}, not a tensor. Set task.step.")
    return output


def usual_key(output: Mapping[str, Any]) -> str | None:
    """The entry that is the prediction unless `task.prediction_key` names another."""
    others = [name for name in output if name != "loss"]
    return next((name for name in _USUAL_KEYS if name in output), others[0] if len(others) == 1 else None)

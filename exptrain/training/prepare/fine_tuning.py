"""Starting from saved weights, and keeping some of them as they are."""

import functools
import importlib.util
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from exptrain.config.settings import Trainer
from exptrain.config.targets import blamed_on
from exptrain.data.paths import existing
from exptrain.errors import ConfigError
from exptrain.training.names import matching, picked
from exptrain.training.torch_internals import is_batch_norm

_USUAL_KEYS = ("state_dict", "model_state_dict", "model", "net", "weights")
_WRAPPERS = ("module.", "_orig_mod.", "model.", "net.")  # DDP's, torch.compile's, and usual in Lightning.


def start_from_saved(model: nn.Module, trainer: Trainer) -> str:
    """Returns a note. Every weight, in the file and in the model, must be loaded or be skipped by name."""
    path = existing(str(trainer.weights), "trainer.weights")
    path = existing(str(path / "best.pt"), "trainer.weights") if path.is_dir() else path
    ours = model.state_dict()
    theirs = _unwrapped(_read(path), ours)
    skipped = picked(ours.keys() | theirs.keys(), trainer.skip_weights, "trainer.skip_weights")
    for name in (name for name in ours | theirs if name not in skipped):
        if problem := _misfit(name, ours, theirs):
            advice = f"To go without it, add {name.rpartition('.')[0] or name} to trainer.skip_weights."
            raise ConfigError(f"trainer.weights={path}: {problem}. {advice}")
    taken = {name: value for name, value in theirs.items() if name in ours and name not in skipped}
    with blamed_on(f"Loading trainer.weights={path}"):
        model.load_state_dict(taken, strict=False)
    return f"{len(taken):,} of the model's {len(ours):,} tensors start from {path}."


def freeze(model: nn.Module, trainer: Trainer) -> str:
    """Returns a note. A frozen BatchNorm keeps its statistics too, or the trunk would go on changing."""
    weights = dict(model.named_parameters(remove_duplicate=False))
    chosen = picked(weights, trainer.freeze, "trainer.freeze") - picked(weights, trainer.unfreeze, "trainer.unfreeze")
    frozen = {weights[name] for name in chosen}
    for tensor in frozen:
        tensor.requires_grad_(False)
    for name, layer in model.named_modules():
        if not is_batch_norm(layer) or not layer.track_running_stats:
            continue
        mean = [f"{name}.running_mean"]
        is_named = matching(mean, trainer.freeze) - matching(mean, trainer.unfreeze)
        if {layer.weight, layer.bias} <= frozen if layer.affine else is_named:
            layer.train = functools.partial(_stay_as_it_is, layer.eval())  # type: ignore[method-assign,assignment]
    training = sum(tensor.numel() for tensor in model.parameters() if tensor.requires_grad)
    return f"{sum(tensor.numel() for tensor in frozen):,} parameters are frozen, and {training:,} train."


def is_frozen(layer: nn.Module) -> bool:
    return getattr(vars(layer).get("train"), "func", None) is _stay_as_it_is


def _stay_as_it_is(layer: nn.Module, mode: bool = True) -> nn.Module:
    return layer


def _read(path: Path) -> Mapping[str, Any]:
    if path.suffix == ".safetensors" and not importlib.util.find_spec("safetensors"):
        raise ConfigError(f"trainer.weights={path} needs a further package: pip install safetensors")
    with blamed_on(f"Reading trainer.weights={path}", quiet=True):
        try:
            if path.suffix == ".safetensors":
                return importlib.import_module("safetensors.torch").load_file(path)  # type: ignore[no-any-return]
            content = torch.load(path, "cpu", weights_only=True)
        except pickle.UnpicklingError:
            content = None
    inner = [content[key] for key in _USUAL_KEYS if key in content] if isinstance(content, Mapping) else []
    for found in (*inner, content):
        if isinstance(found, Mapping) and any(isinstance(value, Tensor) for value in found.values()):
            return found
    raise ConfigError(
        f"trainer.weights={path} is no plain state dict, and other objects could run code as they load. "
        "Write one with torch.save(model.state_dict(), path)."
    )


def _unwrapped(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> dict[str, Any]:
    named = {str(name): value for name, value in theirs.items()}
    while not named.keys() & ours.keys():
        if not (wrapper := next((w for w in _WRAPPERS if all(name.startswith(w) for name in named)), None)):
            break
        named = {name.removeprefix(wrapper): value for name, value in named.items()}
    return named


def _misfit(name: str, ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> str | None:
    if name not in ours:
        return f"the model has no {name}"
    if name not in theirs:
        return None if name.endswith("num_batches_tracked") else f"the file has no {name}"
    there, here = (list(getattr(weights[name], "shape", ())) for weights in (theirs, ours))
    return None if there == here else f"{name} has the shape {there} in the file, and {here} in the model"

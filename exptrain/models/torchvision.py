"""torchvision's classifiers by name. The state dict is torchvision's own."""

import functools
import math
from typing import Any

from torch import Tensor, nn

from exptrain.errors import ConfigError, suggest
from exptrain.models.arguments import Shape
from exptrain.models.cnn import has_channels_last


def classifier(
    name: str,
    input_shape: Shape,
    output_shape: Shape,
    weights: str | None = None,
    arguments: dict[str, Any] | None = None,
) -> nn.Module:
    from torchvision import models

    if name not in (known := models.list_models(models)):
        raise ConfigError(f"model.name={name} is not one of torchvision's classifiers. {suggest(name, known)}")
    channels_last = has_channels_last(input_shape)
    shape = [input_shape[2], *input_shape[:2]] if channels_last else [1, *input_shape][-3:]
    if len(input_shape) not in (2, 3) or shape[0] not in (1, 3):
        raise ConfigError(f"model=torchvision needs gray or RGB images, but a sample has the shape {input_shape}.")
    options = _needed_options(name, shape) | {"num_classes": math.prod(output_shape)} | (arguments or {})
    model: nn.Module = models.get_model(name, **options)
    if weights is not None:
        _load_pretrained(model, name, weights)
    model.register_forward_pre_hook(functools.partial(_as_rgb_batch, shape, channels_last))
    if len(output_shape) != 1:
        model.register_forward_hook(functools.partial(_in_shape, output_shape))
    return model


def _needed_options(name: str, shape: Shape) -> dict[str, Any]:
    if name in ("googlenet", "inception_v3"):
        # No task trains their auxiliary heads.
        return {"aux_logits": False, "init_weights": True}
    if name.startswith("vit_"):
        return {"image_size": shape[1]}
    return {"input_size": tuple(shape[1:])} if name.startswith("maxvit") else {}


def _load_pretrained(model: nn.Module, name: str, choice: str) -> None:
    """All but the last layer, which stays new unless the number of classes is the same."""
    from torchvision import models

    known = models.get_model_weights(name).__members__
    if choice not in known:
        raise ConfigError(f"model.weights={choice}: {name} has no such weights. {suggest(choice, known)}")
    try:
        trained = models.get_model(name, weights=known[choice])
    except OSError as error:
        raise ConfigError(
            f"model.weights={choice}: cannot fetch {known[choice].url} ({error}). "
            "Put that file in ~/.cache/torch/hub/checkpoints, or set model.weights=null."
        ) from None
    state, theirs, classes = model.state_dict(), trained.state_dict(), len(known[choice].meta["categories"])
    for key, ours in state.items():
        if key in theirs and theirs[key].shape == ours.shape:
            state[key] = theirs[key]
        elif key not in theirs or theirs[key].shape != (classes, *ours.shape[1:]):
            raise ConfigError(f"model.weights={choice} does not fit {key}. Check data.size and model.arguments.")
    model.load_state_dict(state)
    if hasattr(trained, "transform_input"):
        model.transform_input = trained.transform_input


def _as_rgb_batch(shape: Shape, channels_last: bool, model: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    images = inputs[0].movedim(-1, -3).contiguous() if channels_last else inputs[0]
    images = images.reshape(-1, shape[0], *images.shape[-2:])
    return images.to(next(model.parameters()).dtype).expand(-1, 3, -1, -1)


def _in_shape(shape: Shape, model: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    return output.view(-1, *shape)

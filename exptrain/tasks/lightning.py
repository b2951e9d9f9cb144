"""What to tell the user of a `LightningModule`, whose methods exptrain does not call."""

from torch import nn

from exptrain.config.settings import Task
from exptrain.errors import ConfigError

_STEP = (
    "exptrain does not call the model's training_step. To train with it, set task.step to a function "
    "step(model, batch, index) that returns model.training_step(batch, index)."
)
_OPTIMIZERS = (
    "exptrain does not call the model's configure_optimizers. Set optimizer and scheduler to match it, "
    "or task.phases for several optimizers."
)


def ignored_methods(model: nn.Module, task: Task) -> list[str]:
    """Notes. A model that has nothing but its `training_step` to train with is refused."""
    ignores_step = _defines(model, "training_step") and not task.has_own_step
    if ignores_step and not _defines(model, "forward") and "forward" not in vars(model):
        raise ConfigError(f"The model has no forward method, and {_STEP}")
    return [_STEP] * ignores_step + [_OPTIMIZERS] * _defines(model, "configure_optimizers")


def _defines(model: nn.Module, method: str) -> bool:
    """The two base classes have only placeholders."""
    return any(
        method in vars(kind) for kind in type(model).__mro__ if kind.__name__ not in ("LightningModule", "Module")
    )

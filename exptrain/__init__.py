"""Config-driven PyTorch training on all your CPU cores."""

from exptrain.api import load, resume, train
from exptrain.errors import ConfigError, ExptrainError, Interrupted, TrainingError

__all__ = ["ConfigError", "ExptrainError", "Interrupted", "TrainingError", "load", "resume", "train"]

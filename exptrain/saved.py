"""A run that has trained, opened to use its best model."""

import contextlib
import copy
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn

from exptrain.config import targets
from exptrain.config.resolved import resolve
from exptrain.errors import ConfigError
from exptrain.folder import RunFolder
from exptrain.training.job import in_precision


class SavedRun:
    def __init__(self, path: str | Path) -> None:
        self.folder = RunFolder.open(path)
        if not (self.folder.path / "best.pt").exists():
            raise ConfigError(f"{path} has no best.pt: the run has not reached its first validation.")
        self.settings = resolve(self.folder.config()).settings
        self.preprocessing = self.folder.read("preprocessing.json")

    def best_model(self, given: nn.Module | None = None) -> nn.Module:
        if given is None and self.settings.choices["model"] == "python":
            raise ConfigError("This run got its model from Python, so pass it again: load(folder, model=net).")
        with self.users_modules(), torch.random.fork_rng([]):
            spec = self.settings.model | self.preprocessing["sizes"]
            model = targets.build(spec, "model") if given is None else copy.deepcopy(given)
        model = in_precision(model, self.settings)
        with targets.blamed_on(f"Loading {self.folder.path / 'best.pt'}"):
            model.load_state_dict(torch.load(self.folder.path / "best.pt", weights_only=True))
        return model.eval()

    @contextlib.contextmanager
    def users_modules(self) -> Iterator[None]:
        """Makes the modules in the directory where the run was started importable, after all others."""
        directory = self.folder.summary()["directory"]
        sys.path.append(directory)
        try:
            yield
        finally:
            sys.path.pop(max(index for index, entry in enumerate(sys.path) if entry == directory))

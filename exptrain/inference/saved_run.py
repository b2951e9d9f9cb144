"""A trained run, opened from its folder: its settings, its fitted preprocessing and its best model."""

import contextlib
import copy
import functools
import importlib
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from exptrain.config import targets
from exptrain.config.amend import amend
from exptrain.config.hydra_job import HydraJob
from exptrain.config.overrides import Override
from exptrain.data.base import Fitted
from exptrain.data.custom_queries import ARRAY_SUFFIXES
from exptrain.data.loading import collators
from exptrain.errors import ConfigError
from exptrain.storage.folder import RunFolder
from exptrain.training import storable
from exptrain.training.job import in_precision
from exptrain.training.prepare.source import notes_on_changes, source_checksums
from exptrain.training.weights import load_into

_OWN_DATA = "exptrain.data.custom"


class SavedRun:
    def __init__(self, path: str | Path, overrides: Sequence[str] = ()) -> None:
        self.folder = RunFolder.open(path)
        if not (self.folder.path / "best.pt").exists():
            raise ConfigError(f"{path} has no best.pt: the run has not reached its first validation.")
        self._places = self.folder.places()
        self.config = amend(self.folder.config(), overrides).placed(self._places)
        self.settings = self.config.settings
        if self.settings.trainer.precision == "auto":
            self.settings = self.settings.changed("trainer", precision=self.folder.summary()["precision"])
        self._hydra_job = HydraJob(self.config, self._places, self.folder.summary().get("hydra", {}))
        self._overrides = overrides
        self.overridden = {Override.parse(word).key for word in overrides}
        if "trainer.device" in self.overridden and self.settings.trainer.device == "cuda":
            raise ConfigError("trainer.device=cuda applies to training. A finished run is evaluated on the CPU.")
        self._saved = self.folder.read("preprocessing.json")

    @property
    def working_directory(self) -> str:
        return self._places["runtime.output_dir" if self.settings.hydra.job.chdir else "runtime.cwd"]

    @property
    def reader(self) -> str:
        """The name of the module that read the data."""
        return str(self.settings.data.get("_target_", f"{_OWN_DATA}.read")).rpartition(".")[0]

    @property
    def has_own_data(self) -> bool:
        return self.reader == _OWN_DATA

    @property
    def has_dict_samples(self) -> bool:
        return self.has_own_data and "entries" in self.fitted.preprocessing

    def for_input(self, source: str | Path) -> "SavedRun":
        """With its own step, a run on images may have a model that takes other arrays, as a generator takes noise."""
        reads_images = self.reader_attribute("REQUEST_FORMAT") == "exptrain.export.formats.Images"
        if self.task_is_a_guess and reads_images and Path(source).suffix.lower() in ARRAY_SUFFIXES:
            return SavedRun(self.folder.path, [*self._overrides, f"data._target_={_OWN_DATA}.read"])
        return self

    @functools.cached_property
    def prepare(self) -> Callable[[Any], Any] | None:
        """Built once, since it may load a tokenizer."""
        return self._function(self.settings.data.get("prepare"), "data.prepare") if self.has_own_data else None

    @functools.cached_property
    def collate_fn(self) -> Callable[[list[Any]], Any] | None:
        function = self._function(self.settings.loader.collate_fn, "loader.collate_fn")
        if function and collators.is_from_transformers(function):
            if getattr(function, "mlm", False):  # It would hide some of the user's tokens at random.
                function.mlm = False  # type: ignore[attr-defined]
            return lambda samples: function([collators.without_text(sample) for sample in samples])
        asks = function and "training" in targets.parameters_of(function)
        return functools.partial(function, training=False) if function and asks else function

    def _function(self, named: Any, key: str) -> Callable[..., Any] | None:
        with self.users_modules():
            return targets.callable_of(named, key) if named else None

    def reader_attribute(self, name: str) -> Any:
        """What the reader's module declares under this name, or None."""
        with self.users_modules():
            return getattr(importlib.import_module(self.reader), name, None)

    @property
    def task_is_a_guess(self) -> bool:
        """With its own step, training never used the task that the reader guessed, which may be wrong."""
        return bool(self.settings.task.has_own_step and self.reader_attribute("GUESSES_TASK"))

    @property
    def saved_fit(self) -> Fitted:
        """As the reader fitted it, whatever the model's outputs are now read as."""
        return Fitted(self._saved["task"], self._saved["classes"], self._saved["data"])

    @functools.cached_property
    def fitted(self) -> Fitted:
        # Phases mostly train a generator, whose outputs are no class scores.
        kind = (
            "regression" if self.settings.task.phases and self.settings.task.kind == "auto" else self.settings.task.kind
        )
        if self.task_is_a_guess and kind not in ("auto", self._saved["task"]):
            return Fitted(kind, None, self._saved["data"])
        return self.saved_fit

    @functools.cached_property
    def model(self) -> nn.Module:
        """The best model, built once, since a server predicts many times."""
        return self.best_model()

    def notes_on_source(self, model: nn.Module) -> list[str]:
        return notes_on_changes(self._saved.get("source", {}), source_checksums(model, self.settings.model))

    def best_model(self, given: nn.Module | None = None) -> nn.Module:
        if given is None and self.settings.choices["model"] == "python":
            raise ConfigError("This run got its model from Python, so pass it again: load(folder, model=net).")
        spec = self.settings.model | self._saved["sizes"]
        with self.users_modules(), torch.random.fork_rng([]):
            model = targets.build(spec, "model") if given is None else copy.deepcopy(given)
        model = in_precision(model, self.settings)
        with targets.blamed_on(f"Loading {self.folder.path / 'best.pt'}"):
            load_into(model, storable.load(self.folder.path / "best.pt"))
        return model.eval()

    @contextlib.contextmanager
    def users_modules(self) -> Iterator[None]:
        """Gives them the run's environment, and makes those where it was started importable, after all others."""
        home = str(self.folder.home())
        sys.path.append(home)
        try:
            with self._hydra_job.surroundings():
                yield
        finally:
            sys.path.pop(max(index for index, entry in enumerate(sys.path) if entry == home))

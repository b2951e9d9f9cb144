"""A run that has trained, opened to use its best model."""

import contextlib
import copy
import functools
import glob
import importlib
import inspect
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from exptrain.config import targets
from exptrain.config.amend import amend
from exptrain.config.overrides import Override
from exptrain.config.settings import Settings
from exptrain.data.base import Fitted
from exptrain.data.loading.batches import cast
from exptrain.data.queries import Queries
from exptrain.errors import ConfigError
from exptrain.storage.folder import RunFolder
from exptrain.system.flags import StopFlag
from exptrain.system.process import isolated
from exptrain.training.evaluation import evaluate
from exptrain.training.feed import Feed
from exptrain.training.job import build_job, dtype_of, in_precision
from exptrain.training.prepare.fingerprint import fingerprint, refuse_other_data
from exptrain.training.worker import Worker
from exptrain.world.base import World

_OF_THE_OLD_DATA = ("val_path", "test_path", "list")


class SavedRun:
    def __init__(self, path: str | Path, overrides: Sequence[str] = ()) -> None:
        self.folder = RunFolder.open(path)
        if not (self.folder.path / "best.pt").exists():
            raise ConfigError(f"{path} has no best.pt: the run has not reached its first validation.")
        self.config = amend(self.folder.config(), overrides)
        self.settings = self.config.settings
        if self.settings.trainer.precision == "auto":
            self.settings = self.settings.changed("trainer", precision=self.folder.summary()["precision"])
        self._typed = {Override.parse(word).key for word in overrides}
        if "trainer.device" in self._typed and self.settings.trainer.device == "cuda":
            raise ConfigError("trainer.device=cuda applies to training. A finished run is evaluated on the CPU.")
        saved = self.folder.read("preprocessing.json")
        self.fitted, self._sizes = Fitted(saved["task"], saved["classes"], saved["data"]), saved["sizes"]
        if self._has_own_step and self.settings.task.kind == "regression":
            self.fitted = Fitted("regression", None, saved["data"])

    @property
    def _has_own_step(self) -> bool:
        """The task is then only a guess from the first sample, which training never used."""
        return bool(self.settings.task.step) and self.reader == "exptrain.data.custom"

    def check_can_predict(self) -> list[str]:
        """Returns notes."""
        if self.settings.loader.collate_fn:
            raise ConfigError(
                "This run's batches went through loader.collate_fn, which cannot be given inputs alone. If the inputs "
                "will come as the model takes them, add loader.collate_fn=null. Otherwise use exptrain.load()."
            )
        if self._has_own_step and self.settings.task.kind == "auto" and self.fitted.task == "classification":
            return ["The outputs are taken for the scores of classes. For plain values, add task.kind=regression."]
        return []

    @property
    def reader(self) -> str:
        """The module that read the data."""
        return str(self.settings.data.get("_target_", "exptrain.data.custom.read")).rpartition(".")[0]

    @functools.cached_property
    def _model(self) -> nn.Module:
        return self.best_model()

    def best_model(self, given: nn.Module | None = None) -> nn.Module:
        if given is None and self.settings.choices["model"] == "python":
            raise ConfigError("This run got its model from Python, so pass it again: load(folder, model=net).")
        with self._users_modules(), torch.random.fork_rng([]):
            model = targets.build(self.settings.model | self._sizes, "model") if given is None else copy.deepcopy(given)
        model = in_precision(model, self.settings)
        with targets.blamed_on(f"Loading {self.folder.path / 'best.pt'}"):
            model.load_state_dict(torch.load(self.folder.path / "best.pt", weights_only=True))
        return model.eval()

    def test_metrics(self) -> tuple[dict[str, float], list[str]]:
        """On the data that the settings name, prepared with what was fitted in training. Also returns notes."""
        if self.settings.choices["data"] == "python":
            raise ConfigError("This run got its data from Python, so no command can read it again.")
        model, settings = self.best_model(), self._settings_for_testing()
        with self._users_modules(), contextlib.chdir(self.folder.home()):
            job = build_job(settings, {"model": model}, self.fitted)
            if not len(job.data.test):
                raise ConfigError("This run has no test part. Name new data with data.path=….")
            # Other rows in the same file would put training samples into the test part.
            is_the_runs_own = not any(key.startswith(("data.", "split.", "trainer.precision")) for key in self._typed)
            if is_the_runs_own and settings.trainer.check_data and (self.folder.path / "fingerprint.json").exists():
                now = isolated(lambda: fingerprint(job, self.folder.path))
                # A reader that need not fit anything may leave the training part empty.
                now = {what: mark for what, mark in now.items() if "train samples" not in what}
                refuse_other_data(self.folder.read("fingerprint.json")["marks"], now)
            world = World()
            with targets.blamed_on("Evaluating"):
                metrics = evaluate(Worker.of(job, world, Feed(job, world), StopFlag(), print), "test")
        return metrics or {}, [*job.notes, f"Evaluated on {len(job.data.test):,} samples."]

    def _settings_for_testing(self) -> Settings:
        """A new `data.path` is scored whole, and without the run's own list and parts, unless the command says so."""
        if "data.path" not in self._typed:
            return self.settings
        stale = [name for name in self.settings.data if name in _OF_THE_OLD_DATA and f"data.{name}" not in self._typed]
        changes: dict[str, Any] = {"data": self.settings.data | dict.fromkeys(stale)}
        if not any(key.startswith("split.") for key in self._typed):
            changes["split"] = self.settings.split.model_copy(update={"test": 1.0})
        return self.settings.model_copy(update=changes)

    def predict(self, source: str, output: Path) -> tuple[int, list[str]]:
        """Returns how many predictions were written, and notes on how the input was read."""
        if not output.absolute().parent.is_dir():
            raise ConfigError(f"--output {output}: there is no folder {output.parent}.")
        named = [Path(match).resolve() for match in (source, *glob.glob(source, recursive=True))]  # noqa: PTH207
        if output.exists() and any(output.resolve().is_relative_to(path) for path in named):
            raise ConfigError(f"--output {output} would overwrite the input, or a file in it. Choose another name.")
        notes, model, queries = self.check_can_predict(), self._model, self._queries(source, output)
        with self._users_modules(), targets.blamed_on(f"Predicting from {source}"), torch.no_grad():
            count = queries.write(self._answer(model, inputs) for inputs in queries.inputs)
        return count, notes + queries.notes

    def keys_for_predicting(self) -> dict[str, Any]:
        """Those of `data` that the reader's `read_queries` takes."""
        reader = self.reader
        with self._users_modules():
            read_queries = getattr(importlib.import_module(reader), "read_queries", None)
        if read_queries is None:
            raise ConfigError(f"{reader} has no read_queries function, so it cannot predict. Use exptrain.load().")
        wanted = inspect.signature(read_queries).parameters.keys() - {"source", "output", "fitted"}
        return {name: value for name, value in self.settings.data.items() if name in wanted}

    def _queries(self, source: str, output: Path) -> Queries:
        reader, spec = self.reader, self.keys_for_predicting()
        offered = {"source": source, "output": output, "fitted": self.fitted, "collate": self.settings.loader.collate}
        with self._users_modules():
            return targets.build(spec | {"_target_": f"{reader}.read_queries"}, "data", **offered)  # type: ignore[no-any-return]

    def _answer(self, model: nn.Module, inputs: Any) -> Tensor:
        answer = model(cast(inputs, dtype_of(self.settings)))
        answer = answer[0] if isinstance(answer, tuple | list) else answer
        if self.fitted.task == "classification" and answer.ndim == 1:
            answer = answer[None]
        if self.settings.task.outputs == "probabilities" or self.fitted.task not in ("classification", "binary"):
            return answer  # type: ignore[no-any-return]
        return answer.softmax(1) if self.fitted.task == "classification" else answer.sigmoid()  # type: ignore[no-any-return]

    @contextlib.contextmanager
    def _users_modules(self) -> Iterator[None]:
        """Makes the modules in the directory where the run was started importable, after all others."""
        home = str(self.folder.home())
        sys.path.append(home)
        try:
            yield
        finally:
            sys.path.pop(max(index for index, entry in enumerate(sys.path) if entry == home))

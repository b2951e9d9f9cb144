"""What `mlflow.pyfunc.load_model` loads. Exported models name this module, so it stays where it is."""

import importlib
import logging
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from exptrain.errors import ConfigError
from exptrain.export.formats import request_format
from exptrain.inference.predict import predict
from exptrain.inference.saved_run import SavedRun
from exptrain.tracking.models import bad_request


class Served:
    def __init__(self, folder: str | Path, error_type: Callable[[str], Exception] = ConfigError) -> None:
        self._error_type = error_type
        self._run = run = SavedRun(folder)
        self.format, self._lock = request_format(run), threading.Lock()
        run.settings = run.settings.model_copy(update={"data": run.settings.data | self.format.data_overrides()})

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> Any:
        with self._lock, tempfile.TemporaryDirectory(prefix="exptrain-") as scratch:
            source, output = Path(scratch, self.format.source_name), Path(scratch, self.format.output_name)
            try:
                self.format.write(model_input, source)
                _, notes = predict(self._run, str(source), output)
            except ConfigError as error:
                raise self._error_type(str(error).replace(str(source), "the input")) from error.__cause__
            for note in notes:
                logging.getLogger("exptrain").warning(note.replace(str(source), "the input"))
            return self.format.read(output)


def _load_pyfunc(folder: str) -> Served:
    # Imports the user's modules now, while MLflow has the model's copies of them first on `sys.path`.
    for name in SavedRun(folder).folder.summary()["modules"]:
        found = Path(importlib.import_module(name).__file__ or "")
        carried = Path(folder).parents[1].joinpath("code", *name.split("."))
        carried = carried / "__init__.py" if carried.is_dir() else carried.with_name(found.name)
        if not carried.is_file() or carried.read_bytes() != found.read_bytes():
            raise ConfigError(f"This process has imported another module {name}, {found}. Load the model in a new one.")
    return Served(folder, bad_request)

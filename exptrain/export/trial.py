"""Tries a model that is being exported on a real input."""

import contextlib
import pickle
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from exptrain.config import targets
from exptrain.config.hydra_job import environment_of
from exptrain.data.arrays.predictions import input_record
from exptrain.data.base import samples_of
from exptrain.data.loading.nested import map_leaves
from exptrain.data.queries import WholeBatch
from exptrain.errors import ConfigError
from exptrain.export import code
from exptrain.export.formats import Arrays
from exptrain.export.served import Served
from exptrain.inference.forward import prediction_for
from exptrain.inference.predict import predict
from exptrain.inference.saved_run import SavedRun
from exptrain.storage.folder import RunFolder
from exptrain.system.process import isolated
from exptrain.tracking.models import Fields
from exptrain.training.job import build_job

_NAME_AN_EXAMPLE = "--example FILE names an input to try, as predict takes it."


class Trial(NamedTuple):
    modules: dict[str, Path]
    """The user's modules that predicting imported."""
    fields: Fields | None
    response: Any
    notes: list[str]


class RealSample(NamedTuple):
    batch: Any
    """The sample as the run's loader passed it on."""
    sample: Any
    """None if a `loader.collate_fn` that the exported model leaves out has changed it."""


def try_out(run: SavedRun, stripped: RunFolder, example: Path | None) -> Trial:
    """On `example`, or else on a sample of the run's data. Raises if the model cannot predict."""
    real, notes = None, []
    if not example:
        # In a process of its own, so that the modules which only read the data are not carried along.
        found = isolated(lambda: _real_sample(run), may_take_long=True)
        if isinstance(found, str):
            notes.append(f"It was not tried on the run's data: {found.rstrip('.')}. {_NAME_AN_EXAMPLE}")
        else:
            real = found
            if run.settings.data.get("prepare") and run.has_own_data:
                notes.append(f"It was tried on a sample, but data.prepare was not. {_NAME_AN_EXAMPLE}")
    return isolated(lambda: _predict_once(run, stripped, example, real))._replace(notes=notes)


def _real_sample(run: SavedRun) -> bytes | str:
    """A `RealSample`, or why there is none. It is pickled, since its classes may be in modules of the user's."""
    if run.settings.choices["data"] == "python":
        return "that came from Python"
    trained = SavedRun(run.folder.path)
    with trained.users_modules(), contextlib.chdir(trained.working_directory):
        try:
            with targets.blamed_on("Reading it", quiet=True):
                job = build_job(trained.settings, {"model": run.best_model()}, trained.saved_fit)
                name, part = next((name, part) for name, part in reversed([*job.data.parts()]) if len(part))
                batch = job.readers[name].read(part.rows[:1], epoch=-1)
                [sample] = samples_of(part.dataset, part.rows[:1].tolist())
                loader = trained.settings.loader
                is_collated_alike = run.settings.loader.collate_fn == loader.collate_fn
                real = RealSample(batch if loader.collate else batch[0], sample if is_collated_alike else None)
                # A view would be pickled with all of the data set's tensor.
                return pickle.dumps(map_leaves(real, lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf))
        except ConfigError as error:
            return str(error)


def _predict_once(original: SavedRun, stripped: RunFolder, example: Path | None, pickled: bytes | None) -> Trial:
    with (
        environment_of(original.settings),
        contextlib.chdir(original.folder.home()),
        (run := SavedRun(stripped.path)).users_modules(),
    ):
        run.best_model()
        request = _try_example(run, example) if example else None
        served = Served(stripped.path)
        if pickled:
            real = pickle.loads(pickled)
            _try_batch(run, real.batch, original.settings.task.has_own_step)
            request = None if real.sample is None else served.format.request_of(real.sample)
        request = served.format.example() if request is None else request
        response = None if request is None else served.predict(request)
    return Trial(code.users_modules(), served.format.fields(), response, [])


def _try_batch(run: SavedRun, batch: Any, has_own_step: bool) -> None:
    try:
        with targets.blamed_on("Calling the model on a sample of the run's data"):
            prediction_for(run, WholeBatch(batch))
    except ConfigError as error:
        if not has_own_step:
            raise
        raise ConfigError(f"{str(error).rstrip('.')}. If the model takes other inputs, {_NAME_AN_EXAMPLE}") from None


def _try_example(run: SavedRun, example: Path) -> Any:
    """Predicts from the file. If it holds arrays, they define the signature, and the first is returned as a request."""
    served, seen = Served(run.folder.path).format, list[Any]()
    run.model.register_forward_pre_hook(lambda _, arguments: None if seen else seen.extend(arguments))
    with tempfile.TemporaryDirectory(prefix="exptrain-") as scratch:
        output = Path(scratch, served.output_name)
        predict(run, str(example), output if output.suffix or example.is_dir() else output.with_suffix(".png"))
    if type(served) is not Arrays or not run.has_own_data or not isinstance(seen[0], Tensor):
        return None
    first = seen[0][0] if run.settings.loader.collate else seen[0]
    if not run.fitted.preprocessing.get("input_shape"):
        record = run.fitted.preprocessing | input_record(first.shape, first.is_floating_point(), is_fixed=False)
        run.folder.write("preprocessing.json", run.folder.read("preprocessing.json") | {"data": record})
    return first[None].numpy()

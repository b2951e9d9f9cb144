"""`exptrain export`: writes a folder that MLflow can load and serve without the run's folder."""

import copy
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from exptrain.config.resolved import flatten
from exptrain.config.variables import own_keys, variables_of, without
from exptrain.errors import ConfigError
from exptrain.export import code
from exptrain.export.trial import try_out
from exptrain.inference.predict import check_can_predict, data_keys_for_predicting
from exptrain.inference.saved_run import SavedRun
from exptrain.storage.folder import FORMAT, RunFolder
from exptrain.tracking import models

_LOADER = "exptrain.export.served"


def export(
    path: str | Path,
    overrides: Sequence[str] = (),
    output: Path | None = None,
    further_code: Sequence[Path] = (),
    example: Path | None = None,
) -> tuple[Path, list[str]]:
    """Returns the model's folder, and notes."""
    run = SavedRun(path, overrides)
    run = run.for_input(example) if example else run
    output, notes = (output or run.folder.path / "model").absolute(), check_can_predict(run)
    if run.settings.choices["model"] == "python":
        raise ConfigError("This run got its model from Python, so nothing can build it again. Use model=custom.")
    is_ours = (output / "MLmodel").is_file() and _LOADER in (output / "MLmodel").read_text()
    if output.exists() and not is_ours and (not output.is_dir() or any(output.iterdir())):
        raise ConfigError(f"{output} is in use. Choose another --output.")
    for missing in (extra for extra in further_code if not extra.exists()):
        raise ConfigError(f"--code: there is no {missing}.")
    if example and not example.exists():
        raise ConfigError(f"--example: there is no {example}.")
    if not output.parent.is_dir():
        raise ConfigError(f"--output {output}: there is no folder {output.parent}.")

    with tempfile.TemporaryDirectory(prefix=".export-", dir=output.parent) as name:
        scratch = Path(name)
        stripped = _stripped_copy(run, scratch / "run")
        modules, fields, prediction, trial_notes = try_out(run, stripped, example and example.absolute())
        stripped.write("summary.json", stripped.summary() | {"modules": _named_in(stripped.config(), modules)})
        code.copy_code(modules, scratch / "code")
        carried = [*(scratch / "code").iterdir(), *further_code]
        models.save(scratch / "model", _LOADER, stripped.path, carried, code.requirements(modules), fields, prediction)
        if output.exists():
            output.rename(scratch / "before")
        (scratch / "model").rename(output)
    if modules:
        notes.append(f"It carries your modules {', '.join(sorted(modules))}.")
    if names := ", ".join(run.settings.hydra.job.env_set):
        notes.append(
            f"It does not carry hydra.job.env_set. If your model reads {names}, export that where it is served."
        )
    if not fields:
        notes.append("It has no signature, since the run's samples do not begin with an array that is the input.")
    return output, notes + trial_notes


def _stripped_copy(run: SavedRun, path: Path) -> RunFolder:
    """A run's folder with only what predicting needs, and no path or address of this machine."""
    folder, config = RunFolder.create(path, renumber=False), copy.deepcopy(run.config.stored)
    needed = {"_target_", *data_keys_for_predicting(run)} - {"list"}
    needed |= {"prepare"} if run.has_own_data else set()
    config["data"] = {key: value for key, value in config["data"].items() if key in needed}
    config["task"] |= {"loss": None, "step": None, "metrics": None, "phases": None}
    config["hooks"] = dict.fromkeys(config["hooks"])
    config["loader"]["sampler"] = None
    config["tracking"] |= {"uri": None, "experiment": "exptrain", "run_name": None}
    config["trainer"] |= {"weights": None, "skip_weights": None}
    # best.pt replaces the pretrained weights, but for these two they also switch on a scaling of the input.
    if config["choices"]["model"] == "torchvision" and config["model"]["name"] not in ("googlenet", "inception_v3"):
        config["model"]["weights"] = None
    config.pop("hydra", None)
    folder.write_config(without(config, own_keys(config) - variables_of(config)))
    summary = {"format": FORMAT, "status": "finished", "directory": ".", "precision": run.settings.trainer.precision}
    folder.write("summary.json", summary)
    fitted = {key: value for key, value in run.fitted.preprocessing.items() if key != "list"}
    saved = {"task": run.fitted.task, "classes": run.fitted.classes, "data": fitted}
    folder.write("preprocessing.json", run.folder.read("preprocessing.json") | saved)
    shutil.copyfile(run.folder.path / "best.pt", path / "best.pt")
    return folder


def _named_in(config: dict[str, Any], modules: Iterable[str]) -> list[str]:
    named = str(list(flatten({section: config[section] for section in ("model", "data", "loader")})))
    return [name for name in modules if f"'{name}." in named]

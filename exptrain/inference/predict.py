"""`exptrain predict`: the run's reader prepares the inputs and writes the predictions, and the model runs between."""

import glob
from pathlib import Path
from typing import Any

from exptrain.config import targets
from exptrain.errors import ConfigError
from exptrain.inference.forward import predictions_for
from exptrain.inference.saved_run import SavedRun
from exptrain.training.device import gpus_hidden


@gpus_hidden()
def predict(run: SavedRun, source: str, output: Path) -> tuple[int, list[str]]:
    """Returns how many predictions were written, and notes on how the input was read."""
    if not output.absolute().parent.is_dir():
        raise ConfigError(f"--output {output}: there is no folder {output.parent}.")
    named = [Path(match).resolve() for match in (source, *glob.glob(source, recursive=True))]  # noqa: PTH207
    if output.exists() and any(output.resolve().is_relative_to(path) for path in named):
        raise ConfigError(f"--output {output} would overwrite the input, or a file in it. Choose another name.")
    run = run.for_input(source)
    notes, model = check_can_predict(run), run.model
    spec = data_keys_for_predicting(run) | {"_target_": f"{run.reader}.read_queries"}
    offered = {"source": source, "output": output, "fitted": run.fitted, "collate": run.settings.loader.collate}
    offered |= {"prepare_sample": run.prepare, "collate_fn": run.collate_fn}
    with run.users_modules():
        request = targets.build(spec, "data", **offered)
        with targets.blamed_on(f"Predicting from {source}"):
            count = request.write(predictions_for(run, request.inputs))
    return count, notes + run.notes_on_source(model) + request.notes


def check_can_predict(run: SavedRun) -> list[str]:
    """Returns notes for the user."""
    if run.settings.loader.collate_fn and not (run.prepare or run.has_dict_samples):
        whole_samples = "Name a function that makes whole samples with data.prepare=…. " * run.has_own_data
        raise ConfigError(
            "This run's batches went through loader.collate_fn, which cannot be given inputs alone. "
            f"{whole_samples}If the inputs will come as the model takes them, add loader.collate_fn=null. "
            "Otherwise use exptrain.load()."
        )
    if run.task_is_a_guess and run.settings.task.kind == "auto" and run.fitted.task == "classification":
        return ["The model's outputs are read as class scores. For plain values, add task.kind=regression."]
    if run.task_is_a_guess and run.settings.task.kind == "auto" and run.settings.task.phases:
        return ["The model's outputs are written as they are. For labels, add task.kind=classification."]
    return []


def data_keys_for_predicting(run: SavedRun) -> dict[str, Any]:
    """The run's `data.*` values that its reader's `read_queries` takes as arguments."""
    if not (read_queries := run.reader_attribute("read_queries")):
        raise ConfigError(f"{run.reader} has no read_queries function, so it cannot predict. Use exptrain.load().")
    wanted = targets.parameters_of(read_queries).keys() - {"source", "output", "fitted"}
    return {name: value for name, value in run.settings.data.items() if name in wanted}

"""`exptrain evaluate`: the best model's metrics on the test part, or on new data."""

import contextlib

from exptrain.config import targets
from exptrain.config.settings import Settings
from exptrain.errors import ConfigError
from exptrain.inference.saved_run import SavedRun
from exptrain.system.flags import StopFlag
from exptrain.system.process import isolated
from exptrain.tasks.base import Position
from exptrain.training.device import gpus_hidden
from exptrain.training.evaluation import evaluate
from exptrain.training.job import build_job
from exptrain.training.prepare.fingerprint import fingerprint, refuse_other_data
from exptrain.training.worker import Worker
from exptrain.world.base import World


@gpus_hidden()
def evaluate_run(run: SavedRun) -> tuple[dict[str, float], list[str]]:
    """Returns the metrics, and notes for the user. The data gets the preprocessing that was fitted in training."""
    if run.settings.choices["data"] == "python":
        raise ConfigError("This run got its data from Python, so no command can read it again.")
    model, settings = run.best_model(), _settings_for_testing(run)
    with run.users_modules(), contextlib.chdir(run.working_directory):
        job = build_job(settings, {"model": model}, run.saved_fit)
        if not len(job.data.test):
            raise ConfigError("This run has no test part. Name new data with data.path=….")
        # If the run's own file has changed, splitting it again would put training samples into the test part.
        is_same_data = not any(key.startswith(("data.", "split.", "trainer.precision")) for key in run.overridden)
        if is_same_data and settings.trainer.check_data and (run.folder.path / "fingerprint.json").exists():
            now = isolated(lambda: fingerprint(job.settings, job.whole_data, job.readers, run.folder.path))
            # A reader that need not fit anything may leave the training part empty.
            now = {what: mark for what, mark in now.items() if "train samples" not in what}
            refuse_other_data(run.folder.read("fingerprint.json")["marks"], now)
        world, summary = World(), run.folder.summary()
        job.task.position = Position(summary["steps"], max(-(-summary["steps"] // summary["steps_per_epoch"]), 1))
        with targets.blamed_on("Evaluating"):
            metrics = evaluate(worker := Worker.of(job, world, job.feed(world), StopFlag(), print), "test") or {}
    unlisted = (name for name in worker.found.many_values if not any(key.startswith(f"{name}/") for key in metrics))
    notes = [*job.notes, *(f"task.metrics.{name} has too many values to print." for name in unlisted)]
    return metrics, [*notes, *run.notes_on_source(model), f"Evaluated on {len(job.data.test):,} samples."]


def _settings_for_testing(run: SavedRun) -> Settings:
    """All of a new `data.path` is the test part, and the run's other paths are dropped, unless overrides set them."""
    if "data.path" not in run.overridden:
        return run.settings
    stale = [name for name in ("val_path", "test_path", "list") if f"data.{name}" not in run.overridden]
    data = {name: None if name in stale else value for name, value in run.settings.data.items()}
    settings = run.settings.model_copy(update={"data": data})
    if "trainer.eval_samples" not in run.overridden:
        settings = settings.changed("trainer", eval_samples=None)
    return settings if any(key.startswith("split.") for key in run.overridden) else settings.changed("split", test=1.0)

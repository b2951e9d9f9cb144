"""The runs, sweeps, store and model that release 0.1.0 wrote give what they gave in that release."""

import pickle
import re
import shutil
import warnings
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from packaging.version import Version
from PIL import Image

from tests.harness import Command, Run, assert_close
from tests.released import frozen
from tests.released.frozen import finish, forked

RUNS = [
    *("digits-mlp-single", "mnist-cnn-batchnorm-ddp_cpu", "cifar10-torchvision-prefetch", "image_folder-cnn-ddp_gpu"),
    *("superres-espcn-local_sgd", "files-conv1d-diloco", "hdf5-rnn-hogwild", "table-mlp-ddp_cpu-sliced"),
    *("table-mlp-gossip", "timeseries-dlinear-auto", "trees-tree_lstm-pool", "list-custom-fedavg"),
    *("stream-custom-pool-sync", "interrupted-SIGTERM", "interrupted-SIGKILL", "list-chronological-fedavg"),
]
CASES = [  # The release misread most of these. A run must go on reading its data as it began.
    *("category-as-date", "decimal-comma-parquet", "dim-images", "eval-part", "headerless-wrong-target"),
    *("label-full-stop", "label-loses-letter", "partitioned-parquet", "trend-default-model", "uint8-hdf5"),
    "virtual-hdf5",
]


def close_to(expected, tolerance=1e-9):
    return pytest.approx(expected, rel=tolerance, abs=tolerance)


def assert_same_table(ours, theirs):
    """Labels are compared as text, since `01` is not `1`."""
    ours, theirs = (pd.read_csv(file, dtype=str, keep_default_na=False) for file in (ours, theirs))
    assert (list(ours), len(ours)) == (list(theirs), len(theirs))
    for name in theirs:
        if theirs[name].str.fullmatch(r"-?\d+(\.\d+|(\.\d+)?e.\d+)").any():
            assert list(map(float, ours[name])) == close_to(list(map(float, theirs[name]))), name
        else:
            assert list(ours[name]) == list(theirs[name]), name


def assert_same_images(ours, theirs):
    names = sorted(file.name for file in theirs.iterdir())
    assert sorted(file.name for file in ours.iterdir()) == names
    for name in names:
        np.testing.assert_array_equal(Image.open(ours / name), Image.open(theirs / name))


def assert_as_released(expected):
    run, released, (source, output) = Run("run"), Run("expected"), expected["predict"]
    weights, metrics = forked(frozen.use_best_model, source, output)
    assert_close({name: torch.from_numpy(array) for name, array in weights.items()}, run.weights("best.pt"), 0)
    assert {name: metrics[name] for name in expected["evaluate"]} == close_to(expected["evaluate"])
    (assert_same_table if output.endswith(".csv") else assert_same_images)(Path(output), released.dir / output)

    finish("resume", "run", *expected["resume"])
    assert (run.summary["status"], run.summary["steps"]) == ("finished", expected["steps"])
    for name in ("last.pt", "best.pt"):
        assert_close(run.weights(name), released.weights(name))
    assert run.series("val/loss") == close_to(expected["val/loss"])


@pytest.mark.parametrize("name", RUNS)
def test_a_run_loads_evaluates_predicts_and_resumes(name):
    assert_as_released(frozen.unpack(name))


@pytest.mark.skipif(not frozen.CASES.is_dir(), reason="../shared/cases/files is not here")
@pytest.mark.parametrize("name", CASES)
def test_a_run_on_awkward_files_goes_on_as_it_began(name):
    checksum, expected = frozen.copy_case(name), frozen.unpack(f"case-{name}")
    if checksum != expected["made"]:
        warnings.warn("The installed libraries write this data as other bytes, so it is not checked.", stacklevel=1)
        config = Path("run/config.yaml")
        config.write_text(config.read_text().replace("check_data: true", "check_data: false"))
    if name in ("dim-images", "label-full-stop", "trend-default-model", "uint8-hdf5"):
        finish("rerun", "run", "hydra.run.dir=again")
        assert_close(Run("again").weights(), Run("run").weights(), 1e-6)
    assert_as_released(expected)


REPEATING = [name for name in RUNS if not re.search("hogwild|pool|interrupted", name)]


@pytest.mark.parametrize(
    "name", [name if "table" in name else pytest.param(name, marks=pytest.mark.thorough) for name in REPEATING]
)
def test_a_rerun_trains_what_the_release_trained(name):
    """The initial weights are drawn in fp32, whose last bit may differ between processors."""
    frozen.unpack(name)
    finish("rerun", "run", "hydra.run.dir=again")
    assert_close(Run("again").weights(), Run("run").weights(), 1e-6)


def test_sliced_optimizer_state_resumes_on_another_number_of_workers():
    finish("resume", "run", *frozen.unpack("table-mlp-ddp_cpu-sliced")["resume"], "strategy.workers=1")
    assert_close(Run("run").weights(), Run("expected").weights())


def test_an_old_fingerprint_still_notices_other_values():
    """The file is named inside a list, so only the data set's own arrays show the change."""
    expected = frozen.unpack("list-custom-fedavg")
    x, y = torch.load("a.pt")
    torch.save([x + 0.1, y], "a.pt")
    command = Command("resume", "run", *expected["resume"])
    assert command.wait() == 2
    assert "The data has changed" in command.output


def assert_ranked(expected, tolerance=1e-9):
    assert forked(frozen.ranking) == [[name, close_to(value, tolerance)] for name, value in expected]


def assert_stored(expected):
    stored = forked(frozen.stored_runs)
    assert stored.keys() == expected.keys()
    for identity, theirs in expected.items():
        ours = stored[identity]
        assert (ours["status"], ours["parent"]) == (theirs["status"], theirs["parent"])
        assert ours["val/loss"] == [close_to(point) for point in theirs["val/loss"]]
        assert set(ours["artifacts"]) >= set(theirs["artifacts"]) - {"curves.png", "comparison.png"}


@pytest.mark.skipif(Version(version("mlflow")) < Version("3.18"), reason="MLflow 3.18 wrote this store")
def test_a_grid_resumes_into_its_mlflow_store():
    expected = frozen.unpack("grid")
    assert_ranked(expected["compare"])
    assert_stored(expected["store"])
    finish("resume", "run", *expected["resume"])
    for number in (0, 1):
        assert_close(Run(f"run/{number}").weights(), Run(f"expected/{number}").weights())
    assert_ranked(expected["compare after resuming"])
    assert_stored(expected["store after resuming"])


def test_a_search_goes_on_with_a_further_trial():
    expected = frozen.unpack("search")
    assert_ranked(expected["compare"])
    finish("resume", "run", *expected["resume"])
    # The new trial's initial weights are fp32, whose last bit may differ between processors.
    for number, tolerance in enumerate((0, 0, 1e-6)):
        assert_close(Run(f"run/{number}").weights(), Run(f"expected/{number}").weights(), tolerance)
    assert_ranked(expected["compare after resuming"], 1e-6)
    assert "per_site: false" in Path("run/2/config.yaml").read_text()  # It splits the data as its rivals did.


def test_an_exported_model_predicts_with_the_installed_exptrain():
    """A process that has imported exptrain uses that, and not the copy that the model carries."""
    frozen.unpack("export")
    shutil.rmtree("model/code/exptrain")
    forked(frozen.served, "model", "rows.csv").to_csv("predicted.csv", index=False)
    assert_same_table("predicted.csv", "expected/predicted.csv")


def test_a_queued_slurm_job_unpickles():
    expected = frozen.unpack("slurm-job")
    job = pickle.loads(Path("job.pkl").read_bytes())
    assert callable(job)
    assert {name: getattr(job, name) for name in expected} == expected | {"path": Path("run")}

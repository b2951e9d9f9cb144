"""Slurm's keys and variables, tested without a running Slurm."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from mlflow import MlflowClient

from exptrain import cli
from tests.harness import ROOT, Command, Run, own


@pytest.mark.parametrize(
    ("words", "told"),
    [
        ("hydra/launcher=slurm", "Add -m"),
        ("hydra/launcher=submitit_slurm", "Add -m"),
        ("-m hydra/launcher=slurm", "needs sbatch"),
        ("-m hydra/launcher=slurm hydra.launcher.node=2", "Did you mean nodes?"),
        ("-m hydra/launcher=slurm hydra.launcher.nodes=0", "hydra.launcher.nodes=0"),
        ("-m hydra/launcher=slurm hydra.launcher.nodes=1,2", "hydra.launcher.nodes"),
        ("-m hydra/launcher=slurm hydra.launcher.additional_parameters.clusters=far", "another cluster"),
        ("-m hydra/launcher=slurm hydra.sweep.dir=100%", "as a pattern"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(words, told, monkeypatch, capsys):
    monkeypatch.setenv("PATH", "")
    assert cli.main(words.split()) == 2
    assert told in capsys.readouterr().err
    assert not list(Path().iterdir())


def test_the_missing_extra_is_named():
    Path("hydra_plugins").mkdir()
    Path("hydra_plugins/__init__.py").touch()  # Hides the installed plugins.
    words = [sys.executable, "-m", "exptrain", "-m", "hydra/launcher=slurm"]
    ended = subprocess.run(words, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True)
    assert ended.returncode == 2
    assert "pip install hydra-submitit-launcher" in ended.stderr


def test_a_job_leaves_sqlite_on_a_network_file_system_to_sync():
    store = Path("shared/mlflow.db").absolute()

    def in_a_job_on_nfs():
        os.environ["SLURM_JOB_ID"] = "7"
        nfs = SimpleNamespace(mountpoint=str(store.parent), fstype="nfs4", opts="rw")
        mounts = [*psutil.disk_partitions(all=True), nfs]
        psutil.disk_partitions = lambda all: mounts

    words = [*own(), "tracking.enabled=true", f"tracking.uri={store}", "hydra.run.dir=run"]
    command = Command(*words, before=in_a_job_on_nfs)
    assert command.wait() == 0
    assert "Set tracking.uri to a server, or deliver from the login node with: exptrain sync" in command.output
    assert not store.exists()
    assert Command("sync", "run").wait() == 0
    run = Run("run")
    delivered = MlflowClient(f"sqlite:///{store}").get_run(run.summary["mlflow"]["run_id"])
    assert delivered.data.metrics["val/loss"] == run.series("val/loss")[-1]


@pytest.mark.parametrize("folder", [[], ["hydra.sweep.dir=sweep"]])
def test_a_sweep_in_a_requeued_job_finds_its_folder_again(folder):
    for requeues in "01":
        job = {"SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": requeues}
        command = Command("-m", *own(), "seed=0,1", *folder, before=lambda job=job: os.environ.update(job))
        assert command.wait() == 0, command.output
        assert len(list(Path().rglob("sweep.json"))) == 1

import os
import re
import signal
import subprocess
import urllib.request
from pathlib import Path

import psutil
import pytest
import torch
from mlflow import MlflowClient

from tests.harness import Command, Run, assert_close, own, train, wait_until

TRACKED = "tracking.enabled=true"


def client_of(run):
    return MlflowClient(run.summary["mlflow"]["tracking_uri"]), run.summary["mlflow"]["run_id"]


def test_one_run_holds_the_whole_record():
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "Start"], check=True)
    run = train(*own(), TRACKED, "strategy=ddp_cpu", "strategy.workers=2", "trainer.log_every_steps=2")
    client, run_id = client_of(run)
    (tracked,) = client.search_runs([client.get_experiment_by_name("exptrain").experiment_id])
    assert (tracked.info.run_id, tracked.info.status) == (run_id, "FINISHED")
    assert {"strategy": "ddp_cpu", "optimizer.lr": "0.02", "trainer.epochs": "2"}.items() <= tracked.data.params.items()
    assert tracked.data.tags["git.commit"] == subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    assert torch.__version__.startswith(tracked.data.tags["version.torch"])
    assert tracked.data.tags["hardware.processor"]
    for name in ("train/loss", "rank_loss/0", "rank_loss/1", "val/loss", "lr", "perf/samples_per_s", "best/val_loss"):
        history = sorted((point.step, point.value) for point in client.get_metric_history(run_id, name))
        assert history == [(row["step"], row[name]) for row in run.rows if name in row] != []
    assert_close(
        torch.load(client.download_artifacts(run_id, "best.pt", "."), weights_only=True), run.weights("best.pt"), 0
    )
    assert [file.path for file in client.list_artifacts(run_id, "checkpoints")] == ["checkpoints/last.pt"]
    assert not Path("mlruns").exists()


@pytest.mark.new_store
def test_runs_that_start_together_on_a_new_store_and_one_fails():
    commands = [Command(*own(), TRACKED), Command(*own("TroubledNet"), "model.how=raise", TRACKED)]
    assert [command.wait() for command in commands] == [0, 1]
    statuses = {}
    for run in map(Run, Path("outputs").glob("2*/*")):
        client, run_id = client_of(run)
        statuses[run.summary["status"]] = client.get_run(run_id)
    assert statuses["finished"].info.status == "FINISHED"
    assert statuses["failed"].info.status == "FAILED"
    assert "my own mistake" in statuses["failed"].data.tags["error"]


@pytest.mark.new_store
def test_an_awkward_path_and_a_deleted_experiment(monkeypatch):
    Path("what? 100%20 é").mkdir()
    monkeypatch.chdir("what? 100%20 é")
    client, run_id = client_of(train(*own(), TRACKED))
    client.delete_experiment(deleted := client.get_run(run_id).info.experiment_id)
    command = Command(*own(), TRACKED, "hydra.run.dir=second")
    assert command.wait() == 0
    assert "in the experiment 'exptrain (2)', since 'exptrain' is deleted" in command.output
    client, run_id = client_of(Run("second"))
    assert client.get_experiment(deleted).lifecycle_stage == "deleted"
    living = client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])
    assert [run.info.run_id for run in living] == [run_id]
    assert client.get_run(run_id).info.status == "FINISHED"
    assert "best.pt" in [file.path for file in client.list_artifacts(run_id)]
    assert Path("outputs/mlflow.db").stat().st_size > 0


def test_ui_prints_a_link_to_the_runs_and_listens_on_loopback():
    assert Command("ui").wait() == 2
    client, run_id = client_of(train(*own(), TRACKED))
    command = Command("ui", "--port", "0")
    try:
        link = wait_until(lambda: re.search(r"(http://127.0.0.1:\d+)/#/experiments/(\d+)/runs", command.output), 120)
        assert link[2] == client.get_run(run_id).info.experiment_id
        with urllib.request.urlopen(f"{link[1]}/api/2.0/mlflow/runs/get?run_id={run_id}") as answer:
            assert "FINISHED" in answer.read().decode()
        ours = {process.pid for process in command.living()}
        sockets = [one for one in psutil.net_connections() if one.pid in ours and one.status == "LISTEN"]
        assert {socket.laddr.ip for socket in sockets} == {"127.0.0.1"}
    finally:
        os.kill(command.pid, signal.SIGTERM)
    assert command.wait() == 143
    assert not command.living()

"""Every point reaches MLflow exactly once, and no secret reaches anything."""

import contextlib
import json
import os
import signal
from pathlib import Path

import pytest
from mlflow import MlflowClient

import exptrain
from exptrain import cli
from exptrain.config.secrets import Redactor, usable_without_login, without_login
from exptrain.tracking.store import open_store
from exptrain.tracking.sync import sync_dead_runs
from tests.harness import Command, Run, own, train, wait_until
from tests.tracking.servers import PASSWORD, MlflowServer, postgresql

TRACKED = [*own(), "tracking.enabled=true", "hydra.run.dir=run", "trainer.log_every_steps=2"]


def assert_delivered(uri, status="FINISHED"):
    client, run = MlflowClient(uri), Run("run")
    (tracked,) = client.search_runs([client.get_experiment_by_name("exptrain").experiment_id])
    assert (tracked.info.run_id, tracked.info.status) == (run.summary["mlflow"]["run_id"], status)
    names = {name for row in run.rows for name in row} - {"step", "epoch", "time"}
    assert names == tracked.data.metrics.keys()
    for name in names:
        history = sorted((point.step, point.value) for point in client.get_metric_history(tracked.info.run_id, name))
        assert history == [(row["step"], row[name]) for row in run.rows if name in row]
        assert len(dict(history)) == len(history)
    assert "best.pt" in [file.path for file in client.list_artifacts(tracked.info.run_id)]
    return tracked


def files_with(secret):
    return [path for path in Path().rglob("*") if path.is_file() and secret.encode() in path.read_bytes()]


@pytest.mark.timeout(400)
@pytest.mark.parametrize("backend", [pytest.param("sqlite", marks=pytest.mark.thorough), "postgresql"])
def test_a_server_that_goes_away_and_comes_back(backend):
    with postgresql() if backend == "postgresql" else contextlib.nullcontext("sqlite:///server.db") as store:
        server = MlflowServer(store)
        try:
            server.start()
            command = Command(*TRACKED, f"tracking.uri={server.uri}", "trainer.epochs=100000", "model.pause=0.01")
            wait_until(lambda: json.loads(Path("run/tracking.json").read_text())["delivered_bytes"])
            server.signal(signal.SIGSTOP)
            frozen_at = Run("run").summary["epochs"]
            wait_until(lambda: Run("run").summary["epochs"] > frozen_at + 40)
            server.stop()
            os.kill(command.pid, signal.SIGINT)
            assert command.wait(15) == 130
            assert "exptrain sync" in command.output
            assert cli.main(["sync", "run"]) == 1

            server.start()
            assert cli.main(["sync", "run"]) == 0
            assert_delivered(server.uri, "KILLED")
            Path("run/tracking.json").unlink()  # As if every answer had been lost.
            assert cli.main(["sync", "run"]) == 0
            assert_delivered(server.uri, "KILLED")
        finally:
            server.stop()


def test_a_run_that_fails_and_resumes_is_one_run_with_each_point_once():
    words = ["model._target_=tests.mine.TroubledNet", "model.how=die", "model.visit=3", "trainer.epochs=3"]
    with pytest.raises(exptrain.TrainingError):
        train(*TRACKED, *words)
    tracked = assert_delivered(exptrain.resume("run", "trainer.epochs=4", quiet=True)["mlflow"]["tracking_uri"])
    assert "error" not in tracked.data.tags
    assert (tracked.data.params["trainer.epochs"], tracked.data.tags["resumed.trainer.epochs"]) == ("3", "4")


def test_a_run_whose_runner_was_killed_does_not_stay_running():
    command = Command(*TRACKED, "trainer.epochs=100000", "model.pause=0.01")
    wait_until(lambda: Run("run").summary["mlflow"]["run_id"] and Run("run").summary["epochs"])
    os.kill(command.pid, signal.SIGKILL)
    wait_until(lambda: not command.living())
    uri = Run("run").summary["mlflow"]["tracking_uri"]
    sync_dead_runs(open_store(uri), uri, ["1"])
    assert Run("run").summary["status"] == "interrupted"
    assert MlflowClient(uri).get_run(Run("run").summary["mlflow"]["run_id"]).info.status == "KILLED"


def test_a_databases_password_reaches_no_file_and_is_asked_for_again(monkeypatch):
    with postgresql() as uri:
        assert Command(*TRACKED, f"tracking.uri={uri}").wait() == 0
        assert Command("resume", "run", "trainer.epochs=3").wait() == 0
        assert Command("sync", "run").wait() == 1
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
        assert Command("sync", "run").wait() == 0
        assert PASSWORD not in str(assert_delivered(uri))
    assert not files_with(PASSWORD)


def test_a_secret_from_the_environment_reaches_no_file_param_or_log(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "hunter2-token")
    monkeypatch.setenv("TASK_ID", "7")
    words = ["data.train._target_=tests.mine.Private", "data.train.token=${oc.env:MY_TOKEN}", "seed=${oc.env:TASK_ID}"]
    assert Command(*TRACKED, *words, "tracking.run_name=with ${data.train.token}").wait() == 1
    assert "$MY_TOKEN was refused" in Run("run").summary["error"]
    Path("allowed").touch()
    monkeypatch.delenv("TASK_ID")
    assert Command("resume", "run").wait() == 0
    assert not files_with("hunter2")


@pytest.mark.parametrize(
    ("uri", "stored", "usable"),
    [
        ("https://me:p@ss/w@host:5000/x", "https://***@host:5000/x", "https://host:5000/x"),
        ("https://token@host", "https://***@host", "https://host"),
        ("postgresql://h/db?password=x&sslmode=require", "postgresql://h/db?password=***&sslmode=require", None),
        ("postgresql://me@host/db", None, None),
        ("sqlite:////home/me@lab/mlflow.db", None, None),
        ("http://127.0.0.1:5000/me@lab", None, None),
        ("https://host/@me/data.csv", None, None),
        ("http://[::1]:5000/me@lab", None, None),
        ("postgresql://bob:2024/pw@host/db", "postgresql://***@host/db", "postgresql://host/db"),
        ("mssql+pyodbc:///?odbc_connect=DSN%3Dx%3BPWD%3Dy", "mssql+pyodbc:///?odbc_connect=***", "mssql+pyodbc:///"),
        ("mssql+pyodbc:///?odbc_connect=DSN=x;Trusted_Connection=yes", None, None),
        ("host=db password=${oc.env:PW} dbname=x", None, None),
        ("see http://host:5000 or write to me@lab", None, None),
    ],
)
def test_logins_are_hidden_and_nothing_else(uri, stored, usable):
    assert without_login(uri) == (stored or uri)
    assert usable_without_login(stored or uri) == (usable or uri.replace("password=x&", ""))


def test_a_secret_is_hidden_in_the_forms_in_which_it_is_printed():
    key = "-----BEGIN-----\nfirst\\hunter2\nsecond-hunter2"
    shown = f"{key} {key!r} {json.dumps(key)} {' '.join(key.split())[:30]}"
    assert "hunter2" not in Redactor({"KEY": key})(shown)

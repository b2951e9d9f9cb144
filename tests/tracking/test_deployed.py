"""A real MLflow server, behind a proxy that limits sizes, rights and rates."""

import base64
import contextlib
import email.utils
import json
import re
import time
import uuid
from pathlib import Path
from urllib.parse import parse_qsl

import pytest
from mlflow import MlflowClient

from exptrain import cli
from tests import head_start
from tests.harness import Command, Run, own, train
from tests.tracking.servers import MlflowServer, Proxy

thorough = pytest.mark.thorough


@pytest.fixture(scope="module")
def server(tmp_path_factory, store_template):
    folder = tmp_path_factory.mktemp("server")
    head_start.copy_store(store_template, folder / "server.db")
    server = MlflowServer(f"sqlite:///{folder}/server.db")
    try:
        with contextlib.chdir(folder):
            server.start()
        yield server
    finally:
        server.stop()


@pytest.fixture
def proxy(server):
    with Proxy(server) as proxy:
        yield proxy


def save_notes(run):
    run.save("notes", "so far, so good")


def tracked(uri, *more):
    """Trains into `run` and an experiment of its own, and returns what the command printed."""
    words = ["tracking.enabled=true", f"tracking.uri={uri}", f"tracking.experiment={uuid.uuid4()}x"]
    command = Command(*own(), *words, "hydra.run.dir=run", "trainer.log_every_steps=2", *more)
    assert command.wait() == 0, command.output
    return command.output


def artifacts_of_the_finished_run(server):
    """Also checks that each point has arrived once."""
    client, run = MlflowClient(server.uri), Run("run")
    run_id = run.summary["mlflow"]["run_id"]
    assert client.get_run(run_id).info.status == "FINISHED"
    for name in ("train/loss", "val/loss", "best/val_loss"):
        history = sorted((point.step, point.value) for point in client.get_metric_history(run_id, name))
        assert history == [(row["step"], row[name]) for row in run.rows if name in row] != []
    return {file.path for file in client.list_artifacts(run_id)}


@pytest.mark.parametrize(("status", "said"), [(413, "best.pt, last.pt"), pytest.param(0, "not all", marks=thorough)])
def test_weights_that_are_too_large_hold_back_nothing_else(server, proxy, status, said):
    offered = []

    def limit_size(request):
        if request.command == "PUT" and request.path.endswith(".pt"):
            offered.append(request.path)
            return status, {}, b"<html>too large</html>"
        return None

    proxy.rule = limit_size
    output = tracked(proxy.uri)
    assert said in output
    assert "exptrain sync" in output
    pictures = {"curves.png", *(path.name for path in Path("run").glob("*.png"))}
    assert artifacts_of_the_finished_run(server) == {"config.yaml", "preprocessing.json", "summary.json", *pictures}
    assert not status or ("(413 " in output and len(offered) == len(set(offered)))
    assert cli.main(["sync", "run"]) == 1

    proxy.rule = lambda request: None
    assert cli.main(["sync", "run"]) == 0
    assert {"best.pt", "last.pt"} <= artifacts_of_the_finished_run(server)


def test_a_store_that_forbids_all_artifacts_gets_the_metrics_and_the_status(server, proxy):
    proxy.rule = lambda request: "/mlflow-artifacts/" in request.path and (403, {}, b"")
    assert "(403 Forbidden)" in tracked(proxy.uri, f"hooks.after_validation={__name__}.save_notes")
    assert list(Path("run/artifacts").iterdir())
    assert artifacts_of_the_finished_run(server) == set()


class RateLimit:
    """Lets six requests pass, then none for a while. It also turns away the first offer of `best.pt`."""

    def __init__(self, headers, seconds):
        self.headers, self.seconds = headers, seconds
        self.passed, self.closed_until, self.early, self.has_seen_best = 0, 0, [], False

    def __call__(self, request):
        is_first_best = request.path.endswith("best.pt") and not self.has_seen_best
        self.has_seen_best |= is_first_best
        if time.time() < self.closed_until:
            self.early.append(request.path)
        elif self.passed < 6 and not is_first_best:
            self.passed += 1
            return None
        self.passed, self.closed_until = 0, time.time() + self.seconds
        return 429, self.headers(), b"slow down"


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        pytest.param(lambda: {"Retry-After": 1}, 1, id="seconds"),
        pytest.param(lambda: {"Retry-After": email.utils.formatdate(time.time() + 2)}, 1, id="date", marks=thorough),
        pytest.param(dict, 0.4, id="no header", marks=thorough),
    ],
)
def test_a_rate_limit_is_waited_out(server, proxy, headers, seconds):
    proxy.rule = limit = RateLimit(headers, seconds)
    assert "not all delivered" not in tracked(proxy.uri)
    assert limit.has_seen_best
    assert not limit.early
    assert "best.pt" in artifacts_of_the_finished_run(server)
    copy = MlflowClient(server.uri).download_artifacts(Run("run").summary["mlflow"]["run_id"], "best.pt", ".")
    assert Path(copy).read_bytes() == Path("run/best.pt").read_bytes()


def test_a_pause_beyond_tracking_wait_is_not_waited_for(proxy, capsys):
    asked = []
    proxy.rule = lambda request: asked.append(request.path) or (429, {"Retry-After": 3600}, b"")
    assert "asks to wait longer than 1000 s" in tracked(proxy.uri, "tracking.wait=1000")
    assert cli.main(["sync", "run"]) == 1
    assert "asks to wait 3600 s" in capsys.readouterr().err
    assert len([path for path in asked if "experiments" in path]) == 2


@pytest.mark.parametrize("status", [403, pytest.param(500, marks=thorough)])
def test_the_servers_reason_for_making_no_experiment_is_shown(proxy, status):
    answer = json.dumps({"error_code": "PERMISSION_DENIED", "message": "Ask Ada for a project"}).encode()
    proxy.rule = lambda request: request.path.endswith("experiments/create") and (status, {}, answer)
    output = tracked(proxy.uri)
    assert "could not be created" in output
    assert "Ask Ada for a project" in output


def test_a_password_as_it_was_pasted_logs_in(server, proxy):
    password = "Zq7/Xk#9 Wv,3?Tj@Rm5"
    expected = f"Basic {base64.b64encode(f'bob:{password}'.encode()).decode()}"
    proxy.rule = lambda request: request.headers.get("Authorization") != expected and (401, {}, b"")
    output = tracked(proxy.uri.replace("//", f"//bob:{password}@"))
    assert re.search(rf"see it at {proxy.uri}/#/experiments/\d+/runs/{Run('run').summary['mlflow']['run_id']}", output)
    assert "best.pt" in artifacts_of_the_finished_run(server)
    stored = MlflowClient(server.uri).get_run(Run("run").summary["mlflow"]["run_id"])
    assert stored.data.params["tracking.uri"] == proxy.uri.replace("//", "//***@")


def test_a_sweep_prints_its_link_even_if_the_server_refuses_the_view(server, proxy, capsys):
    proxy.rule = lambda request: request.path.endswith("set-experiment-tag") and (403, {}, b"")
    output = tracked(proxy.uri.replace("//", "//bob:pa55word@"), "-m", "seed=0", "hydra.sweep.dir=sweep")
    client, parent = MlflowClient(server.uri), json.loads(Path("sweep/sweep.json").read_text())["mlflow"]["run_id"]
    experiment, search = re.search(rf"see it at {proxy.uri}/#/experiments/(\d+)/runs\?(\S+)", output).groups()
    search = dict(parse_qsl(search))
    (child,) = client.search_runs([experiment], search["searchFilter"], order_by=[search["orderByKey"]])
    assert (child.info.status, search["orderByAsc"]) == ("FINISHED", "true")

    proxy.rule = lambda request: None
    assert cli.main(["sync", "sweep"]) == 0
    assert f"mlflow.sharedViewState.{parent}" in client.get_experiment(experiment).tags
    link = f"{proxy.uri}/#/experiments/{experiment}/runs?workflowType=machine_learning&viewStateShareKey={parent}"
    assert link in capsys.readouterr().out.split()
    command = Command("ui", "sweep")
    assert command.wait() == 0
    assert link in command.output.split()


@thorough
def test_a_model_is_registered_where_the_environment_says(server, monkeypatch):
    train(*own(), "tracking.enabled=true", f"tracking.uri={server.uri}", "hydra.run.dir=run")
    registry = f"sqlite:///{Path('registry.db').absolute()}"
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", registry)
    command = Command("export", "run", "--register", "points")
    assert command.wait() == 0, command.output
    (version,) = MlflowClient(server.uri, registry).search_model_versions("name = 'points'")
    assert version.run_id == Run("run").summary["mlflow"]["run_id"]
    assert not MlflowClient(server.uri, server.uri).search_registered_models()

"""`exptrain ui`: starts MLflow's own UI on loopback, without the services that it does not need."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request

from exptrain.config.secrets import Redactor, without_login
from exptrain.errors import ConfigError, ExptrainError
from exptrain.system.process import end_tree
from exptrain.tracking.address import sqlite_path
from exptrain.tracking.store import QUIET_ENVIRONMENT, open_store
from exptrain.tracking.sync import reason_of, sync_dead_runs

_HOST = "127.0.0.1"
_USUAL_PORTS = range(5000, 5020)
_START_SECONDS = 120


def show_ui(uri: str, port: int | None) -> None:
    if uri.startswith("http"):
        print(f"The runs are on a server with a UI of its own: {without_login(uri)}")
        return
    if (path := sqlite_path(uri)) and not path.exists():
        raise ConfigError(f"There is no store at {path}. Train a run from this folder first, or give --uri.")
    port = _free_port(port)
    command = [sys.executable, "-m", "mlflow", "server", "--host", _HOST, "--port", str(port), "--workers", "1"]
    # The store's URI is passed in the environment, since `ps` would show a password in the command.
    light = {"MLFLOW_BACKEND_STORE_URI": uri, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    light |= {"MLFLOW_ENABLE_AI_GATEWAY": "false"}
    environment = os.environ | QUIET_ENVIRONMENT | light
    with tempfile.TemporaryFile("w+") as log:
        server = subprocess.Popen(command, env=environment, stdout=log, stderr=log, stdin=subprocess.DEVNULL)
        try:
            link = f"http://{_HOST}:{port}/#/experiments/{_latest_experiment(uri)}/runs?workflowType=machine_learning"
            if _comes_up(server, port):
                print(f"{link}\nCtrl-C stops it.", flush=True)
                server.wait()
        finally:
            end_tree(server.pid)
            server.wait()
        log.seek(0)
        raise ExptrainError(f"The MLflow server stopped:\n{Redactor({}, uri)(log.read())[-2000:]}")


def _latest_experiment(uri: str) -> str:
    try:
        client = open_store(uri)
        experiments = [experiment.experiment_id for experiment in client.search_experiments()]
    except Exception as error:  # Each database has errors of its own.
        raise ExptrainError(f"Cannot open {without_login(uri)}: {reason_of(error, uri)}.") from None
    sync_dead_runs(client, uri, experiments)
    latest = client.search_runs(experiments, max_results=1)
    return str(latest[0].info.experiment_id) if latest else "0"


def _free_port(asked: int | None) -> int:
    for port in _USUAL_PORTS if asked is None else [asked]:
        with contextlib.suppress(OSError, OverflowError), socket.create_server((_HOST, port)) as probe:
            return int(probe.getsockname()[1])
    raise ConfigError(f"Port {asked or _USUAL_PORTS[0]} cannot be used. Choose another with --port.")


def _comes_up(server: subprocess.Popen[bytes], port: int) -> bool:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + _START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError), direct.open(f"http://{_HOST}:{port}/health", timeout=2):
            return True
        time.sleep(0.2)
    return False

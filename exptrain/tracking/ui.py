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
from exptrain.storage.folder import Folder, open_any
from exptrain.system.process import end_tree
from exptrain.tracking.address import link_to, resolve_uri, returning_uri, sqlite_path
from exptrain.tracking.pages import find_pages
from exptrain.tracking.store import QUIET_ENVIRONMENT, open_store
from exptrain.tracking.sync import reason_of, sync_dead_runs

_HOST = "127.0.0.1"
_USUAL_PORTS = range(5000, 5020)
_START_SECONDS = 120


def show_ui(given_uri: str | None, port: int | None, run_dir: str | None = None) -> None:
    """Shows the run or sweep in `run_dir`, or else the store's latest."""
    folder = open_any(run_dir) if run_dir else None
    uri = returning_uri(folder.summary()["mlflow"]["tracking_uri"], given_uri) if folder else resolve_uri(given_uri)
    if uri.startswith("http"):
        # The latest run on a server may be someone else's.
        print(
            f"The runs are on a server with a UI of its own: {_links(uri, uri, folder) if folder else link_to(uri, '')}"
        )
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
            links = _links(f"http://{_HOST}:{port}", uri, folder)
            if _comes_up(server, port):
                print(f"{links}\nCtrl-C stops it.", flush=True)
                server.wait()
        finally:
            end_tree(server.pid)
            server.wait()
        log.seek(0)
        raise ExptrainError(f"The MLflow server stopped:\n{Redactor({}, uri)(log.read())[-2000:]}")


def _links(server: str, uri: str, folder: Folder | None) -> str:
    try:
        client = open_store(uri)
        experiments = [experiment.experiment_id for experiment in client.search_experiments()]
        if server != uri:
            sync_dead_runs(client, uri, experiments)
        view, further = find_pages(client, experiments, folder)
    except ExptrainError:
        raise
    except Exception as error:  # Each database has errors of its own.
        raise ExptrainError(
            f"Cannot open {without_login(uri)}: {reason_of(error, uri)}. "
            "If the store needs a login, set MLFLOW_TRACKING_URI or give --uri."
        ) from None
    return link_to(server, view) + "".join(f"\n{title}: {link_to(server, page)}" for title, page in further.items())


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

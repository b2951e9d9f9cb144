"""`exptrain sync`: delivers what a run could not."""

import contextlib
from typing import TYPE_CHECKING

from exptrain.config.secrets import Redactor, without_login
from exptrain.errors import ConfigError, ExptrainError
from exptrain.folder import RunFolder, held_lock
from exptrain.tracking.address import returning_uri
from exptrain.tracking.store import open_store

if TYPE_CHECKING:
    from mlflow import MlflowClient


def sync_run(folder: RunFolder, given_uri: str | None = None) -> str:
    """Returns where the run now is."""
    uri = returning_uri(folder.summary()["mlflow"]["tracking_uri"], given_uri)
    try:
        run_id = _deliver(folder, open_store(uri), uri)
    except ExptrainError:
        raise
    except Exception as error:
        reason = Redactor({}, uri)(" ".join(str(error).split()))[:300]
        raise ExptrainError(
            f"Could not deliver to {without_login(uri)}: {reason}. The folder keeps it all. "
            "If the store needs a login, set MLFLOW_TRACKING_URI or give --uri."
        ) from None
    return f"run {run_id} at {without_login(uri)} is up to date"


def sync_dead_runs(client: "MlflowClient", uri: str, experiments: list[str]) -> None:
    """Ends the runs that the store takes to be running, where their folders know better."""
    for run in client.search_runs(experiments, "attributes.status = 'RUNNING'"):
        with contextlib.suppress(KeyError, ConfigError, OSError):
            folder = RunFolder.open(run.data.tags["exptrain.folder"])
            summary = folder.summary()
            if summary["id"] == run.data.tags["exptrain.id"] and summary["status"] != "running":
                _deliver(folder, client, uri)


def _deliver(folder: RunFolder, client: "MlflowClient", uri: str) -> str:
    from exptrain.tracking.courier import Courier

    courier = Courier(folder, client, uri)
    courier.deliver()
    with contextlib.suppress(ConfigError), held_lock(folder.path, 0):  # A run that is alive writes its own summary.
        whereabouts = {"tracking_uri": without_login(uri), "run_id": courier.run_id}
        folder.write("summary.json", folder.summary() | {"mlflow": whereabouts})
    return courier.run_id

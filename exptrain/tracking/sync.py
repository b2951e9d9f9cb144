"""`exptrain sync`: delivers what a run could not."""

import contextlib
from typing import TYPE_CHECKING

from exptrain.config.secrets import Redactor, without_login
from exptrain.errors import ConfigError, ExptrainError
from exptrain.storage.folder import Folder, SweepFolder, open_any
from exptrain.tracking.address import returning_uri
from exptrain.tracking.store import import_mlflow

if TYPE_CHECKING:
    from mlflow import MlflowClient


def sync(path: str, given_uri: str | None = None) -> str:
    """Delivers a run, or a sweep with its runs, and returns where it now is."""
    folder = open_any(path)
    uri = returning_uri(folder.summary()["mlflow"]["tracking_uri"], given_uri)
    return f"run {delivered(folder, uri)} at {without_login(uri)} is up to date"


def delivered(folder: Folder, uri: str) -> str:
    """Returns the MLflow run's id."""
    import_mlflow()
    from exptrain.tracking.upload_queue import Dispatch

    dispatch = Dispatch(uri, log_errors=False)
    for each in (folder, *(folder.runs() if isinstance(folder, SweepFolder) else ())):
        dispatch.watch(each, is_over=True)
    if error := dispatch.deliver():
        reason = Redactor({}, uri)(" ".join(str(error).split()))[:300]
        raise ExptrainError(
            f"Could not deliver to {without_login(uri)}: {reason}. The folder keeps it all. "
            "If the store needs a login, set MLFLOW_TRACKING_URI or give --uri."
        )
    return dispatch.run_ids[folder.path]


def sync_dead_runs(client: "MlflowClient", uri: str, experiments: list[str]) -> None:
    """Ends the runs that the store takes to be running, where their folders know better."""
    from exptrain.tracking.upload_queue import Dispatch

    dispatch = Dispatch(uri, log_errors=False)
    for run in client.search_runs(experiments, "attributes.status = 'RUNNING'"):
        with contextlib.suppress(KeyError, ConfigError, OSError):
            path = run.data.tags["exptrain.folder"]
            folder = open_any(path)
            summary = folder.summary()
            if summary["id"] == run.data.tags["exptrain.id"] and summary["status"] != "running":
                dispatch.watch(folder, is_over=True)
    dispatch.deliver()

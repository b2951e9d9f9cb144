"""`exptrain sync`: uploads to MLflow what a run could not upload while it trained."""

import contextlib
from typing import TYPE_CHECKING

from exptrain.config.secrets import Redactor, without_login
from exptrain.errors import ConfigError, ExptrainError
from exptrain.storage.folder import Folder, SweepFolder, open_any
from exptrain.tracking.address import how_to_look, returning_uri
from exptrain.tracking.store import import_mlflow

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

    from exptrain.tracking.upload_queue import UploadQueue

PATIENCE_SECONDS = 60
"""How long a command that has no `tracking.wait` lets a busy server put off one request."""


def sync(path: str, given_uri: str | None = None) -> str:
    """Uploads a run, or a sweep with its runs, and returns where it now is."""
    folder = open_any(path)
    uri = returning_uri(folder.summary()["mlflow"]["tracking_uri"], given_uri)
    uploads = upload_all(folder, uri)
    if refusals := uploads.refusals():
        raise ExptrainError(f"{without_login(uri)} {refusals}. It has the rest, and the folder still has everything.")
    where = f"run {uploads.run_ids[folder.path]} at {without_login(uri)} is up to date"
    said = f"{where}. {uploads.note}" if uploads.note else where
    if isinstance(folder, SweepFolder):
        said += f"\nSee it {how_to_look(uri, folder, uploads.pages[folder.path])}"
    return said


def upload_all(folder: Folder, uri: str) -> "UploadQueue":
    """Raises unless the store has taken everything, apart from artifacts that it refuses."""
    import_mlflow()
    from exptrain.tracking.patience import patient_requests
    from exptrain.tracking.upload_queue import UploadQueue

    uploads = UploadQueue(uri)
    for each in (folder, *(folder.runs() if isinstance(folder, SweepFolder) else ())):
        uploads.watch(each, is_over=True)
    with patient_requests(PATIENCE_SECONDS):
        error = uploads.upload()
    if error:
        raise ExptrainError(
            f"Could not upload to {without_login(uri)}: {reason_of(error, uri)}. The folder still has everything. "
            "If the store needs a login, set MLFLOW_TRACKING_URI or give --uri."
        )
    return uploads


def reason_of(error: Exception, *uris: str) -> str:
    return " ".join(Redactor({}, texts=uris)(str(error)).split())[:400].rstrip(".")


def sync_dead_runs(client: "MlflowClient", uri: str, experiments: list[str]) -> None:
    """Ends the MLflow runs that are still marked as running although their folders say that they ended."""
    from exptrain.tracking.upload_queue import UploadQueue

    uploads = UploadQueue(uri)
    for run in client.search_runs(experiments, "attributes.status = 'RUNNING'"):
        if (folder := folder_of(run)) and folder.summary()["status"] != "running":
            uploads.watch(folder, is_over=True)
    uploads.upload()


def folder_of(run: "Run") -> Folder | None:
    """The folder that the MLflow run was filled from, if it is still there."""
    with contextlib.suppress(KeyError, ConfigError, OSError):
        folder = open_any(run.data.tags["exptrain.folder"])
        if folder.summary()["id"] == run.data.tags["exptrain.id"]:
            return folder
    return None

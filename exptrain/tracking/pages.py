"""Finds the pages of MLflow's UI that show a run or a sweep."""

import shlex
from typing import TYPE_CHECKING

from exptrain.errors import ConfigError
from exptrain.storage.folder import Folder, SweepFolder
from exptrain.tracking.names import id_filter
from exptrain.tracking.sync import folder_of
from exptrain.tracking.view import VIEW_TAG, run_page, runs_page, store_view, sweep_view, view_key

if TYPE_CHECKING:
    from mlflow import MlflowClient


def find_pages(client: "MlflowClient", experiments: list[str], folder: Folder | None) -> tuple[str, dict[str, str]]:
    """The view of the folder or else of the latest run, and further pages by their titles."""
    runs = client.search_runs(experiments, id_filter(folder.summary()["id"]) if folder else "", max_results=1)
    if folder and not runs:
        sync = shlex.join(["exptrain", "sync", str(folder.path)])
        raise ConfigError(f"The store does not have this {folder.kind}. Upload it with: {sync}")
    if not runs or "exptrain.id" not in runs[0].data.tags:
        return runs_page(runs[0].info.experiment_id if runs else "0"), {}
    run, experiment = runs[0], runs[0].info.experiment_id
    if parent_id := run.data.tags.get("mlflow.parentRunId"):
        run, folder = client.get_run(parent_id), None
    folder = folder or folder_of(run)
    if isinstance(folder, SweepFolder):
        parent_id = run.info.run_id
        page = sweep_view(folder, parent_id).share(client, experiment)
    elif parent_id and VIEW_TAG + view_key(parent_id) in client.get_experiment(experiment).tags:
        page = runs_page(experiment, viewStateShareKey=view_key(parent_id))
    else:
        page = store_view(client, experiment, parent_id, folder.summary() if folder else None).share(client, experiment)
    if parent_id:
        return page, {"The sweep's table and pictures": run_page(experiment, parent_id, "artifacts")}
    return page, {"The run's own page": run_page(experiment, run.info.run_id)}

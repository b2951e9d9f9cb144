"""Brings one MLflow run up to date with one folder. If interrupted, it continues and logs nothing twice."""

import contextlib
import itertools
import json
import re
import tempfile
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag, ViewType
from mlflow.exceptions import MlflowException

from exptrain.config.links import variables_in
from exptrain.config.resolved import flatten, with_places
from exptrain.config.secrets import without_login
from exptrain.storage.folder import FORMAT, RunFolder, Summary, SweepFolder
from exptrain.tracking.artifacts import Artifacts
from exptrain.tracking.hook_files import HookFiles
from exptrain.tracking.names import id_filter, mlflow_key, run_name
from exptrain.tracking.store import open_experiment
from exptrain.tracking.view import run_page, runs_page, sweep_view

_STATUS = {"running": "RUNNING", "finished": "FINISHED", "failed": "FAILED", "interrupted": "KILLED"}
_PICTURES = ("curves.png", "confusion_matrix.png", "predictions.png")
_ARTIFACTS = ("config.yaml", "preprocessing.json", "columns.json", *_PICTURES, "best.pt", "last.pt")
_SWEEP_ARTIFACTS = ("comparison.csv", "comparison.png", "comparison_keys.png", "comparison_heat_map.png")
_ROWS_AT_A_TIME, _LONGEST_VALUE = 1000, 6000
_TOO_LARGE = re.compile(r"error code 413|too large", re.IGNORECASE)


class RunUploader:
    def __init__(self, folder: RunFolder, client: MlflowClient, uri: str) -> None:
        self._folder, self._client, self._uri = folder, client, uri
        summary = folder.summary()
        config = with_places(variables_in(summary.get("links") or {}) | folder.config(), folder.places())
        experiment, self.note = _experiment(client, uri, str(config["tracking"]["experiment"]))
        tags = {}
        if sweep := summary.get("sweep"):
            tags["mlflow.parentRunId"] = find_or_create_run(client, experiment, sweep, sweep["name"], {})
        self.run_id = find_or_create_run(client, experiment, summary, run_name(folder, config, summary), tags)
        self.page = run_page(experiment, self.run_id)
        self._unlogged_config: dict[str, Any] | None = config
        self.artifacts = Artifacts(client, self.run_id)
        self._hook_files = HookFiles(folder.path, client, self.run_id, self.artifacts)
        progress = folder.read("tracking.json") if (folder.path / "tracking.json").exists() else {}
        self._offset: int = progress["delivered_bytes"] if progress.get("run_id") == self.run_id else 0
        self._status: str | None = None
        self._uploaded: Summary | None = None
        self._save_progress()

    def upload(self) -> None:
        summary = self._folder.summary()  # Before the metrics, so that a final status covers all of them.
        try:
            self._upload(summary)
        except Exception:
            if summary["status"] != "running":  # Whatever the store lacks, the run must not seem to go on.
                with contextlib.suppress(Exception):
                    _set_status(self._client, self.run_id, summary)
            raise

    def _upload(self, summary: Summary) -> None:
        if self._unlogged_config:
            self._log_config(self._unlogged_config)
            self._unlogged_config = None
        self._upload_metrics(summary["started"])
        with self.artifacts.errors_put_off():
            self._hook_files.upload()
        if summary["status"] == self._status == "running" or summary | {"mlflow": None} == self._uploaded:
            return
        if summary.get("pruned"):
            self._client.set_tag(self.run_id, "pruned", "true", synchronous=True)
        if summary["error"]:
            self._client.set_tag(self.run_id, "error", _text(summary["error"]), synchronous=True)
        elif "error" in self._client.get_run(self.run_id).data.tags:
            self._client.delete_tag(self.run_id, "error")
        if summary["status"] != "running":
            with self.artifacts.errors_put_off():
                self._upload_artifacts(summary)
        _set_status(self._client, self.run_id, summary)
        self._status = summary["status"]
        self._uploaded = None if self.artifacts.has_error else summary | {"mlflow": None}
        self._save_progress()

    def _log_config(self, config: dict[str, Any]) -> None:
        summary = self._folder.summary()
        values = dict(flatten({name: value for name, value in config.items() if name != "choices"}))
        values |= config["choices"] | {key: summary[key] for key in ("task", "split", "workers") if summary.get(key)}
        # The `_target_` of a built-in option says no more than the option's name.
        params = {
            mlflow_key(name): _text(value) for name, value in values.items() if not str(value).startswith("exptrain.")
        }
        # MLflow never changes a param, so a value that changed on resuming becomes a tag.
        logged = self._client.get_run(self.run_id).data.params
        tags = {f"resumed.{name}": value for name, value in params.items() if logged.get(name, value) != value}
        tags["exptrain.folder"] = str(self._folder.path)
        if "command" in summary:
            tags["command"] = " ".join(summary["command"])
        if (self._folder.path / "environment.json").exists():
            tags |= self._folder.read("environment.json")
        if "git.commit" in tags:
            tags["mlflow.source.git.commit"] = tags["git.commit"]
        self._log_batch("tags", [RunTag(mlflow_key(name), _text(value)) for name, value in tags.items()])
        self._log_batch("params", [Param(name, value) for name, value in params.items() if name not in logged])

    def _log_batch(self, kind: str, items: list[Any]) -> None:
        """In halves, if a proxy finds the request too large. MLflow gives the status only in its message."""
        batch: dict[str, Any] = {kind: items}
        try:
            self._client.log_batch(self.run_id, **batch, synchronous=True)
        except MlflowException as error:
            if len(items) < 2 or not _TOO_LARGE.search(str(error)):
                raise
            self._log_batch(kind, items[: len(items) // 2])
            self._log_batch(kind, items[len(items) // 2 :])

    def _upload_metrics(self, started: float) -> None:
        """A point's time comes from its row, and MLflow drops a point that it already has."""
        rows = self._folder.metrics(self._offset)
        while some := list(itertools.islice(rows, _ROWS_AT_A_TIME)):
            points = (
                Metric(mlflow_key(name), value, round(1000 * (started + row["time"])), row["step"])
                for row, _ in some
                for name, value in row.items()
                if name not in ("step", "epoch", "time") and value is not None
            )
            self._log_batch("metrics", list(points))
            self._offset = some[-1][1]
            self._save_progress()

    def _upload_artifacts(self, summary: Summary) -> None:
        """The small files go first, since a proxy may answer a large one by dropping the connection."""
        summary["mlflow"]["run_id"] = self.run_id
        text = json.dumps(summary, indent=2)
        self.artifacts.send("summary.json", lambda: self._client.log_text(self.run_id, text, "summary.json"), text)
        for path in (self._folder.path / name for name in _ARTIFACTS):
            if path.exists():
                self.artifacts.send_file(path)
        for path in self._folder.checkpoints()[:1]:
            with tempfile.TemporaryDirectory() as scratch:
                # Under one name, so that a run that resumes often does not pile them up.
                (link := Path(scratch) / "last.pt").symlink_to(path)
                self.artifacts.send_file(link, "checkpoints")

    def _save_progress(self) -> None:
        progress = {"format": FORMAT, "tracking_uri": without_login(self._uri), "run_id": self.run_id}
        self._folder.write("tracking.json", progress | {"delivered_bytes": self._offset, "status": self._status})


class SweepUploader:
    """A sweep is a parent run, which holds the comparison and names the best run."""

    def __init__(self, folder: SweepFolder, client: MlflowClient, uri: str) -> None:
        self._folder, self._client, self._status = folder, client, None
        summary = folder.summary()
        tags = {"exptrain.folder": str(folder.path), "command": _text(" ".join(summary["command"]))}
        self._experiment, self.note = _experiment(client, uri, summary["experiment"])
        self.run_id = find_or_create_run(client, self._experiment, summary, summary["name"], tags)
        self.page = runs_page(self._experiment)
        self.artifacts = Artifacts(client, self.run_id)

    def upload(self) -> None:
        summary = self._folder.summary()
        if summary["status"] == self._status:
            return
        if summary["status"] != "running":
            with self.artifacts.errors_put_off():
                for path in (self._folder.path / name for name in _SWEEP_ARTIFACTS):
                    if path.exists():
                        self.artifacts.send_file(path)
            if summary["best"]:
                self._client.set_tag(self.run_id, "best_run", _text(summary["best"]["name"]))
        _set_status(self._client, self.run_id, summary)
        self.page = sweep_view(self._folder, self.run_id).share(self._client, self._experiment)
        self._status = None if self.artifacts.has_error else summary["status"]


def _experiment(client: MlflowClient, uri: str, name: str) -> tuple[str, str | None]:
    """Its id, and a note if it is not the one that was asked for."""
    experiment = open_experiment(client, uri, name)
    is_successor = re.fullmatch(rf"{re.escape(name)} \(\d+\)", experiment.name)
    note = f"It is in the experiment {experiment.name!r}, since {name!r} is deleted." if is_successor else None
    return str(experiment.experiment_id), note


def find_or_create_run(client: MlflowClient, experiment: str, summary: Summary, name: str, tags: dict[str, str]) -> str:
    """Looks by a tag first, since the response that carried a new run's id may have been lost."""
    for run in client.search_runs([experiment], id_filter(summary["id"]), ViewType.ALL, max_results=1):
        if run.info.lifecycle_stage == "deleted":
            client.restore_run(run.info.run_id)
        return str(run.info.run_id)
    tags = tags | {"exptrain.id": summary["id"], "mlflow.source.name": "exptrain", "mlflow.source.type": "LOCAL"}
    return str(client.create_run(experiment, round(1000 * summary["started"]), tags, name[:250]).info.run_id)


def _set_status(client: MlflowClient, run_id: str, summary: Summary) -> None:
    if (status := _STATUS[summary["status"]]) == "RUNNING":
        client.update_run(run_id, status)
    else:
        client.set_terminated(run_id, status, round(1000 * (summary["started"] + summary["seconds"])))


def _text(value: Any) -> str:
    return str(value)[:_LONGEST_VALUE]

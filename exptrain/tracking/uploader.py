"""Brings one MLflow run up to date with one folder. If interrupted, it continues and logs nothing twice."""

import itertools
import json
import re
import tempfile
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag, ViewType

from exptrain.config.resolved import flatten
from exptrain.config.secrets import without_login
from exptrain.storage.folder import FORMAT, RunFolder, Summary, SweepFolder
from exptrain.tracking.hook_files import HookFiles
from exptrain.tracking.large_files import log_or_link
from exptrain.tracking.store import experiment_id

_STATUS = {"running": "RUNNING", "finished": "FINISHED", "failed": "FAILED", "interrupted": "KILLED"}
_ARTIFACTS = ("best.pt", "last.pt", "config.yaml", "preprocessing.json", "curves.png")
_ROWS_AT_A_TIME, _LONGEST_KEY, _LONGEST_VALUE = 1000, 250, 6000


class RunUploader:
    def __init__(self, folder: RunFolder, client: MlflowClient, uri: str) -> None:
        self._folder, self._client, self._uri = folder, client, uri
        config, summary = folder.config(), folder.summary()
        experiment = experiment_id(client, uri, str(config["tracking"]["experiment"]))
        choices, sweep, tags = config["choices"], summary.get("sweep"), {}
        name = config["tracking"]["run_name"] or f"{choices['strategy']} {choices['model']} {choices['data']}"
        if sweep:
            name = sweep["run_name"]
            tags["mlflow.parentRunId"] = find_or_create_run(client, experiment, sweep, sweep["name"], {})
        self.run_id = find_or_create_run(client, experiment, summary, str(name), tags)
        self._log_config(config)
        self._hook_files = HookFiles(folder.path, client, self.run_id)
        progress = folder.read("tracking.json") if (folder.path / "tracking.json").exists() else {}
        self._offset: int = progress["delivered_bytes"] if progress.get("run_id") == self.run_id else 0
        self._status: str | None = None
        self._uploaded: Summary | None = None
        self._save_progress()

    def upload(self) -> None:
        summary = self._folder.summary()  # Before the metrics, so that a final status covers all of them.
        self._upload_metrics(summary["started"])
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
            self._upload_artifacts(summary)
        _set_status(self._client, self.run_id, summary)
        self._status, self._uploaded = summary["status"], summary | {"mlflow": None}
        self._save_progress()

    def _log_config(self, config: dict[str, Any]) -> None:
        summary = self._folder.summary()
        values = dict(flatten({name: value for name, value in config.items() if name != "choices"}))
        values |= config["choices"] | {key: summary[key] for key in ("task", "split", "workers") if summary.get(key)}
        # The `_target_` of a built-in option says no more than the option's name.
        params = {_key(name): _text(value) for name, value in values.items() if not str(value).startswith("exptrain.")}
        # MLflow never changes a param, so a value that changed on resuming becomes a tag.
        logged = self._client.get_run(self.run_id).data.params
        tags = {f"resumed.{name}": value for name, value in params.items() if logged.get(name, value) != value}
        tags["exptrain.folder"] = str(self._folder.path)
        if (self._folder.path / "environment.json").exists():
            tags |= self._folder.read("environment.json")
        if "git.commit" in tags:
            tags["mlflow.source.git.commit"] = tags["git.commit"]
        self._client.log_batch(self.run_id, tags=[RunTag(_key(k), _text(v)) for k, v in tags.items()], synchronous=True)
        new = [Param(name, value) for name, value in params.items() if name not in logged]
        self._client.log_batch(self.run_id, params=new, synchronous=True)

    def _upload_metrics(self, started: float) -> None:
        """A point's time comes from its row, and MLflow drops a point that it already has."""
        rows = self._folder.metrics(self._offset)
        while some := list(itertools.islice(rows, _ROWS_AT_A_TIME)):
            points = (
                Metric(_key(name), value, round(1000 * (started + row["time"])), row["step"])
                for row, _ in some
                for name, value in row.items()
                if name not in ("step", "epoch", "time") and value is not None
            )
            self._client.log_batch(self.run_id, metrics=list(points), synchronous=True)
            self._offset = some[-1][1]
            self._save_progress()

    def _upload_artifacts(self, summary: Summary) -> None:
        for path in (self._folder.path / name for name in _ARTIFACTS):
            if path.exists():
                log_or_link(self._client, self.run_id, path)
        summary["mlflow"]["run_id"] = self.run_id
        self._client.log_text(self.run_id, json.dumps(summary, indent=2), "summary.json")
        for path in self._folder.checkpoints()[:1]:
            with tempfile.TemporaryDirectory() as scratch:
                # Under one name, so that a run that resumes often does not pile them up.
                (link := Path(scratch) / "last.pt").symlink_to(path)
                log_or_link(self._client, self.run_id, link, "checkpoints")

    def _save_progress(self) -> None:
        progress = {"format": FORMAT, "tracking_uri": without_login(self._uri), "run_id": self.run_id}
        self._folder.write("tracking.json", progress | {"delivered_bytes": self._offset, "status": self._status})


class SweepUploader:
    """A sweep is a parent run, which holds the comparison and names the best run."""

    def __init__(self, folder: SweepFolder, client: MlflowClient, uri: str) -> None:
        self._folder, self._client, self._status = folder, client, None
        summary = folder.summary()
        tags = {"exptrain.folder": str(folder.path), "command": _text(" ".join(summary["command"]))}
        experiment = experiment_id(client, uri, summary["experiment"])
        self.run_id = find_or_create_run(client, experiment, summary, summary["name"], tags)

    def upload(self) -> None:
        summary = self._folder.summary()
        if summary["status"] == self._status:
            return
        if summary["status"] != "running":
            for path in self._folder.path.glob("comparison.*"):
                self._client.log_artifact(self.run_id, str(path))
            if summary["best"]:
                self._client.set_tag(self.run_id, "best_run", _text(summary["best"]["name"]))
        _set_status(self._client, self.run_id, summary)
        self._status = summary["status"]


def find_or_create_run(client: MlflowClient, experiment: str, summary: Summary, name: str, tags: dict[str, str]) -> str:
    """Looks by a tag first, since the response that carried a new run's id may have been lost."""
    query = f"tags.`exptrain.id` = '{int(summary['id'], 16):032x}'"
    for run in client.search_runs([experiment], query, ViewType.ALL, max_results=1):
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


def _key(name: str) -> str:
    return re.sub(r"[^\w./: -]|(?<![^/])\.+(?![^/])|^/|/$|/(?=/)", "_", name)[:_LONGEST_KEY]


def _text(value: Any) -> str:
    return str(value)[:_LONGEST_VALUE]

"""Writes a run's summary, metrics and other small files into its folder."""

import time
import uuid
from pathlib import Path
from typing import Any

from exptrain.config.resolved import Config
from exptrain.config.secrets import without_login
from exptrain.run.environment import describe_environment
from exptrain.storage.events import Metrics, Prepared
from exptrain.storage.folder import FORMAT, RunFolder, Summary

_SUMMARY_KEYS = (
    *("samples", "task", "split", "parameters", "steps_per_epoch"),
    *("hosts", "workers", "threads", "loaders", "layouts", "probe_s", "transport", "device", "precision", "compiled"),
)


class Recorder:
    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.summary = folder, folder.summary()
        self._last_steps: dict[str, int] = {}
        seconds = self.summary["seconds"]
        for row, _ in folder.metrics():
            self._last_steps |= dict.fromkeys(row, row["step"])
            seconds = max(seconds, row["time"])
        self._began = time.monotonic() - seconds

    def begin(self, config: Config, plan: Prepared, uri: str | None) -> None:
        """Call when the run has passed its checks. A resume that fails them must leave the folder unchanged."""
        folder = self.folder
        folder.tidy()
        folder.write_config(config.stored)
        folder.write("preprocessing.json", {"format": FORMAT} | plan.preprocessing)
        if plan.columns:
            folder.write("columns.json", {"format": FORMAT, "columns": plan.columns})
        if plan.fingerprint:
            folder.write("fingerprint.json", {"format": FORMAT, "marks": plan.fingerprint})
        if not (folder.path / "environment.json").exists():
            folder.write("environment.json", describe_environment())
        known = self.summary["mlflow"]
        mlflow = known if uri in (None, known["tracking_uri"]) else {"tracking_uri": uri, "run_id": None}
        chosen = {name: getattr(plan, name) for name in _SUMMARY_KEYS}
        chosen["baselines"] = plan.baselines or self.summary.get("baselines", {})
        # A run that resumes fits nothing, and so does not make the notes on its data again.
        notes = list(dict.fromkeys([*self.summary.get("notes", []), *plan.notes]))
        for name in ("clients", "worst_client"):  # Like `test`, they are of the run's earlier end.
            self.summary.pop(name, None)
        self.update(status="running", error=None, test={}, mlflow=mlflow, notes=notes, **chosen)

    def add_metrics(self, event: Metrics) -> None:
        """A step that is trained again after a crash keeps its first row, since MLflow cannot delete a point."""
        if event.step > self._last_steps.get(next(iter(event.values)), -1):
            self._last_steps |= dict.fromkeys(event.values, event.step)
            self.folder.append_metrics(
                {"step": event.step, "epoch": event.epoch, "time": self._seconds()} | event.values
            )

    def note_run_id(self, run_id: str | None) -> None:
        if run_id and run_id != self.summary["mlflow"]["run_id"]:
            self.summary["mlflow"]["run_id"] = run_id
            self.folder.write("summary.json", self.summary)

    def update(self, **values: Any) -> None:
        self.summary |= values | {"seconds": self._seconds()}
        self.folder.write("summary.json", self.summary)

    def _seconds(self) -> float:
        return round(time.monotonic() - self._began, 4)


def new_summary(uri: str | None) -> Summary:
    """What the summaries of a run and of a sweep both start with."""
    return {
        "format": FORMAT,
        "id": uuid.uuid4().hex,
        "status": "running",
        "started": round(time.time(), 3),
        "seconds": 0.0,
        "directory": str(Path.cwd()),
        "best": None,
        "mlflow": {"tracking_uri": uri and without_login(uri), "run_id": None},
    }


def write_first_files(folder: RunFolder, config: Config, uri: str | None, **more: Any) -> None:
    """The config, then the summary, which marks the folder as a run's."""
    summary: Summary = new_summary(uri) | {
        "error": None,
        "strategy": config.settings.choices["strategy"],
        "workers": None,
        "precision": config.settings.trainer.precision,
        "epochs": 0,
        "steps": 0,
        "restarts": 0,
        "samples": {},
        "val": {},
        "test": {},
        "samples_per_s": None,
        "ranks": [],
    }
    folder.write_config(config.stored)
    folder.write("summary.json", summary | config.origin | more)

"""Writes what a run reports into its folder."""

import time
import uuid
from pathlib import Path
from typing import Any

from exptrain.config.resolved import Config
from exptrain.run.environment import describe_environment
from exptrain.storage.events import Metrics, Prepared
from exptrain.storage.folder import FORMAT, RunFolder, Summary

_TOLD = (
    *("samples", "task", "split", "parameters", "steps_per_epoch", "baselines"),
    *("hosts", "workers", "threads", "loaders", "layouts", "probe_s", "transport", "device", "precision"),
)


class Record:
    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.summary = folder, folder.summary()
        self._last_steps: dict[str, int] = {}
        seconds = self.summary["seconds"]
        for row, _ in folder.metrics():
            self._last_steps |= dict.fromkeys(row, row["step"])
            seconds = max(seconds, row["time"])
        self._began = time.monotonic() - seconds

    def begin(self, config: Config, plan: Prepared, uri: str | None) -> None:
        """The run passed its checks. Until now a run that resumes had changed nothing."""
        folder = self.folder
        folder.tidy()
        folder.write_config(config.stored)
        folder.write("preprocessing.json", {"format": FORMAT} | plan.preprocessing)
        if plan.fingerprint:
            folder.write("fingerprint.json", {"format": FORMAT, "marks": plan.fingerprint})
        if not (folder.path / "environment.json").exists():
            folder.write("environment.json", describe_environment())
        known = self.summary["mlflow"]
        mlflow = known if uri in (None, known["tracking_uri"]) else {"tracking_uri": uri, "run_id": None}
        told = {name: getattr(plan, name) for name in _TOLD}
        self.update(status="running", error=None, test={}, mlflow=mlflow, notes=plan.notes, **told)

    def add_metrics(self, event: Metrics) -> None:
        """Steps that are trained again after a crash keep the rows that they have: MLflow cannot take one back."""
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


def first_summary(config: Config, uri: str | None) -> Summary:
    """`uri` is without its login."""
    settings = config.settings
    return {
        "format": FORMAT,
        "id": uuid.uuid4().hex,
        "status": "running",
        "error": None,
        "started": round(time.time(), 3),
        "seconds": 0.0,
        "directory": str(Path.cwd()),
        "strategy": settings.choices["strategy"],
        "workers": None,
        "precision": settings.trainer.precision,
        "epochs": 0,
        "steps": 0,
        "restarts": 0,
        "samples": {},
        "best": None,
        "val": {},
        "test": {},
        "samples_per_s": None,
        "ranks": [],
        "mlflow": {"tracking_uri": uri, "run_id": None},
    }

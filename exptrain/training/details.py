"""Sends the runner what an evaluation found beside its metrics: files of many values, and a picture's numbers."""

import json

from exptrain.storage.events import File, Predictions, safe_name
from exptrain.system.files import as_json
from exptrain.training.progress import Progress
from exptrain.training.worker import Worker


class Details:
    """Without a test part it keeps the sketch of the best validation, which spares the model a further pass."""

    def __init__(self, worker: Worker, progress: Progress) -> None:
        self._worker, self._progress = worker, progress
        self._sketch = "null"
        """As JSON, which a checkpoint holds and loads far quicker than thousands of numbers."""

    def state_dict(self) -> str:
        return self._sketch

    def load_state_dict(self, state: str) -> None:
        if not self._worker.job.data.test:
            self._sketch = state

    def after_validation(self) -> None:
        if not self._progress.since_best:
            self._save_many_values("val")
            self._sketch = json.dumps(self._worker.found.sketch)
        self._worker.found.many_values = {}

    def after_test(self) -> None:
        worker = self._worker
        self._save_many_values("test")
        if sketch := worker.found.sketch if worker.job.data.test else json.loads(self._sketch):
            worker.report(Predictions(sketch))

    def _save_many_values(self, part: str) -> None:
        worker = self._worker
        for name, values in worker.found.many_values.items():
            stem = safe_name(name)
            worker.note(f"task.metrics.{name} has many values. They go to artifacts/PART_{stem}-STEP.json.")
            worker.report(
                File(f"artifacts/{part}_{stem}-{self._progress.step:09}.json", f"{as_json(values)}\n".encode())
            )

"""Gathers the ranks' losses and times, and reports them to the runner."""

import dataclasses
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

from exptrain.storage.events import Metrics, Standing, Tick
from exptrain.training.meter import Meter, summed
from exptrain.training.progress import Progress, crossed
from exptrain.training.worker import Worker

_TICK_SECONDS = 0.5


class MetricsLog:
    def __init__(self, worker: Worker, progress: Progress, further: Callable[[], dict[str, float]]) -> None:
        """`further` gives the values that are logged beside the losses, such as the learning rate."""
        self._worker, self._progress, self._further = worker, progress, further
        self._logged_step, self._ticked_at, self._samples, self._seconds = progress.step, 0.0, 0, 0.0

    def state_dict(self) -> list[dict[str, Any]]:
        return self._worker.world.gather(dataclasses.asdict(self._worker.meter))

    def load_state_dict(self, meters: list[dict[str, Any]]) -> None:
        worker = self._worker
        worker.meter.restore(meters[worker.world.rank :: worker.world.size])
        self._samples, self._seconds = _totals(worker.world.gather(worker.meter))

    def timed(self, rounds: Iterator[int]) -> Iterator[int]:
        """Passes `rounds` through, and adds the time spent inside them to the meter."""
        meter, world = self._worker.meter, self._worker.world
        began, waited = time.perf_counter(), world.waited
        for step in rounds:
            now = time.perf_counter()
            meter.train_s += now - began
            meter.wait_s += world.waited - waited
            if now - self._ticked_at > _TICK_SECONDS:
                self._ticked_at = now
                self._worker.report(Tick(step))
            yield step
            began, waited = time.perf_counter(), world.waited

    def losses_if_due(self) -> None:
        progress, worker = self._progress, self._worker
        ends_epoch = progress.ends_epoch and progress.step > self._logged_step
        if not ends_epoch and not crossed(self._logged_step, progress.step, progress.trainer.log_every_steps):
            return
        meters = worker.world.gather(worker.meter)
        values = self._further()
        if weight := sum(meter.weight for meter in meters):
            values["train/loss"] = sum(meter.loss for meter in meters) / weight
        further = summed([meter.further for meter in meters])
        values |= {f"train/{name}": total / over for name, (total, over) in further.items() if over}
        values |= {f"rank_loss/{rank}": m.loss / m.weight for rank, m in enumerate(meters) if m.weight}
        samples, seconds = _totals(meters)
        if seconds > self._seconds:
            values["perf/samples_per_s"] = (samples - self._samples) / (seconds - self._seconds)
        self.metrics(values)
        worker.meter.loss = worker.meter.weight = 0.0
        worker.meter.further = {}
        self._logged_step, self._samples, self._seconds = progress.step, samples, seconds

    def metrics(self, values: dict[str, float], prefix: str = "") -> None:
        if values:
            named = {prefix + name: value for name, value in values.items()}
            self._worker.report(Metrics(self._progress.step, self._progress.epoch, named))

    def summary(self) -> None:
        """Brings summary.json up to date."""
        if self._worker.world.hosts > 1:
            for event in itertools.chain(*self._worker.world.gather(self._worker.unsent())):
                self._worker.send(event)
        meters = self._worker.world.gather(self._worker.meter)
        samples, seconds = _totals(meters)
        speed = {
            "samples_per_s": round(samples / seconds, 1) if seconds else None,
            "ranks": [meter.as_summary(rank) for rank, meter in enumerate(meters)],
        }
        self._worker.report(Standing(self._progress.as_summary() | speed))

    def result(self, test: dict[str, float]) -> None:
        """The `best/…` metrics repeat the best model's validation, because MLflow sorts by a metric's last value."""
        summary = self._progress.as_summary()
        best = {"best/epoch": summary["best"]["epoch"]} | {f"best/val_{n}": v for n, v in summary["val"].items()}
        self.metrics(best | {f"test/{name}": value for name, value in test.items()})
        self._worker.report(Standing({"test": test}))


def _totals(meters: list[Meter]) -> tuple[int, float]:
    return sum(meter.samples for meter in meters), meters[0].train_s if meters else 0.0

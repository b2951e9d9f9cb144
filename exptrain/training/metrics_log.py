"""Gathers the ranks' losses and times, and reports them to the runner."""

import copy
import dataclasses
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

from exptrain.storage.events import Metrics, Standing, Tick
from exptrain.training.meter import Meter, summed
from exptrain.training.progress import Progress, crossed
from exptrain.training.speedups.autobatch import report
from exptrain.training.worker import Worker

_TICK_SECONDS = 0.5


class MetricsLog:
    def __init__(self, worker: Worker, progress: Progress, further: Callable[[], dict[str, float]]) -> None:
        """`further` gives the values that are logged beside the losses, such as the learning rate."""
        self._worker, self._progress, self._further = worker, progress, further
        self._logged_step, self._ticked_at, self._samples, self._seconds = progress.step, 0.0, 0, 0.0
        self._before_step = Meter()
        self.latest: dict[str, float] = {}
        """The last value of each metric, on rank 0."""

    def state_dict(self) -> list[dict[str, Any]]:
        return self._worker.world.gather(dataclasses.asdict(self._worker.meter))

    def load_state_dict(self, meters: list[dict[str, Any]]) -> None:
        worker = self._worker
        worker.meter.restore(meters[worker.world.rank :: worker.world.size])
        self._before_step = copy.copy(worker.meter)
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

    def losses_of_last_step(self) -> dict[str, float]:
        """On rank 0, if it is called after every step."""
        own = copy.copy(self._worker.meter)
        own.add_losses(self._before_step, sign=-1)
        self._before_step = copy.copy(self._worker.meter)
        return self._means(self._worker.world.gather(own))

    def losses_if_due(self, *, now: bool = False) -> None:
        progress, worker = self._progress, self._worker
        is_due = now or progress.ends_epoch or progress.validation_is_due
        if progress.step == self._logged_step or not (
            is_due or crossed(self._logged_step, progress.step, progress.trainer.log_every_steps)
        ):
            return
        meters = worker.world.gather(worker.meter)
        values = self._further() | self._means(meters)
        of_ranks = (self._means([meter]).get("train/loss") for meter in meters)
        values |= {f"rank_loss/{rank}": loss for rank, loss in enumerate(of_ranks) if loss is not None}
        samples, seconds = _totals(meters)
        if seconds > self._seconds:
            values["perf/samples_per_s"] = (samples - self._samples) / (seconds - self._seconds)
        self.metrics(values)
        worker.meter.clear_losses()
        self._before_step.clear_losses()
        self._logged_step, self._samples, self._seconds = progress.step, samples, seconds

    def metrics(self, values: dict[str, float], prefix: str = "") -> None:
        if values:
            named = {prefix + name: value for name, value in values.items()}
            self.latest |= named
            self._worker.report(Metrics(self._progress.step, self._progress.epoch, named))

    def summary(self) -> None:
        """Brings summary.json up to date."""
        if self._worker.world.hosts > 1:
            for event in itertools.chain(*self._worker.world.gather(self._worker.unsent())):
                self._worker.send(event)
        meters = self._worker.world.gather(self._worker.meter)
        samples, seconds = _totals(meters)
        speed: dict[str, Any] = {
            "samples_per_s": round(samples / seconds, 1) if seconds else None,
            "ranks": [meter.as_summary(rank) for rank, meter in enumerate(meters)],
        }
        if batcher := self._worker.autobatcher:
            speed["autobatch"] = report.as_summary(self._worker.world.gather(batcher.report))
        self._worker.report(Standing(self._progress.as_summary() | speed))

    def result(self, test: dict[str, float]) -> None:
        """The `best/…` metrics repeat the best model's validation, because MLflow sorts by a metric's last value."""
        summary = self._progress.as_summary()
        best = {"best/epoch": summary["best"]["epoch"]} | {f"best/val_{n}": v for n, v in summary["val"].items()}
        self.metrics(best | {f"test/{name}": value for name, value in test.items()})
        self._worker.report(
            Standing({"test": test} | ({"baselines": found} if (found := self._worker.baselines) else {}))
        )

    def _means(self, meters: list[Meter]) -> dict[str, float]:
        sums = summed([{"loss": (meter.loss, meter.weight)} | meter.further for meter in meters])
        means = {f"train/{name}": total / weight for name, (total, weight) in sums.items() if weight}
        phases = (f"train/{name}/loss" for name in self._worker.job.settings.task.phases or ())
        losses = [means[name] for name in phases if name in means]
        return ({"train/loss": sum(losses)} if losses else {}) | means


def _totals(meters: list[Meter]) -> tuple[int, float]:
    return sum(meter.samples for meter in meters), meters[0].train_s if meters else 0.0

"""What each task of a sweep's Slurm job runs: train, and when time is up, checkpoint and go back into the queue."""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any, TypeVar

from exptrain.config.amend import amend
from exptrain.errors import ExptrainError, Interrupted
from exptrain.storage.folder import RunFolder, SweepFolder
from exptrain.sweep.member import has_read_its_data, train_planned
from exptrain.system.slurm import SlurmError, ask_slurm, find_job, own_job

T = TypeVar("T")

_RETRIES, _RETRY_SECONDS = 3, 4
SIGNAL_SLACK_SECONDS = 60
"""Slurm may send its warning this much earlier than it was asked to."""


def read_job_record(folder: SweepFolder, job: str) -> dict[str, Any]:
    """How many `timeouts` the job has had, the `steps` at the last, and the `error` that it ended with."""
    name = f"jobs/{job}.json"
    return folder.read(name) if (folder.path / name).exists() else {"timeouts": 0, "error": None}  # type: ignore[no-any-return]


@dataclass
class SlurmJob:
    """submitit pickles this, so its name and fields must stay. It holds no config: that may hold secrets."""

    path: Path
    number: int
    siblings: list[str]
    """The folders of runs on the same data."""
    most_timeouts: int
    warning_seconds: int

    def __call__(self) -> None:
        from submitit import JobEnvironment

        self._pid, self._warned_at = os.getpid(), 0.0
        folder, job, is_first = SweepFolder(self.path), str(own_job()), JobEnvironment().global_rank == 0
        try:
            try:
                # submitit's own handlers ignore SIGTERM, and requeue before there is a checkpoint.
                signal.signal(signal.SIGTERM, self._stop_before_training)
                signal.signal(getattr(signal, f"SIG{JobEnvironment.USR_SIG}"), self._on_time_limit_warning)
                signal.signal(signal.SIGCONT, signal.SIG_DFL)
                if is_first and (record := read_job_record(folder, job))["error"]:  # From before a requeue.
                    folder.write(f"jobs/{job}.json", record | {"error": None})
                self._train(folder)
            except Interrupted:
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
                if is_first:
                    self._requeue_if_due(folder, job)
        except ExptrainError as error:
            print(f"error: {error}", file=sys.stderr)
            if is_first:  # If another task exited with an error, Slurm would kill the one that writes the folder.
                folder.write(f"jobs/{job}.json", read_job_record(folder, job) | {"error": str(error)})
                sys.exit(error.exit_status)

    def _train(self, folder: SweepFolder) -> None:
        siblings = (RunFolder(self.path / name) for name in self.siblings)
        config = amend(folder.plan(self.number)["config"], [])
        sibling = next(filter(has_read_its_data, siblings), None)
        train_planned(self.path, self.number, config, sibling, multi_host=True)

    def _stop_before_training(self, number: int, _frame: FrameType | None) -> None:
        raise Interrupted("Stopped.", number)

    def _on_time_limit_warning(self, _number: int, _frame: FrameType | None) -> None:
        if os.getpid() == self._pid:  # Slurm signals the forked workers too.
            self._warned_at = self._warned_at or time.time()
            signal.raise_signal(signal.SIGTERM)

    def _requeue_if_due(self, folder: SweepFolder, name: str) -> None:
        """A job that was cancelled, or that Slurm has requeued itself, is no longer running."""
        job = _with_retries(lambda: find_job(name))
        if not job or job.state != "RUNNING" or not (self._warned_at or job.is_preempted):
            return
        is_late = job.ends_at and job.ends_at - self._warned_at <= self.warning_seconds + SIGNAL_SLACK_SECONDS
        if is_late and not job.is_preempted:
            record = read_job_record(folder, name)
            if record["timeouts"] >= self.most_timeouts:
                raise ExptrainError(
                    f"stopped at a checkpoint at its time limit, with hydra.launcher.max_num_timeout="
                    f"{self.most_timeouts} used up. Resume the sweep to continue"
                )
            run = RunFolder(self.path / folder.plan(self.number)["dir"])
            if (steps := run.summary()["steps"] if run.is_taken else 0) == record.get("steps"):
                raise ExptrainError(
                    f"reached its time limit twice at step {steps:,}, so reading the data, or one round, takes "
                    "longer than that. Resume the sweep with a larger hydra.launcher.timeout_min"
                )
            folder.write(f"jobs/{name}.json", record | {"timeouts": record["timeouts"] + 1, "steps": steps})
        print(f"Stopped at a checkpoint. Requeueing job {name}.", file=sys.stderr)
        _with_retries(lambda: ask_slurm("scontrol", "requeue", name))


def _with_retries(ask: Callable[[], T]) -> T:
    """A busy controller fails to answer now and then."""
    for _ in range(_RETRIES):
        with contextlib.suppress(SlurmError):
            return ask()
        time.sleep(_RETRY_SECONDS)
    return ask()

"""Submits a sweep's runs to Slurm with submitit, and monitors them there.

The plugin's own `launch` is not used: it keeps the jobs' ids to itself, and without Slurm's accounting it waits for
ever for a job that was killed.
"""

import shutil
import time
from pathlib import Path
from typing import Any

from exptrain.errors import ConfigError
from exptrain.run.terminal import short_path
from exptrain.storage.folder import FORMAT, SweepFolder
from exptrain.sweep.slurm_job import SIGNAL_SLACK_SECONDS, SlurmJob, read_job_record
from exptrain.system.failure import Failure
from exptrain.system.slurm import QueueEntry, SlurmError, ask_slurm, job_variables_hidden, users_jobs

_SUBMITTED = "jobs/submitted.json"
_LARGEST_ARRAY = 1000  # Slurm's default MaxArraySize.
_MAX_POLL_SECONDS = 30
_OWN_KEYS = ("_target_", "submitit_folder", "max_num_timeout")
_GENERAL_KEYS = ("name", "timeout_min", "mem_gb", "nodes", "cpus_per_task", "gpus_per_node", "tasks_per_node")


class SlurmJobs:
    """A sweep's jobs by the number of their run. The folder lists them, so that a later command finds them again."""

    def __init__(self, folder: SweepFolder) -> None:
        self._folder = folder
        entries = folder.read(_SUBMITTED)["runs"] if (folder.path / _SUBMITTED).exists() else {}
        self._entries: dict[int, dict[str, str]] = {int(number): entry for number, entry in entries.items()}
        self._polled_at = self._changed_at = time.monotonic()
        self.living: dict[int, QueueEntry | None] = {}
        if self._entries and shutil.which("squeue"):
            try:
                self.living = {n: job for n, job in self._find(list(self._entries)).items() if job and not job.is_over}
            except SlurmError as error:
                raise ConfigError(f"Cannot tell whether this sweep's jobs are still in the queue: {error}") from None

    def name(self, number: int) -> str:
        return self._entries[number]["job"]

    def names(self) -> list[str]:
        """The ids of the jobs that are queued or running, with one id for a whole array."""
        return list(dict.fromkeys(self.name(number).partition("_")[0] for number in self.living))

    def submit(self, launcher: dict[str, Any], siblings: dict[int, list[str]]) -> None:
        """Submits a job for each run number in `siblings`, which lists the folders of runs on the same data."""
        import submitit
        from submitit.core.utils import FailedJobError, JobPaths

        values, numbers = _parameters(launcher), list(siblings)
        where, retries, delay = launcher["submitit_folder"], launcher["max_num_timeout"], values["slurm_signal_delay_s"]
        executor = submitit.AutoExecutor(where, cluster="slurm", slurm_max_num_timeout=retries)
        executor.update_parameters(**values)
        scripts = str(JobPaths.get_first_id_independent_folder(where))
        for start in range(0, len(numbers), _LARGEST_ARRAY):
            some = numbers[start : start + _LARGEST_ARRAY]
            calls = [SlurmJob(self._folder.path, n, siblings[n], retries, delay) for n in some]
            try:
                with job_variables_hidden():
                    jobs = executor.submit_array(calls)
            except (FailedJobError, OSError) as error:
                raise SlurmError(" ".join(str(error).split())) from None
            for number, job in zip(some, jobs, strict=True):
                log = job.paths.stdout if launcher["stderr_to_stdout"] else job.paths.stderr
                self._entries[number] = {"job": job.job_id, "scripts": scripts, "log": str(log)}
                self.living[number] = None
            self._folder.write(_SUBMITTED, {"format": FORMAT, "runs": self._entries})

    def cancel(self) -> None:
        """Slurm sends SIGTERM first, at which a run checkpoints."""
        self.expect_news()
        if self.living:
            ask_slurm("scancel", "--quiet", *self.names())

    def expect_news(self) -> None:
        self._changed_at = time.monotonic()

    def ended(self) -> dict[int, Failure | None]:
        """The runs whose jobs have just ended. It polls less often while nothing happens, to spare the controller."""
        now = time.monotonic()
        if now - self._polled_at < min(max((now - self._changed_at) / 10, 1), _MAX_POLL_SECONDS):
            return {}
        self._polled_at = now
        found = self._find(list(self.living))
        self.living = {number: job for number, job in found.items() if job and not job.is_over}
        return {number: self._failure(number, job) for number, job in found.items() if number not in self.living}

    def _find(self, numbers: list[int]) -> dict[int, QueueEntry | None]:
        """Compares the script's path too, since Slurm reuses ids, and so does another cluster."""
        listed = users_jobs()
        found = ((n, listed.get(self.name(n))) for n in numbers)
        return {n: job if job and job.script.startswith(self._entries[n]["scripts"]) else None for n, job in found}

    def _failure(self, number: int, job: QueueEntry | None) -> Failure | None:
        name, log = self.name(number), Path(self._entries[number]["log"])
        if error := read_job_record(self._folder, name)["error"]:
            return Failure(error)
        if not job or not (job.has_crashed or job.state == "TIMEOUT"):
            return None
        hint = f"See {short_path(log)}" if log.exists() else "It left no log. Do the nodes see the sweep's folder?"
        return Failure(f"Slurm job {name} ended as {job.state}. {hint}", death=True)


def _parameters(launcher: dict[str, Any]) -> dict[str, Any]:
    values = {name: value for name, value in launcher.items() if name not in _OWN_KEYS}
    if values["signal_delay_s"] + SIGNAL_SLACK_SECONDS >= (limit := 60 * values["timeout_min"]):
        values["signal_delay_s"] = limit // 4  # Or the warning would come before the first step, each time.
    # Tasks may end long before the first, but one that is killed must not leave the others waiting.
    values["srun_args"] = ["--wait=0", "--kill-on-bad-exit=1"]
    if values["cpus_per_task"]:  # Since Slurm 22.05, srun does not take it from the job.
        values["srun_args"].append(f"--cpus-per-task={values['cpus_per_task']}")
    values["additional_parameters"] = {"requeue": True} | values["additional_parameters"]
    return {name if name in _GENERAL_KEYS else f"slurm_{name}": value for name, value in values.items()}

"""What Slurm says about jobs."""

import os
import subprocess
from dataclasses import dataclass

from exptrain.errors import ExptrainError

_ENDS = ("COMPLETED", "CANCELLED", "TIMEOUT", "PREEMPTED", "DEADLINE")
_DEATHS = ("FAILED", "OUT_OF_MEMORY", "NODE_FAIL", "BOOT_FAIL")
_FIELDS = ("JobArrayID", "State", "PreemptTime", "EndTime", "Reason", "Command")
_PATIENCE_SECONDS = 60


class SlurmError(ExptrainError):
    """One of Slurm's commands is missing, refused, or did not answer."""


@dataclass(frozen=True)
class Job:
    state: str
    is_preempted: bool
    ends_at: int | None
    reason: str
    script: str

    @property
    def has_died(self) -> bool:
        return self.state in _DEATHS

    @property
    def is_over(self) -> bool:
        return self.state in (*_ENDS, *_DEATHS)


def own_job() -> str | None:
    """The job that this process is in, named as `squeue` names it."""
    array, task = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
    return f"{array}_{task}" if array and task else os.environ.get("SLURM_JOB_ID")


def ask_slurm(*words: str) -> str:
    # Users' own defaults for these commands could hide jobs.
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        answer = subprocess.run(
            words,
            env=environment | {"SLURM_TIME_FORMAT": "%s"},
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_PATIENCE_SECONDS,
            start_new_session=True,  # Out of reach of Ctrl-C.
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SlurmError(f"{words[0]}: {error}") from None
    if answer.returncode:
        raise SlurmError(" ".join(answer.stderr.split()) or f"{words[0]} exited with status {answer.returncode}")
    return answer.stdout


def users_jobs() -> dict[str, Job]:
    """Slurm forgets a job some minutes after its end."""
    return _listed(f"--user={os.getuid()}")


def find_job(name: str) -> Job | None:
    try:
        return _listed(f"--jobs={name}").get(name)
    except SlurmError as error:
        if "Invalid job id" in str(error):
            return None
        raise


def _listed(which: str) -> dict[str, Job]:
    columns = ",".join(f"{field}:|" for field in _FIELDS)
    lines = ask_slurm("squeue", which, "--all", "--array", "--states=all", "--noheader", f"--Format={columns}")
    rows = (line.removesuffix("|").split("|", len(_FIELDS) - 1) for line in lines.splitlines())
    return {
        name: Job(state, preempted.isdigit(), int(end) if end.isdigit() else None, reason, script)
        for name, state, preempted, end, reason, script in (row for row in rows if len(row) == len(_FIELDS))
    }

"""What Slurm tells us, through its variables and commands. To submit jobs, see `sweep/slurm.py`."""

import contextlib
import math
import os
import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass

from exptrain.errors import ExptrainError

_ENDED = ("COMPLETED", "CANCELLED", "TIMEOUT", "PREEMPTED", "DEADLINE")
_CRASHED = ("FAILED", "OUT_OF_MEMORY", "NODE_FAIL", "BOOT_FAIL")
_FIELDS = ("JobArrayID", "State", "PreemptTime", "EndTime", "Reason", "Command")
_FIRST_PORT, _PORTS = 20_000, 9_000  # Below the ports that the system hands out by itself.


class SlurmError(ExptrainError):
    """One of Slurm's commands is missing, refused, or did not answer."""


@dataclass(frozen=True)
class QueueEntry:
    state: str
    is_preempted: bool
    ends_at: int | None
    reason: str
    script: str

    @property
    def has_crashed(self) -> bool:
        return self.state in _CRASHED

    @property
    def is_over(self) -> bool:
        return self.state in (*_ENDED, *_CRASHED)


def own_job() -> str | None:
    """The job that this process is in, named as `squeue` names it."""
    array, task = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
    return f"{array}_{task}" if array and task else os.environ.get("SLURM_JOB_ID")


def variable(name: str, default: int = 0) -> int:
    """The number in `SLURM_<name>`."""
    return int(value) if (value := os.environ.get(f"SLURM_{name}", "")).isdigit() else default


def is_at_a_prompt() -> bool:
    """Whether this command was typed into `srun --pty bash`, and so runs in one of the step's tasks alone.

    The task that has the terminal leads a session, and its shell gives each command a process group of its own.
    A step that is started from that shell inherits the variable, but none of its tasks leads a session.
    """
    if "SLURM_PTY_PORT" not in os.environ:
        return False
    try:
        return os.getsid(task := variable("TASK_PID")) == task != os.getpgrp()
    except OSError:  # A container that was started at the prompt hides the task.
        return os.isatty(0)


def visible_gpus() -> list[str]:
    """Where control groups confine each task to its own GPUs, those of every task are numbered from 0."""
    return os.environ.get("CUDA_VISIBLE_DEVICES", "").replace(",", " ").split()


def allocated_cores(tasks: int) -> float:
    """For `tasks` tasks on this node. Outside a job there is no limit."""
    return variable("CPUS_PER_TASK") * tasks or variable("CPUS_ON_NODE") or math.inf


def allocated_memory() -> float:
    """In bytes, on this node."""
    return variable("MEM_PER_NODE") * 2**20 or math.inf


def step_port() -> int:
    """A port on which the tasks of one job step agree, and which other steps are unlikely to choose."""
    return _FIRST_PORT + (variable("JOB_ID") * 97 + variable("STEP_ID")) % _PORTS


def first_node(nodes: str) -> str:
    """The first name in a node list such as `rack[01-02]n[3,5],big7`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes).partition(",")[0]


def first_node_address() -> str:
    """Asks Slurm, since its name for a node need not be one that the network knows."""
    name = first_node(os.environ["SLURM_STEP_NODELIST"])
    with contextlib.suppress(SlurmError):
        if found := re.search(r"NodeAddr=(\S+)", ask_slurm("scontrol", "show", "node", name, timeout=20)):
            return found[1]
    return name


@contextlib.contextmanager
def job_variables_hidden() -> Iterator[None]:
    """Otherwise a job that is submitted from within a job inherits its size and its rendezvous address."""
    names = [name for name in os.environ if name.startswith(("SLURM_", "SLURMD_")) and own_job()]
    names = [name for name in (*names, "MASTER_ADDR", "MASTER_PORT") if not name.startswith("SLURM_CONF")]
    hidden = {name: os.environ.pop(name) for name in names if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)


def ask_slurm(*command: str, timeout: float = 60) -> str:
    # Users' own defaults for these commands could hide jobs.
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        answer = subprocess.run(
            command,
            env=environment | {"SLURM_TIME_FORMAT": "%s"},
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout,
            start_new_session=True,  # Out of reach of Ctrl-C.
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SlurmError(f"{command[0]}: {error}") from None
    if answer.returncode:
        raise SlurmError(" ".join(answer.stderr.split()) or f"{command[0]} exited with status {answer.returncode}")
    return answer.stdout


def users_jobs() -> dict[str, QueueEntry]:
    """By name. Slurm lists a job until some minutes after its end."""
    return _squeue(f"--user={os.getuid()}")


def find_job(name: str) -> QueueEntry | None:
    try:
        return _squeue(f"--jobs={name}").get(name)
    except SlurmError as error:
        if "Invalid job id" in str(error):
            return None
        raise


def _squeue(which: str) -> dict[str, QueueEntry]:
    columns = ",".join(f"{field}:|" for field in _FIELDS)
    lines = ask_slurm("squeue", which, "--all", "--array", "--states=all", "--noheader", f"--Format={columns}")
    rows = (line.removesuffix("|").split("|", len(_FIELDS) - 1) for line in lines.splitlines())
    return {
        name: QueueEntry(state, preempted.isdigit(), int(end) if end.isdigit() else None, reason, script)
        for name, state, preempted, end, reason, script in (row for row in rows if len(row) == len(_FIELDS))
    }

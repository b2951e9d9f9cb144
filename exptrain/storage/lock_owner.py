"""Who holds a folder's lock, for file systems on which one host does not see another's locks."""

import contextlib
import json
import os
import socket
from collections.abc import Iterator
from pathlib import Path

from exptrain.errors import ConfigError
from exptrain.system.mounts import locks_stay_on_this_host
from exptrain.system.squeue import SlurmError, find_job, own_job


@contextlib.contextmanager
def signed(lock: Path) -> Iterator[None]:
    """The name stays behind only if the holder is killed."""
    with contextlib.suppress(OSError):
        lock.write_text(json.dumps({"host": socket.gethostname(), "job": own_job(), "requeues": _requeues()}))
    try:
        yield
    finally:
        with contextlib.suppress(OSError), lock.open("r+") as file:
            file.truncate()


def is_surely_free(lock: Path) -> bool:
    """For a lock that this host could take. Raises if Slurm knows that its holder lives."""
    try:
        holder = json.loads(lock.read_bytes())
        host, name = holder["host"], holder["job"]
    except (OSError, ValueError, KeyError, TypeError):
        return True
    was_ours_before_a_requeue = name and name == own_job() and holder.get("requeues") != _requeues()
    if host == socket.gethostname() or was_ours_before_a_requeue:
        return True
    with contextlib.suppress(SlurmError):
        if name and (job := find_job(str(name))) and job.state in ("RUNNING", "SUSPENDED", "COMPLETING"):
            raise ConfigError(
                f"What runs in {lock.parent} is still alive, in Slurm job {name} on {host}. Stop it first. "
                f"If that job has outlived the run, delete {lock}."
            )
        if name:
            return True
    return not locks_stay_on_this_host(lock)


def _requeues() -> str:
    return os.environ.get("SLURM_RESTART_COUNT", "0")

"""The lock on a run's or a sweep's folder. It keeps a second writer out, and shows that the run is alive.

Other locks use `filelock`. This one calls `flock` itself, because forked workers must inherit it, and because the
file must keep the name of its owner, for file systems on which one host does not see another's locks.
"""

import contextlib
import errno
import fcntl
import json
import os
import socket
import time
from collections.abc import Iterator
from pathlib import Path

from exptrain.errors import ConfigError
from exptrain.system import slurm
from exptrain.system.mounts import locks_stay_on_this_host


@contextlib.contextmanager
def held_lock(folder: Path, timeout: float) -> Iterator[bool]:
    """Raises if the folder is in use. Yields False where the file system cannot tell."""
    try:
        file = (folder / ".lock").open("a")
    except OSError as error:
        raise ConfigError(f"Cannot write to {folder}: {error.strerror}.") from None
    with file:
        has_flock = _flock(file.fileno(), folder, time.monotonic() + timeout)
        yield _owner_is_gone(folder / ".lock") and has_flock


@contextlib.contextmanager
def owned_lock(folder: Path, timeout: float) -> Iterator[None]:
    """`held_lock`, with our host and Slurm job written into the file. They stay behind only if we are killed."""
    with held_lock(folder, timeout):
        with contextlib.suppress(OSError):
            (folder / ".lock").write_text(json.dumps(_this_process()))
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                os.truncate(folder / ".lock", 0)


def _flock(descriptor: int, folder: Path, deadline: float) -> bool:
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        except OSError as error:
            if error.errno not in (errno.EAGAIN, errno.EACCES):
                return False
        if time.monotonic() >= deadline:
            raise ConfigError(f"What runs in {folder} is still alive. Stop it first.")
        time.sleep(0.05)


def _owner_is_gone(lock: Path) -> bool:
    """The last owner may be on another host. Raises if Slurm says that its job still runs."""
    try:
        owner, us = json.loads(lock.read_bytes()), _this_process()
        host, name = owner["host"], owner["job"]
    except (OSError, ValueError, KeyError, TypeError):
        return True
    was_us_before_a_requeue = name and name == us["job"] and owner.get("requeues") != us["requeues"]
    if host == us["host"] or was_us_before_a_requeue:
        return True
    if name:
        with contextlib.suppress(slurm.SlurmError):
            if (job := slurm.find_job(str(name))) and job.state in ("RUNNING", "SUSPENDED", "COMPLETING"):
                raise ConfigError(
                    f"What runs in {lock.parent} is still alive, in Slurm job {name} on {host}. Stop it first. "
                    f"If that job has outlived the run, delete {lock}."
                )
            return True
    return not locks_stay_on_this_host(lock)


def _this_process() -> dict[str, str | None]:
    return {"host": socket.gethostname(), "job": slurm.own_job(), "requeues": str(slurm.variable("RESTART_COUNT"))}

"""Which cores this process may use, and locks on them, so that two runs are never pinned to the same core."""

import contextlib
import itertools
import math
import os
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

from filelock import BaseFileLock, FileLock

from exptrain.system import cgroups, slurm
from exptrain.system.operating_system import CAN_PIN, CGROUP_MEMBERSHIP, CGROUPS, CORE_TOPOLOGY, affinity, pin_to

_limit: ContextVar[float] = ContextVar("limit", default=math.inf)
_tasks: ContextVar[int] = ContextVar("tasks", default=1)
_claims: list[BaseFileLock] = []  # A lock that is garbage-collected is released.


class Place(NamedTuple):
    sibling: int
    """0 for the first logical core of a physical one."""
    node: tuple[int, int]
    """The socket, and the NUMA node."""
    core: int


def allowed_cores() -> list[int]:
    """The logical cores that we may run on: one of each physical core first, node by node, then hyperthreads."""
    return in_best_order(affinity())


def in_best_order(cores: set[int], topology: Path = CORE_TOPOLOGY) -> list[int]:
    return [place.core for place in _places(cores, topology)]


def in_teams(cores: set[int], size: int, topology: Path = CORE_TOPOLOGY) -> list[int]:
    """Orders the cores so that each team, the `size` consecutive cores of one rank, lies within one NUMA node.

    Linux puts a page on the node that first writes it. A rank is pinned before it allocates, so its memory is local.
    """
    whole, spare = list[int](), list[int]()
    for _, of_one_kind in itertools.groupby(_places(cores, topology), key=lambda place: place.sibling):
        for _, of_one_node in itertools.groupby(of_one_kind, key=lambda place: place.node):
            found = [place.core for place in of_one_node]
            cut = len(found) - len(found) % size
            whole, spare = whole + found[:cut], spare + found[cut:]
        # A team across two nodes is still better than one on the hyperthreads of busy cores.
        cut = len(spare) - len(spare) % size
        whole, spare = whole + spare[:cut], spare[cut:]
    return whole + spare


def _places(cores: set[int], topology: Path) -> list[Place]:
    seen: Counter[tuple[int, str]] = Counter()
    places = []
    for core in sorted(cores):
        folder = topology / f"cpu{core}"
        try:
            socket = int((folder / "topology/physical_package_id").read_text())
            siblings = folder / "topology/thread_siblings_list"  # A core's id may repeat within a socket.
            physical = socket, (siblings if siblings.exists() else folder / "topology/core_id").read_text()
        except (OSError, ValueError):
            physical = 0, str(core)
        node = next((int(link.name[4:]) for link in folder.glob("node[0-9]*")), 0)
        places.append(Place(seen[physical], (physical[0], node), core))
        seen[physical] += 1
    return sorted(places)


def limit_cores(count: int) -> None:
    """Caps `granted_cores` in this process and in those that it forks."""
    _limit.set(count)


@contextlib.contextmanager
def pooled_with_tasks(cores_of_tasks: list[list[int]]) -> Iterator[None]:
    """Takes over the cores of all the tasks that srun started on this host, ours among them."""
    before, tasks = affinity(), _tasks.set(len(cores_of_tasks))
    pin_to(before.union(*cores_of_tasks))
    try:
        yield
    finally:
        _tasks.reset(tasks)
        pin_to(before)


def granted_cores() -> int:
    """How many cores' worth of time we get, after affinity, a container's quota and Slurm."""
    return max(int(min(len(allowed_cores()), cpu_quota(), _limit.get(), slurm.allocated_cores(_tasks.get()))), 1)


def cpu_quota(root: Path = CGROUPS, membership: Path = CGROUP_MEMBERSHIP) -> float:
    quotas = [math.inf]
    for folder in cgroups.cgroup_folders("cpu", root, membership):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):
                quota, period = map(int, " ".join((folder / file).read_text() for file in files).split())
                quotas.append(quota / period if quota > 0 else math.inf)
    return min(quotas)


def claim(count: int, team: int = 1) -> list[int]:
    """Locks `count` cores, `team` for each rank, until this process ends. Returns none if too few are free.

    Under a CPU quota it also returns none: other containers, whose locks we cannot see, would pick the same cores.
    """
    cores = allowed_cores()
    if not CAN_PIN or granted_cores() < len(cores):
        return []
    held: dict[int, BaseFileLock] = {}
    for core in in_teams(set(cores), team):
        with contextlib.suppress(OSError, NotImplementedError):  # Another run has it, or files cannot be locked.
            lock = FileLock(Path(tempfile.gettempdir(), f"exptrain-{os.getuid()}-core{core}.lock"), mode=0o600)
            lock.acquire(blocking=False)
            held[core] = lock
        if len(held) == count:
            _claims.extend(held.values())
            return list(held)
    for unused in held.values():
        unused.release()
    return []

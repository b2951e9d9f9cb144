"""The cores that this process is granted, and claims on them that keep runs apart."""

import contextlib
import fcntl
import itertools
import math
import os
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

from exptrain.system import cgroups

_TOPOLOGY = Path("/sys/devices/system/cpu")
_limit: ContextVar[float] = ContextVar("limit", default=math.inf)
_tasks: ContextVar[int] = ContextVar("tasks", default=1)


class Place(NamedTuple):
    sibling: int
    """0 for the first logical core of a physical one."""
    node: tuple[int, int]
    """The socket, and the NUMA node."""
    core: int


def allowed_cores() -> list[int]:
    """The logical cores that we may run on: one of each physical core first, node by node, then siblings."""
    has_affinity = hasattr(os, "sched_getaffinity")
    return in_best_order(os.sched_getaffinity(0) if has_affinity else set(range(os.cpu_count() or 1)))


def in_best_order(cores: set[int], topology: Path = _TOPOLOGY) -> list[int]:
    return [place.core for place in _places(cores, topology)]


def in_teams(cores: set[int], size: int, topology: Path = _TOPOLOGY) -> list[int]:
    """In the best order in which each run of `size` cores, which one rank will get, lies within one NUMA node.

    Memory goes to the node of the core that first writes it, and a rank is pinned before it makes any of its own.
    """
    whole, spare = list[int](), list[int]()
    for _, of_one_kind in itertools.groupby(_places(cores, topology), key=lambda place: place.sibling):
        for _, of_one_node in itertools.groupby(of_one_kind, key=lambda place: place.node):
            found = [place.core for place in of_one_node]
            cut = len(found) - len(found) % size
            whole, spare = whole + found[:cut], spare + found[cut:]
        # A team across two nodes is still better than one on the siblings of busy cores.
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
    """For this process and those that it forks."""
    _limit.set(count)


@contextlib.contextmanager
def pooled_with_tasks(cores_of_tasks: list[list[int]]) -> Iterator[None]:
    """Takes over the cores of all the tasks that srun started on this host, ours among them."""
    before = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    tasks = _tasks.set(len(cores_of_tasks))
    if before:
        os.sched_setaffinity(0, before.union(*cores_of_tasks))
    try:
        yield
    finally:
        _tasks.reset(tasks)
        if before:
            os.sched_setaffinity(0, before)


def granted_cores() -> int:
    """How many cores' worth of time we get, after affinity, a container's quota and Slurm."""
    each, all_here = (os.environ.get(name, "") for name in ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE"))
    slurm = int(each) * _tasks.get() if each.isdigit() else int(all_here) if all_here.isdigit() else math.inf
    return max(int(min(len(allowed_cores()), cpu_quota(), _limit.get(), slurm)), 1)


def cpu_quota(root: Path = cgroups.ROOT, membership: Path = cgroups.MEMBERSHIP) -> float:
    quotas = [math.inf]
    for folder in cgroups.cgroup_folders("cpu", root, membership):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):
                quota, period = map(int, " ".join((folder / file).read_text() for file in files).split())
                quotas.append(quota / period if quota > 0 else math.inf)
    return min(quotas)


def claim(count: int, team: int = 1) -> list[int]:
    """`count` cores that no other run of ours is pinned to, or none. They are ours until this process ends.

    Under a quota none are claimed: other containers, which we cannot see, would pick the same ones.
    """
    cores = allowed_cores()
    if not hasattr(os, "sched_setaffinity") or granted_cores() < len(cores):
        return []
    held: dict[int, int] = {}
    for core in in_teams(set(cores), team):
        if len(held) < count and (descriptor := _lock(core)) is not None:
            held[core] = descriptor
    if len(held) == count:
        return list(held)
    for descriptor in held.values():
        os.close(descriptor)
    return []


def _lock(core: int) -> int | None:
    descriptor = None
    try:
        path = Path(tempfile.gettempdir()) / f"exptrain-{os.getuid()}-core{core}.lock"
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        if descriptor is not None:
            os.close(descriptor)
        return None
    return descriptor

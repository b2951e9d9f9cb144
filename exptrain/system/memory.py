"""How much memory this process may use."""

import contextlib
import functools
from collections.abc import Iterable
from pathlib import Path

import psutil

from exptrain.system.cgroups import cgroup_folders
from exptrain.system.slurm import allocated_memory

_CGROUP_FILES = (
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)


@functools.cache
def memory_limit() -> int:
    """In bytes: the machine's memory, or less where a container or Slurm grants less."""
    limits = [psutil.virtual_memory().total, allocated_memory()]
    for file in (folder / name for folder in cgroup_folders("memory") for name, _, _ in _CGROUP_FILES):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(file.read_text()))
    return int(min(limits))


def free_memory() -> float:
    """In bytes: what the machine, our control groups and Slurm's allocation all still allow."""
    rooms: list[float] = [psutil.virtual_memory().available, *cgroup_rooms(cgroup_folders("memory"))]
    rooms.append(allocated_memory() - psutil.Process().memory_info().rss)
    return max(min(rooms), 0)


def held_memory() -> int:
    """In bytes: what this process and its parent take. Shared pages count by their share, where the system tells it."""
    held, process = 0, psutil.Process()
    for one in filter(None, (process, process.parent())):
        try:
            held += one.memory_full_info().pss
        except (AttributeError, psutil.Error):
            return int(process.memory_info().rss)
    return held


def cgroup_rooms(folders: Iterable[Path]) -> list[int]:
    """Cached files count as free, since the kernel drops them before it kills."""
    rooms = []
    for folder in folders:
        for limit, usage, caches in _CGROUP_FILES:
            with contextlib.suppress(OSError, ValueError):
                statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                used = int((folder / usage).read_text()) - sum(int(statistics.get(name, 0)) for name in caches)
                rooms.append(int((folder / limit).read_text()) - used)
    return rooms

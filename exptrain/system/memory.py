"""How much memory this process may use."""

import contextlib
import functools
import os
from collections.abc import Iterable
from pathlib import Path

import psutil

from exptrain.system.cgroups import cgroup_folders

_CGROUP_FILES = (
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)


@functools.cache
def memory_limit() -> int:
    """In bytes: the machine's memory, or less where a container or Slurm grants less."""
    limits: list[int] = [psutil.virtual_memory().total, *_slurm_limit()]
    for file in (folder / name for folder in cgroup_folders("memory") for name, _, _ in _CGROUP_FILES):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(file.read_text()))
    return min(limits)


def free_memory() -> float:
    """In bytes: what the machine, our control groups and Slurm's allocation all still allow."""
    rooms: list[float] = [psutil.virtual_memory().available, *cgroup_rooms(cgroup_folders("memory"))]
    rooms += [limit - psutil.Process().memory_info().rss for limit in _slurm_limit()]
    return max(min(rooms), 0)


def _slurm_limit() -> list[int]:
    megabytes = os.environ.get("SLURM_MEM_PER_NODE", "")
    return [int(megabytes) << 20] if megabytes.isdigit() and int(megabytes) else []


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

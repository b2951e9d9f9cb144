"""Refuses a run that cannot fit in the memory that is granted, before it has started a worker."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

import psutil

from exptrain.cgroups import cgroup_folders
from exptrain.errors import ConfigError
from exptrain.strategies.base import Strategy

_GB = 1 << 30
# What a forked process soon has for itself. Like the rest it errs low: a run that could fit is not refused.
_PROCESS_BYTES = 20 << 20
_CGROUP_FILES = (
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)


def refuse_if_too_large(strategy: Strategy, ranks: int) -> None:
    """Shared memory counts like any other, since /dev/shm does not limit ours."""
    settings = strategy.job.settings

    def needed(count: int) -> int:
        return strategy.memory(count) + count * (1 + settings.loader.workers) * _PROCESS_BYTES

    room = settings.trainer.memory_gb * _GB if settings.trainer.memory_gb else free_memory()
    if needed(ranks) <= room:
        return
    fitting = next((count for count in range(ranks - 1, 0, -1) if needed(count) <= room), 0)
    advice = f"strategy.workers={fitting} would fit." if fitting else "Lower trainer.batch_size, or the model's size."
    raise ConfigError(
        f"With {ranks} worker{'s' * (ranks > 1)} this run needs about {needed(ranks) / _GB:.2f} GB beside its data, "
        f"and {room / _GB:.2f} GB are free. {advice} If there is more, say so with trainer.memory_gb."
    )


def free_memory() -> float:
    """What the machine, our control groups and Slurm's allocation all still allow."""
    rooms: list[float] = [psutil.virtual_memory().available, *cgroup_rooms(cgroup_folders("memory"))]
    if (megabytes := os.environ.get("SLURM_MEM_PER_NODE", "")).isdigit() and int(megabytes):
        rooms.append((int(megabytes) << 20) - psutil.Process().memory_info().rss)
    return max(min(rooms), 0)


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

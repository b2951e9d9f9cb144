"""How many processes and threads a run gets, where they run, and how they reach each other."""

import os
from dataclasses import dataclass
from pathlib import Path

import torch

from exptrain.errors import ConfigError
from exptrain.launch import cores
from exptrain.process import c_function
from exptrain.strategies.base import Strategy
from exptrain.world.base import World
from exptrain.world.gloo import GlooWorld
from exptrain.world.shm import SharedMemoryWorld

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@dataclass(frozen=True)
class Placement:
    ranks: int
    threads: int
    granted: int
    pinned: list[int]
    """The cores of all ranks and their loaders, or none where they must share, among themselves or with another run."""

    def pin(self, rank: int, *, loaders: bool = False) -> None:
        """Keeps this process, and those that it starts, on the rank's cores or on those of its loaders."""
        each = len(self.pinned) // self.ranks
        ours = self.pinned[rank * each : (rank + 1) * each]
        if chosen := ours[self.threads :] if loaders else ours[: self.threads]:
            os.sched_setaffinity(0, chosen)

    def settle_in(self, rank: int) -> None:
        self.pin(rank)
        torch.set_flush_denormal(True)  # Denormals are up to a hundred times slower, and below any model's notice.
        torch.set_num_threads(self.threads)
        if mallopt := c_function("mallopt"):
            # glibc would give large tensors back to the system after each step, and fault them in again.
            mallopt(_M_MMAP_THRESHOLD, 32 << 20)
            mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def place(strategy: Strategy) -> Placement:
    settings, granted = strategy.job.settings, cores.granted_cores()
    asked, loaders = settings.strategy.workers, settings.loader.workers
    ranks = strategy.processes(asked or strategy.wanted_here(granted), asked=asked is not None)
    threads = settings.strategy.threads or max((asked or granted - ranks * loaders) // ranks, 1)
    if asked and 1 < ranks < asked:
        strategy.job.notes.append(f"Only {ranks} learners train at a time, so {ranks} workers share the {asked} cores.")
    if ranks * threads > granted:
        strategy.job.notes.append(
            f"{ranks * threads} workers or threads share {granted} granted core{'s' * (granted > 1)}. "
            f"The run will finish, but strategy.workers={granted} would be faster."
        )
    return Placement(ranks, threads, granted, pinned=cores.claim(ranks * (threads + loaders)))


def make_world(strategy: Strategy, placement: Placement, folder: Path) -> World:
    transport = strategy.job.settings.strategy.transport
    if strategy.needs_process_group:
        return GlooWorld(placement.ranks, folder / ".rendezvous")
    if transport != "gloo" and placement.ranks > 1:
        try:
            return SharedMemoryWorld(placement.ranks, poll=bool(placement.pinned))
        except (OSError, ImportError) as error:
            if transport == "shm":
                raise ConfigError(
                    f"strategy.transport=shm needs a little room in /dev/shm ({error}). Raise its size "
                    "(docker run --shm-size), or set strategy.transport=gloo."
                ) from error
            strategy.job.notes.append(f"/dev/shm cannot be used ({error}), so the workers merge through gloo.")
    return World() if placement.ranks == 1 else GlooWorld(placement.ranks, folder / ".rendezvous")

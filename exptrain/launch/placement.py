"""How many processes and threads a run gets, where they run, and how they reach each other."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from exptrain.cluster.hosts import Hosts
from exptrain.errors import ConfigError
from exptrain.strategies.base import Strategy
from exptrain.system import cores
from exptrain.system.operating_system import keep_freed_memory, pin_to
from exptrain.system.process import trains_in_calling_process
from exptrain.world.base import World
from exptrain.world.gloo import GlooWorld
from exptrain.world.network import NetworkWorld, TwoLevelWorld
from exptrain.world.shm import SharedMemoryWorld


@dataclass(frozen=True)
class Placement:
    ranks: int
    threads: int
    granted: int
    pinned: list[int]
    """The cores of all ranks and their loaders, or none where they must share, among themselves or with another run."""
    first_rank: int = 0
    counts: tuple[int, ...] = ()
    """The ranks of each host. The other fields are about this host."""
    notes: tuple[str, ...] = ()
    wanted: int = 0
    """In the calling process: how many ranks would have been forked."""

    def pin(self, rank: int, *, loaders: bool = False) -> None:
        """Keeps this process, and those that it starts, on the rank's cores or on those of its loaders."""
        each = len(self.pinned) // self.ranks
        ours = self.pinned[rank * each : (rank + 1) * each]
        if chosen := ours[self.threads :] if loaders else ours[: self.threads]:
            pin_to(chosen)

    def give_cores_to_first_rank(self, rank: int) -> None:
        if rank == 0:
            if self.pinned:
                pin_to(self.pinned)
            torch.set_num_threads(min(self.ranks * self.threads, self.granted))

    def start_rank(self, rank: int) -> None:
        self.pin(rank)
        torch.set_flush_denormal(True)  # Denormals are up to a hundred times slower, and below any model's notice.
        torch.set_num_threads(self.threads)
        keep_freed_memory()


def place(strategy: Strategy, hosts: Hosts | None = None) -> Placement:
    settings, granted, hosts = strategy.job.settings, cores.granted_cores(), hosts or Hosts()
    asked, loaders = settings.strategy.workers, settings.loader.workers
    if hosts.count > 1 and not strategy.crosses_hosts:
        instead = strategy.across_hosts + " loader.collate=false" * (not settings.loader.collate)
        raise ConfigError(
            f"strategy={settings.choices['strategy']} works within one host's memory, so it cannot span "
            f"{hosts.count} hosts. Use strategy={instead}."
        )
    named = asked or hosts.workers
    offers, were_named = zip(*hosts.gather((named or strategy.wanted_here(granted), bool(named))), strict=True)
    counts = _ranks_by_host(strategy.processes(sum(offers), asked=any(were_named)), offers)
    ranks = counts[hosts.index]
    if trains_in_calling_process():  # It pins nothing, since it would hold the cores' locks for good.
        return Placement(1, strategy.threads or min(asked or granted, granted), granted, [], 0, (1,), wanted=ranks)
    threads = strategy.threads or settings.strategy.threads or max((asked or granted - ranks * loaders) // ranks, 1)
    notes = []
    if asked and 1 < ranks < asked and not strategy.threads:
        notes.append(f"Only {ranks} learners train at a time, so {ranks} workers share the {asked} cores.")
    if ranks * threads > granted:
        notes.append(
            f"{ranks * threads} workers or threads share {granted} granted core{'s' * (granted > 1)}. "
            f"The run will finish, but strategy.workers={granted} would be faster."
        )
    pinned = cores.claim(ranks * (threads + loaders), team=threads + loaders)
    return Placement(ranks, threads, granted, pinned, sum(counts[: hosts.index]), tuple(counts), tuple(notes))


def _ranks_by_host(total: int, offers: Sequence[int]) -> list[int]:
    """Each host gets a rank, even one that will idle. No host gets more than it offers."""
    counts = list(offers)
    while sum(counts) > max(total, len(counts)):
        counts[max(reversed(range(len(counts))), key=counts.__getitem__)] -= 1
    return counts if len(counts) > 1 else [total]


def make_world(strategy: Strategy, placement: Placement, folder: Path, hosts: Hosts) -> tuple[World, list[str]]:
    """Also returns notes."""
    transport = strategy.job.settings.strategy.transport
    local, notes = (None, []) if strategy.needs_process_group else _without_gloo(transport, placement)
    if hosts.count == 1:
        return local or GlooWorld(placement.ranks, folder / ".rendezvous"), notes
    counts = list(placement.counts)
    if not all(hosts.gather(local is not None and transport != "gloo")) or not local:
        return NetworkWorld(counts, hosts.index, hosts.store, hosts.interface), notes
    across = NetworkWorld([1] * hosts.count, hosts.index, hosts.store, hosts.interface)
    return TwoLevelWorld(local, across, counts, hosts.index), notes


def _without_gloo(transport: str, placement: Placement) -> tuple[World | None, list[str]]:
    if placement.ranks == 1:
        return World(), []
    if transport == "gloo":
        return None, []
    try:
        return SharedMemoryWorld(placement.ranks, poll=bool(placement.pinned)), []
    except (OSError, ImportError) as error:
        if transport == "shm":
            raise ConfigError(
                f"strategy.transport=shm needs a little room in /dev/shm ({error}). Raise its size "
                "(docker run --shm-size), or set strategy.transport=gloo."
            ) from error
        return None, [f"/dev/shm cannot be used ({error}), so the workers merge through gloo."]

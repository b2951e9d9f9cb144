"""The processes that a launcher started find each other, compare their configs, and choose a leader."""

import contextlib
import io
import ipaddress
import os
import socket
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any, TypeVar

import psutil
import torch
from torch import distributed as dist

from exptrain.cluster.heartbeat import Heartbeat
from exptrain.cluster.hosts import End, Hosts
from exptrain.cluster.launcher_environment import LauncherEnvironment
from exptrain.cluster.store import RendezvousStore
from exptrain.cluster.waiting_room import WaitingRoom, wait_until_closed
from exptrain.config.changes import difference_between_hosts, paths_in
from exptrain.errors import ConfigError, ExptrainError
from exptrain.system import slurm
from exptrain.system.cores import allowed_cores

T = TypeVar("T")

_MIN_SILENCE_SECONDS, _MAX_SILENCE_SECONDS = 5, 30


@dataclass(frozen=True)
class ProcessInfo:
    host: int
    name: str
    address: str
    cores: list[int]
    has_folder: bool
    holds_rendezvous: bool
    config: dict[str, Any] | None
    paths: list[str]
    error: str
    waiting_port: int
    gpus: list[str]
    """Those that this process sees, of the `gpus_on_node` that its Slurm step has."""
    gpus_on_node: int
    uses_gpus: bool

    def __str__(self) -> str:
        return f"host {self.name} ({self.address})"


class Rendezvous:
    def __init__(
        self,
        env: LauncherEnvironment,
        config: dict[str, Any] | None,
        timeout: float,
        has_folder: bool,
        error: str = "",
        uses_gpus: bool = False,
    ) -> None:
        """If any process brings an `error` or a different config, this raises in all of them."""
        self.store = store = RendezvousStore(env, timeout)
        self._is_srun, self._room = env.launcher == "srun", WaitingRoom()
        place = env.host, socket.gethostname(), _own_address_towards(store.address), allowed_cores()
        brought = config, paths_in(config or {}), error
        gpus = slurm.visible_gpus(), slurm.variable("GPUS_ON_NODE"), uses_gpus and self._is_srun
        info = ProcessInfo(*place, has_folder, _holds_rendezvous(env), *brought, self._room.port, *gpus)
        infos = apart_by_gpus([ProcessInfo(**fields) for fields in store.join(asdict(info))])
        host = infos[env.rank].host
        self.on_this_host = [info for info in infos if info.host == host]
        self.is_first_on_host = infos[env.rank] is self.on_this_host[0]
        # A run cannot survive the loss of the host with the rendezvous anyway, so a new folder is safest there.
        firsts = {info.host: info for info in reversed(infos)}.values()
        self.hosts = sorted(firsts, key=lambda info: (not info.has_folder, not info.holds_rendezvous, info.host))
        self.index = [info.host for info in self.hosts].index(host)
        self.leader = self.hosts[0]
        for rank, info in enumerate(infos):
            if info.error:
                raise ConfigError(info.error if error else f"On {info}: {info.error}")
            self._refuse_other_config(info, rank)

    def close(self) -> None:
        self._room.close()
        self.store.close()

    def stand_by(self) -> None:
        """For a process that is not the first on its host. torchrun lets it exit."""
        self.close()
        if self._is_srun:
            wait_until_closed(self.on_this_host[0].waiting_port)

    def _refuse_other_config(self, info: ProcessInfo, rank: int) -> None:
        if not (info.config and self.leader.config):
            return
        if found := difference_between_hosts(self.leader.config, info.config, {*info.paths, *self.leader.paths}):
            key, ours, theirs = found
            who = f"for process {rank} there" if info.host == self.leader.host else f"on {info}"
            raise ConfigError(
                f"{key} is {ours} on {self.leader}, but {theirs} {who}. Processes that are started "
                "together train one run, so they need the same config, paths aside."
            )

    @contextlib.contextmanager
    def connected(self, workers: int | None) -> Iterator[Hosts]:
        if len(self.hosts) == 1:
            yield Hosts(workers)
            return
        names = [str(info) for info in self.hosts]
        timeout = self.leader.config["trainer"]["timeout"] if self.leader.config else 0
        silence = min(max(timeout, _MIN_SILENCE_SECONDS), _MAX_SILENCE_SECONDS)
        interface = os.environ.get("GLOO_SOCKET_IFNAME") or self._interface()
        heartbeat = Heartbeat(self.store, names, self.index, silence, outlasts_leader=self._is_srun)
        with contextlib.closing(heartbeat):
            hosts = MultiHost(self.store, heartbeat, workers)
            hosts.index, hosts.names, hosts.interface = self.index, names, interface
            try:
                yield hosts
            except ExptrainError as error:
                hosts.tell_end(error)
                raise
            hosts.tell_end(None)

    def _interface(self) -> str:
        """The interface that leads to the others. gloo would resolve our host name, which often gives loopback."""
        others = (info.address for info in self.hosts if info is not self.hosts[self.index])
        other = next((address for address in others if not ipaddress.ip_address(address).is_loopback), None)
        ours = _own_address_towards(other or self.store.address)
        owners = {entry.address: name for name, entries in psutil.net_if_addrs().items() for entry in entries}
        if ours not in owners:
            raise ConfigError(f"No network interface has the address {ours}. Name one in GLOO_SOCKET_IFNAME.")
        return owners[ours]


class MultiHost(Hosts):
    def __init__(self, store: RendezvousStore, heartbeat: Heartbeat, workers: int | None) -> None:
        super().__init__(workers)
        self._store, self._heartbeat, self._calls = store, heartbeat, 0

    def gather(self, value: T) -> list[T]:
        self._calls += 1
        self._store.set(f"{self._calls}/{self.index}", value)
        return self._store.get_all([f"{self._calls}/{index}" for index in range(self.count)])

    def from_leader(self, make: Callable[[], T]) -> T:
        name = f"{self._calls}/from the leader"
        if self.leads:
            torch.save(value := make(), stream := io.BytesIO())
            self._store.set_bytes(name, stream.getvalue())
        else:
            value = torch.load(io.BytesIO(self._store.get_bytes(name)), weights_only=True)
        self.gather(None)
        if self.leads:
            self._store.delete_bytes(name)
        return value

    def store(self) -> dist.Store:
        return dist.PrefixStore("gloo", self._store.client)

    def tell_end(self, error: ExptrainError | None) -> None:
        cause = f"on {self.names[self.index]}: {error}"
        self._heartbeat.announce(End(error.exit_status, cause, error.details[-20_000:]) if error else End())

    def heard_end(self, *, suspicious: bool = False) -> End | None:
        return self._heartbeat.poll(suspicious=suspicious)


def apart_by_gpus(infos: list[ProcessInfo]) -> list[ProcessInfo]:
    """A task with GPUs of its own counts as a host, since workers get only the GPUs of the task that forks them."""
    if not any(info.uses_gpus for info in infos):
        return infos
    seen = Counter(info.host for info in infos for _ in info.gpus)
    hosts: dict[tuple[int, int | str], int] = {}
    apart = []
    for rank, info in enumerate(infos):
        shares_none = info.gpus and seen[info.host] <= info.gpus_on_node
        host = hosts.setdefault((info.host, rank if shares_none else ",".join(info.gpus)), len(hosts))
        apart.append(replace(info, host=host, name=f"{info.name}, task {rank}"))
    return apart


def _own_address_towards(address: str) -> str:
    """Connecting a UDP socket only looks up the route."""
    for family, kind, _, _, target in sorted(socket.getaddrinfo(address, 9, type=socket.SOCK_DGRAM)):
        with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(target)
            return str(probe.getsockname()[0])
    raise ConfigError(f"This host has no route to {address}.")


def _holds_rendezvous(env: LauncherEnvironment) -> bool:
    """torchrun does not say which host that is. There, its agent listens on a port other than MASTER_PORT."""
    if env.launcher != "torchrun":
        return False
    with contextlib.suppress(psutil.Error):
        agent = next((p for p in psutil.Process().parents() if "python" in p.exe().rpartition("/")[2]), None)
        sockets = (getattr(agent, "net_connections", None) or agent.connections)("tcp") if agent else []
        return any(s.status == psutil.CONN_LISTEN and s.laddr.port != env.store_address()[1] for s in sockets)
    return False

"""The processes that a launcher started find each other. One on each host stays, and will fork its workers."""

import contextlib
import io
import ipaddress
import os
import socket
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any, TypeVar

import psutil
import torch
from torch import distributed as dist

from exptrain.cluster.heartbeat import Lifeline
from exptrain.cluster.hosts import End, Hosts
from exptrain.cluster.launcher_environment import Seat
from exptrain.cluster.store import Board
from exptrain.config.changes import difference_between_hosts, paths_in
from exptrain.errors import ConfigError, ExptrainError

T = TypeVar("T")

_LEAST_SILENCE_SECONDS, _MOST_SILENCE_SECONDS = 5, 30


@dataclass(frozen=True)
class Card:
    """What a process says of itself."""

    host: int
    name: str
    address: str
    cores: list[int]
    has_folder: bool
    holds_rendezvous: bool
    config: dict[str, Any] | None
    paths: list[str]
    error: str | None


class Meeting:
    def __init__(
        self, seat: Seat, config: dict[str, Any] | None, patience: float, *, has_folder: bool, error: str | None = None
    ) -> None:
        """Raises on every process if one has an `error`, or another config."""
        self.board = board = Board(seat, patience)
        cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
        place = seat.host, socket.gethostname(), _own_address_towards(board.address), cores
        card = Card(*place, has_folder, _holds_rendezvous(seat), config, paths_in(config or {}), error)
        cards = [Card(**fields) for fields in board.roll_call(asdict(card))]
        self.neighbours = [card for card in cards if card.host == seat.host]
        self.stays = cards[seat.rank] is self.neighbours[0]
        # A run survives the loss of any host but the one with the rendezvous, so that is the place for the folder.
        firsts = {card.host: card for card in reversed(cards)}.values()
        self.hosts = sorted(firsts, key=lambda card: (not card.has_folder, not card.holds_rendezvous, card.host))
        self.index = [card.host for card in self.hosts].index(seat.host)
        self.leader = self.hosts[0]
        for rank, card in enumerate(cards):
            if card.error:
                raise ConfigError(card.error if error else f"On {name_of(card)}: {card.error}")
            if card.config and self.leader.config:
                self._refuse_other_config(card, rank)

    def _refuse_other_config(self, card: Card, rank: int) -> None:
        assert card.config and self.leader.config
        if found := difference_between_hosts(self.leader.config, card.config, {*card.paths, *self.leader.paths}):
            key, ours, theirs = found
            who = f"for process {rank} there" if card.host == self.leader.host else f"on {name_of(card)}"
            raise ConfigError(
                f"{key} is {ours} on {name_of(self.leader)}, but {theirs} {who}. Processes that are started "
                "together train one run, so they need the same config, paths aside."
            )

    @contextlib.contextmanager
    def kept_in_touch(self, workers: int | None) -> Iterator[Hosts]:
        if len(self.hosts) == 1:
            yield Hosts(workers)
            return
        names = [name_of(card) for card in self.hosts]
        timeout = self.leader.config["trainer"]["timeout"] if self.leader.config else 0
        silence = min(max(timeout, _LEAST_SILENCE_SECONDS), _MOST_SILENCE_SECONDS)
        interface = os.environ.get("GLOO_SOCKET_IFNAME") or self._interface()
        with contextlib.closing(Lifeline(self.board, names, self.index, silence)) as lifeline:
            hosts = ManyHosts(self.board, lifeline, workers)
            hosts.index, hosts.names, hosts.interface = self.index, names, interface
            try:
                yield hosts
            except ExptrainError as error:
                hosts.tell_end(error)
                raise
            hosts.tell_end(None)

    def _interface(self) -> str:
        """gloo would take the address of the host's name, which on many systems is loopback."""
        others = (card.address for card in self.hosts if card is not self.hosts[self.index])
        other = next((address for address in others if not ipaddress.ip_address(address).is_loopback), None)
        ours = _own_address_towards(other or self.board.address)
        owners = {entry.address: name for name, entries in psutil.net_if_addrs().items() for entry in entries}
        if ours not in owners:
            raise ConfigError(f"No network interface has the address {ours}. Name one in GLOO_SOCKET_IFNAME.")
        return owners[ours]


class ManyHosts(Hosts):
    def __init__(self, board: Board, lifeline: Lifeline, workers: int | None) -> None:
        super().__init__(workers)
        self._board, self._lifeline, self._turn = board, lifeline, 0

    def gather(self, value: T) -> list[T]:
        self._turn += 1
        self._board.post(f"{self._turn}/{self.index}", value)
        return self._board.read_all([f"{self._turn}/{index}" for index in range(self.count)])

    def from_leader(self, make: Callable[[], T]) -> T:
        name = f"{self._turn}/from the leader"
        if self.leads:
            torch.save(value := make(), stream := io.BytesIO())
            self._board.post_bytes(name, stream.getvalue())
        else:
            value = torch.load(io.BytesIO(self._board.read_bytes(name)), weights_only=True)
        self.gather(None)
        if self.leads:
            self._board.remove_bytes(name)
        return value

    def store(self) -> dist.Store:
        return dist.PrefixStore("gloo", self._board.store)

    def tell_end(self, error: ExptrainError | None) -> None:
        cause = f"on {self.names[self.index]}: {error}"
        self._lifeline.tell(End(error.exit_status, cause, error.details[-20_000:]) if error else End())

    def heard_end(self, *, suspicious: bool = False) -> End | None:
        return self._lifeline.heard(suspicious=suspicious)


def name_of(card: Card) -> str:
    return f"host {card.name} ({card.address})"


def _own_address_towards(address: str) -> str:
    """Connecting a UDP socket only looks up the route."""
    for family, kind, _, _, target in sorted(socket.getaddrinfo(address, 9, type=socket.SOCK_DGRAM)):
        with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(target)
            return str(probe.getsockname()[0])
    raise ConfigError(f"This host has no route to {address}.")


def _holds_rendezvous(seat: Seat) -> bool:
    """torchrun does not say. Its agent there listens on a port beside the one that it names to us."""
    if seat.launcher != "torchrun":
        return False
    with contextlib.suppress(psutil.Error):
        agent = next((p for p in psutil.Process().parents() if "python" in p.exe().rpartition("/")[2]), None)
        sockets = (getattr(agent, "net_connections", None) or agent.connections)("tcp") if agent else []
        return any(s.status == psutil.CONN_LISTEN and s.laddr.port != seat.meeting_point()[1] for s in sockets)
    return False

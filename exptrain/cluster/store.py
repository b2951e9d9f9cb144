"""The values that a job's processes post for each other, in torch's TCPStore."""

import datetime
import json
import os
import socket
import time
import uuid
from collections.abc import Callable
from typing import Any

from torch import distributed as dist

from exptrain.cluster.launcher_environment import Seat
from exptrain.errors import ConfigError

# Waits are bounded by the lifeline, which can name the host that is missing.
_NEVER = datetime.timedelta(days=20)
_PIECE_BYTES = 1 << 22  # The store refuses values of over 8 MB.
_LOOK_SECONDS = 0.05
PARTING_SECONDS = 5


class Board:
    def __init__(self, seat: Seat, patience: float) -> None:
        self._seat, self._patience, self._deadline = seat, patience, time.monotonic() + patience
        self.address, self._port = seat.meeting_point()
        self._session = "exptrain"
        self._clients: dict[int, dist.Store] = {}
        self._server = self._serve() if seat.serves_store else None
        self._wait(self._is_listening, lambda: f"Nothing answers at {self.address}:{self._port}")

    @property
    def store(self) -> dist.Store:
        """A connection cannot be shared with a forked process, so each makes its own."""
        if os.getpid() not in self._clients:
            self._clients[os.getpid()] = dist.TCPStore(self.address, self._port, timeout=_NEVER, wait_for_workers=False)
        return dist.PrefixStore(self._session, self._clients[os.getpid()])

    def roll_call(self, card: Any) -> list[Any]:
        """Every process's card, by rank. Later keys belong to these processes alone.

        torchrun keeps its store through restarts, so what a process finds there may be left from the attempt before.
        It therefore believes only a list that holds its own fresh mark.
        """
        mark, size, posted_in = uuid.uuid4().hex, self._seat.size, set[str]()
        if self._seat.rank == 0:
            self.post("session", mark)

        def is_listed() -> bool:
            if (session := self.peek("session")) is None:
                return False
            if session not in posted_in:
                posted_in.add(session)
                self.post(f"{session}/card/{self._seat.rank}", [mark, card])
            names = [f"{session}/card/{rank}" for rank in range(size)]
            if self._seat.rank == 0 and self.store.check(names):
                self.post(f"{session}/roll", self.read_all(names))
            if (roll := self.peek(f"{session}/roll")) is None or roll[self._seat.rank][0] != mark:
                return False
            self._session += f"/{session}"
            return True

        def absent() -> str:
            ranks = [rank for rank in range(size) if self.peek(f"{mark}/card/{rank}") is None]
            return f"Rank {ranks[0]} of {size} has not come" if self._seat.rank == 0 else "Not all ranks have come"

        self._wait(is_listed, absent)
        cards = [card for _, card in self.read("roll")]
        self.part("read the roll", size)
        return cards

    def part(self, occasion: str, count: int) -> None:
        """The store ends with the process that serves it, which therefore waits a moment for `count` to get here."""
        deadline, there = time.monotonic() + PARTING_SECONDS, self.store.add(occasion, 1)
        while self._seat.serves_store and there < count and time.monotonic() < deadline:
            time.sleep(_LOOK_SECONDS)
            there = self.store.add(occasion, 0)

    def close(self) -> None:
        self._clients.clear()
        self._server = None

    def post(self, name: str, value: Any) -> None:
        self.store.set(name, json.dumps(value))

    def post_if_first(self, name: str, value: Any) -> None:
        self.store.compare_set(name, "", json.dumps(value))

    def read(self, name: str) -> Any:
        """Waits until it is there."""
        return json.loads(self.store.get(name))

    def read_all(self, names: list[str]) -> list[Any]:
        return [json.loads(value) for value in self.store.multi_get(names)]

    def peek(self, name: str) -> Any:
        return self.read(name) if self.store.check([name]) else None

    def post_bytes(self, name: str, content: bytes) -> None:
        starts = range(0, len(content), _PIECE_BYTES)
        for index, start in enumerate(starts):
            self.store.set(f"{name}/{index}", content[start : start + _PIECE_BYTES])  # type: ignore[arg-type]
        self.post(name, len(starts))

    def read_bytes(self, name: str) -> bytes:
        return b"".join(self.store.get(f"{name}/{index}") for index in range(self.read(name)))

    def remove_bytes(self, name: str) -> None:
        for index in range(self.read(name)):
            self.store.delete_key(f"{name}/{index}")

    def _serve(self) -> dist.Store:
        """Left to itself a TCPStore listens on every interface, even for one host."""
        try:
            if self._seat.hosts == 1:
                listener = socket.create_server((self.address, self._port))
            elif socket.has_dualstack_ipv6():
                listener = socket.create_server(("", self._port), family=socket.AF_INET6, dualstack_ipv6=True)
            else:
                listener = socket.create_server(("", self._port))
        except OSError as error:
            raise ConfigError(f"Cannot listen on port {self._port}: {error.strerror}. Set MASTER_PORT.") from None
        options: dict[str, Any] = {"is_master": True, "wait_for_workers": False, "timeout": _NEVER}
        return dist.TCPStore(self.address, self._port, master_listen_fd=listener.detach(), **options)

    def _is_listening(self) -> bool:
        """TCPStore would wait too, but deaf to Ctrl-C."""
        try:
            socket.create_connection((self.address, self._port), timeout=5).close()
        except socket.gaierror as error:
            raise ConfigError(f"Cannot find the host {self.address}: {error.strerror}. Set MASTER_ADDR.") from None
        except OSError:
            return False
        return True

    def _wait(self, is_done: Callable[[], bool], complaint: Callable[[], str]) -> None:
        while not is_done():
            if time.monotonic() > self._deadline:
                raise ConfigError(
                    f"{complaint()} in {self._patience:g} s. Every process that {self._seat.launcher} starts must "
                    f"run the same exptrain command, and reach {self.address} on port {self._port}."
                )
            time.sleep(_LOOK_SECONDS)

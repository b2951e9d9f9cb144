"""The key-value store through which the launched processes talk: JSON and large values on torch's TCPStore."""

import datetime
import json
import os
import socket
import time
import uuid
from collections.abc import Callable
from typing import Any

from torch import distributed as dist

from exptrain.cluster.launcher_environment import LauncherEnvironment
from exptrain.errors import ConfigError

# The store never times out: the heartbeat does, and can name the host that is missing.
_NEVER = datetime.timedelta(days=20)
_CHUNK_BYTES = 1 << 22  # The store refuses values of over 8 MB.
_POLL_SECONDS = 0.05
CLOSING_SECONDS = 5


class RendezvousStore:
    def __init__(self, env: LauncherEnvironment, timeout: float) -> None:
        self._env, self._timeout, self._deadline = env, timeout, time.monotonic() + timeout
        self.address, self._port = env.store_address()
        self._session = "exptrain"
        self._clients: dict[int, dist.Store] = {}
        self._server = self._serve() if env.serves_store else None
        self._wait(self._is_listening, lambda: f"Nothing answers at {self.address}:{self._port}")

    @property
    def client(self) -> dist.Store:
        """A connection cannot be shared with a forked process, so each makes its own."""
        if os.getpid() not in self._clients:
            self._clients[os.getpid()] = dist.TCPStore(self.address, self._port, timeout=_NEVER, wait_for_workers=False)
        return dist.PrefixStore(self._session, self._clients[os.getpid()])

    def join(self, info: Any) -> list[Any]:
        """Waits for all processes, and returns the `info` of each, by rank. Later keys get a prefix of their own.

        torchrun keeps its store through restarts, so a key may be left over from an earlier attempt. A process
        therefore accepts only a list of members that holds the random token that it has just drawn.
        """
        token, size, joined = uuid.uuid4().hex, self._env.size, set[str]()
        if self._env.rank == 0:
            self.set("session", token)

        def is_listed() -> bool:
            if (session := self.get_or_none("session")) is None:
                return False
            if session not in joined:
                joined.add(session)
                self.set(f"{session}/info/{self._env.rank}", [token, info])
            names = [f"{session}/info/{rank}" for rank in range(size)]
            if self._env.rank == 0 and self.client.check(names):
                self.set(f"{session}/members", self.get_all(names))
            if (members := self.get_or_none(f"{session}/members")) is None or members[self._env.rank][0] != token:
                return False
            self._session += f"/{session}"
            return True

        def who_is_missing() -> str:
            ranks = [rank for rank in range(size) if self.get_or_none(f"{token}/info/{rank}") is None]
            return f"Rank {ranks[0]} of {size} has not joined" if self._env.rank == 0 else "Not all ranks have joined"

        self._wait(is_listed, who_is_missing)
        infos = [info for _, info in self.get("members")]
        self.linger("joined", size)
        return infos

    def linger(self, name: str, count: int) -> None:
        """The store ends with its server, so that process waits a moment until `count` processes have called this."""
        deadline, arrived = time.monotonic() + CLOSING_SECONDS, self.client.add(name, 1)
        while self._env.serves_store and arrived < count and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            arrived = self.client.add(name, 0)

    def close(self) -> None:
        self._clients.clear()
        self._server = None

    def set(self, name: str, value: Any) -> None:
        self.client.set(name, json.dumps(value))

    def set_if_absent(self, name: str, value: Any) -> None:
        self.client.compare_set(name, "", json.dumps(value))

    def get(self, name: str) -> Any:
        """Blocks until the key is set."""
        return json.loads(self.client.get(name))

    def get_all(self, names: list[str]) -> list[Any]:
        return [json.loads(value) for value in self.client.multi_get(names)]

    def get_or_none(self, name: str) -> Any:
        return self.get(name) if self.client.check([name]) else None

    def set_bytes(self, name: str, content: bytes) -> None:
        starts = range(0, len(content), _CHUNK_BYTES)
        for index, start in enumerate(starts):
            self.client.set(f"{name}/{index}", content[start : start + _CHUNK_BYTES])  # type: ignore[arg-type]
        self.set(name, len(starts))

    def get_bytes(self, name: str) -> bytes:
        return b"".join(self.client.get(f"{name}/{index}") for index in range(self.get(name)))

    def delete_bytes(self, name: str) -> None:
        for index in range(self.get(name)):
            self.client.delete_key(f"{name}/{index}")

    def _serve(self) -> dist.Store:
        """Left to itself a TCPStore listens on every interface, even for one host."""
        address, dualstack = (self.address, False) if self._env.hosts == 1 else ("", socket.has_dualstack_ipv6())
        family = socket.AF_INET6 if dualstack else socket.AF_INET
        try:
            listener = socket.create_server((address, self._port), family=family, dualstack_ipv6=dualstack)
        except OSError as error:
            raise ConfigError(f"Cannot listen on port {self._port}: {error.strerror}. Set MASTER_PORT.") from None
        options: dict[str, Any] = {"is_master": True, "wait_for_workers": False, "timeout": _NEVER}
        return dist.TCPStore(self.address, self._port, master_listen_fd=listener.detach(), **options)

    def _is_listening(self) -> bool:
        """TCPStore would wait for the server too, but Ctrl-C could not interrupt it."""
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
                    f"{complaint()} in {self._timeout:g} s. Every process that {self._env.launcher} starts must "
                    f"run the same exptrain command, and reach {self.address} on port {self._port}."
                )
            time.sleep(_POLL_SECONDS)

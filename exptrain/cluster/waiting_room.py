"""Keeps a task that has nothing to do alive until the task that trains on its node has ended.

Where Slurm's `WaitTime` is set, it kills a step's other tasks some seconds after the first has exited.
"""

import contextlib
import socket

_LOOPBACK = "127.0.0.1"


class WaitingRoom:
    """A socket that accepts nobody. The waiting connections are reset when it closes, however its owner ends."""

    def __init__(self) -> None:
        self._listener = socket.create_server((_LOOPBACK, 0), backlog=socket.SOMAXCONN)
        self.port: int = self._listener.getsockname()[1]

    def close(self) -> None:
        self._listener.close()


def wait_until_closed(port: int) -> None:
    with contextlib.suppress(ConnectionError):
        while True:
            # A connection times out where the room is full.
            with contextlib.suppress(TimeoutError), socket.create_connection((_LOOPBACK, port)) as connection:
                connection.recv(1)

"""How what a rank prints gets to the runner."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from exptrain.storage.events import LogGrew, Printed


def with_log_sizes(send: Callable[[Any], None]) -> Callable[[Any], None]:
    """For rank 0, whose log the runner shows."""
    size = os.fstat(1).st_size

    def send_after_size(event: Any) -> None:
        nonlocal size
        if size != (size := os.fstat(1).st_size):
            send(LogGrew(size))
        send(event)

    return send_after_size


class Relay:
    """Holds the events and output of a rank on a host without the run's folder, until rank 0 gathers them."""

    def __init__(self, log: Path) -> None:
        self._log, self._offset = log, 0
        self._events: list[Any] = []

    def send(self, event: Any) -> None:
        self._events.append(event)

    def unsent(self) -> list[Any]:
        events, self._events = self._events, []
        with self._log.open("rb") as file:
            file.seek(self._offset)
            if text := file.read():
                self._offset += len(text)
                events.append(Printed(self._log.name, text))
        return events

"""Shows the first worker's log as it grows. The worker only writes a file, so a slow terminal cannot hold it up."""

import re
import time
from collections.abc import Callable
from pathlib import Path

from exptrain.run.terminal import Terminal, short_path

_MOST_BYTES = 1 << 16
_REST = 4
"""After printing, the echo rests this many times as long as that took."""
_WATCHDOGS_STACK = re.compile(r"^Stack \(most recent call first\):\n(?:  .*\n)*", re.MULTILINE)


class Echo:
    def __init__(self, log: Path, terminal: Terminal, redact: Callable[[str], str]) -> None:
        self._log, self._terminal, self._redact = log, terminal, redact
        self._shown, self._rests_until = self._size(), 0.0

    def show_lines(self, end: int | None = None) -> None:
        """An unfinished line waits, since it may end in half a secret."""
        if (began := time.monotonic()) >= self._rests_until:
            self._show(end or self._size(), whole_lines=True)
            self._rests_until = time.monotonic() + _REST * (time.monotonic() - began)

    def show_all(self) -> None:
        self._show(self._size(), whole_lines=False)

    def _show(self, end: int, *, whole_lines: bool) -> None:
        if end <= self._shown or self._terminal.screen.quiet:
            return
        start = max(self._shown, end - _MOST_BYTES)
        with self._log.open("rb") as log:
            log.seek(start)
            new = log.read(end - start)
        if start > self._shown:
            new = new.partition(b"\n")[2]
            left_out, self._shown = end - len(new) - self._shown, end - len(new)
            self._terminal.note(f"{left_out:,} bytes were printed too fast to show. See {short_path(self._log)}.")
        if whole_lines:
            new = new[: new.rfind(b"\n") + 1]
        self._shown += len(new)
        if text := _WATCHDOGS_STACK.sub("", new.decode(errors="replace")):  # The error shows that stack.
            self._terminal.screen.verbatim(self._redact(text).removesuffix("\n"))

    def _size(self) -> int:
        return self._log.stat().st_size if self._log.exists() else 0

"""A process on each host that tells the other hosts that this one is alive, and how the run ended.

A call to the store may block for ever once a host is gone, so this process makes those calls for the runner.
"""

import contextlib
import signal
import time
from dataclasses import astuple

from exptrain.cluster.hosts import End
from exptrain.cluster.store import CLOSING_SECONDS, RendezvousStore
from exptrain.system.failure import Failure
from exptrain.system.flags import STOP_SIGNALS
from exptrain.system.process import Channel, Child

_BEAT_SECONDS = 0.25
_SUSPICIOUS_SECONDS = 2
_LEFT = -1


class Heartbeat:
    def __init__(
        self, store: RendezvousStore, names: list[str], index: int, timeout: float, *, outlasts_leader: bool
    ) -> None:
        """With `outlasts_leader`, `close` waits until the leader has written and uploaded the run, or is lost."""
        self._outlasts_leader = outlasts_leader and index > 0
        self._store, self._names, self._index, self._timeout = store, names, index, timeout
        self._end: End | None = None
        store.set(f"beat/{index}", 0)
        self._child = Child("the heartbeat", self._beat, sign_errors=False)

    def announce(self, end: End) -> None:
        self._child.send(end)

    def poll(self, *, suspicious: bool) -> End | None:
        if self._end is None and suspicious:
            self._child.send("suspect")
        if self._end is None and self._child.channel.connection.poll(suspicious * (_SUSPICIOUS_SECONDS + 1)):
            message = self._child.receive()
            lost = End(1, f"lost {self._store.address}, the host with the rendezvous")
            self._end = lost if isinstance(message, Failure) else message
            self._outlasts_leader &= self._end is not lost
        return self._end

    def close(self) -> None:
        self._child.send("leave")
        seconds = (
            None if self._outlasts_leader else _SUSPICIOUS_SECONDS + CLOSING_SECONDS
        )  # Its alarm bounds each beat.
        while self._child.channel.connection.poll(seconds) and isinstance(self._child.receive(), End):
            pass
        self._child.kill()

    def _beat(self, runner: Channel) -> None:
        for number in (*STOP_SIGNALS, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        store, timeout, has_reported = self._store, self._timeout, False
        # The leader watches every other host, and they watch the leader.
        watched = [0] if self._index else list(range(1, len(self._names)))
        last = dict.fromkeys(watched, (0, time.monotonic()))
        for beat in range(1, 1 << 62):
            signal.setitimer(signal.ITIMER_REAL, timeout + CLOSING_SECONDS)  # Ends us if the store does not answer.
            message = runner.receive() if runner.connection.poll(_BEAT_SECONDS) else None
            if message == "leave":
                if self._outlasts_leader:
                    self._wait_for_leader(timeout, *last[0])
                break
            if message == "suspect":
                timeout = _SUSPICIOUS_SECONDS
            elif message:
                store.set_if_absent("end", astuple(message))
            store.set(f"beat/{self._index}", beat)
            for host in watched:
                if (count := store.get_or_none(f"beat/{host}") or 0) == _LEFT or count != last[host][0]:
                    last[host] = count, time.monotonic()
                elif time.monotonic() - last[host][1] > timeout:
                    store.set_if_absent("end", astuple(End(1, f"lost {self._names[host]}: it does not answer")))
            if not has_reported and (end := store.get_or_none("end")):
                has_reported = True
                runner.send(End(*end))
        with contextlib.suppress(RuntimeError):
            store.set(f"beat/{self._index}", _LEFT)
            store.linger("left", len(self._names))

    def _wait_for_leader(self, timeout: float, count: int, since: float) -> None:
        while count != _LEFT and time.monotonic() - since < timeout:
            signal.setitimer(signal.ITIMER_REAL, timeout + CLOSING_SECONDS)
            time.sleep(_BEAT_SECONDS)
            if count != (count := self._store.get_or_none("beat/0") or 0):
                since = time.monotonic()

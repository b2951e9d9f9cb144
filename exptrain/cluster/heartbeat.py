"""A process on each host that tells the others that it is alive, and how the run ended.

It makes all the calls that might wait for a host that is gone, so that the runner never does.
"""

import contextlib
import signal
import time
from dataclasses import astuple

from exptrain.cluster.hosts import End
from exptrain.cluster.store import PARTING_SECONDS, Board
from exptrain.system.failure import Failure
from exptrain.system.flags import STOP_SIGNALS
from exptrain.system.process import Channel, Child

_BEAT_SECONDS = 0.25
_SUSPICIOUS_SECONDS = 2
_LEFT = -1


class Lifeline:
    def __init__(self, board: Board, names: list[str], index: int, patience: float) -> None:
        self._board, self._names, self._index, self._patience = board, names, index, patience
        self._heard: End | None = None
        board.post(f"beat/{index}", 0)
        self._child = Child("the lifeline", self._live, sign_errors=False)

    def tell(self, end: End) -> None:
        self._child.send(end)

    def heard(self, *, suspicious: bool) -> End | None:
        if self._heard is None and suspicious:
            self._child.send("suspect")
        if self._heard is None and self._child.channel.connection.poll(suspicious * (_SUSPICIOUS_SECONDS + 1)):
            message = self._child.receive()
            lost = End(1, f"lost {self._board.address}, where the hosts meet")
            self._heard = lost if isinstance(message, Failure) else message
        return self._heard

    def close(self) -> None:
        self._child.send("leave")
        seconds = _SUSPICIOUS_SECONDS + PARTING_SECONDS
        while self._child.channel.connection.poll(seconds) and isinstance(self._child.receive(), End):
            pass
        self._child.kill()

    def _live(self, runner: Channel) -> None:
        for number in (*STOP_SIGNALS, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        board, patience, has_reported = self._board, self._patience, False
        # The leader watches all, and all watch the leader.
        watched = [0] if self._index else list(range(1, len(self._names)))
        last = dict.fromkeys(watched, (0, time.monotonic()))
        for beat in range(1, 1 << 62):
            signal.setitimer(signal.ITIMER_REAL, patience + PARTING_SECONDS)  # Ends us if the store does not answer.
            message = runner.receive() if runner.connection.poll(_BEAT_SECONDS) else None
            if message == "leave":
                break
            if message == "suspect":
                patience = _SUSPICIOUS_SECONDS
            elif message:
                board.post_if_first("end", astuple(message))
            board.post(f"beat/{self._index}", beat)
            for host in watched:
                if (count := board.peek(f"beat/{host}") or 0) == _LEFT or count != last[host][0]:
                    last[host] = count, time.monotonic()
                elif time.monotonic() - last[host][1] > patience:
                    board.post_if_first("end", astuple(End(1, f"lost {self._names[host]}: it does not answer")))
            if not has_reported and (end := board.peek("end")):
                has_reported = True
                runner.send(End(*end))
        with contextlib.suppress(RuntimeError):
            board.post(f"beat/{self._index}", _LEFT)
            board.part("left", len(self._names))

"""The runner's handling of signals: the first asks for a checkpoint, a second Ctrl-C ends the run at once."""

import signal
import threading
import time
from types import FrameType
from typing import Any, Self

from exptrain.system.flags import STOP_SIGNALS, StopFlag

# A wrapper may pass on the very Ctrl-C that the terminal has sent to us too.
_SAME_KEYPRESS_SECONDS = 0.1


class Signals:
    def __init__(self) -> None:
        self.stop = StopFlag()
        self.insisted = False  # By a second Ctrl-C.
        self.breaks_in = False  # Whether that raises KeyboardInterrupt, since there is no child to kill.
        self._first_at: float | None = None
        self._old_handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            # A lost terminal stops the run at a checkpoint too, unless nohup has said otherwise.
            hang_up = [signal.SIGHUP] if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL else []
            self._old_handlers = {number: signal.signal(number, self._handle) for number in (*STOP_SIGNALS, *hang_up)}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._old_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, _frame: FrameType | None) -> None:
        self.stop.raise_for(number)
        self._first_at = self._first_at or time.monotonic()
        if number == signal.SIGINT and time.monotonic() - self._first_at > _SAME_KEYPRESS_SECONDS:
            self.insisted = True
            if self.breaks_in:
                self.breaks_in = False
                raise KeyboardInterrupt

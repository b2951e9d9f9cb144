"""Values in shared memory through which a run's processes say "stop" and "I am making progress"."""

import mmap
import os
import signal
import threading
from types import FrameType

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

_WORDS_PER_CACHE_LINE = 16


def _shared_words(count: int) -> memoryview:
    return memoryview(mmap.mmap(-1, 8 * count)).cast("q")


class StopFlag:
    """The signal that asked the run to stop, or 0. Any process may set it, and the training loop polls it."""

    def __init__(self) -> None:
        self._word = _shared_words(1)

    @property
    def signal(self) -> int:
        return self._word[0]

    def raise_for(self, signal_number: int, _frame: FrameType | None = None) -> None:
        self._word[0] = self._word[0] or signal_number

    def catch_signals(self) -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, self.raise_for)
        # A multiprocessing.Pool in the user's code ends its workers with SIGTERM, which is not meant for the run.
        # It is held back during the fork, since it may come before the worker has dropped our handler.
        forking = threading.local()

        def hold() -> None:
            forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

        def release() -> None:
            signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
        os.register_at_fork(before=hold, after_in_parent=release, after_in_child=release)


class Pulse:
    """A rank's progress counter, which the watchdog reads, and whether the rank is waiting for other ranks."""

    def __init__(self) -> None:
        self._words = _shared_words(_WORDS_PER_CACHE_LINE)

    @property
    def beats(self) -> int:
        return self._words[0]

    @property
    def waiting(self) -> bool:
        return bool(self._words[1])

    def beat(self, *, waiting: bool = False) -> None:
        self._words[0] += 1
        self._words[1] = waiting

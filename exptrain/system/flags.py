"""Values in shared memory through which a run's processes say "stop" and "I am making progress"."""

import ctypes
import mmap
import os
import signal
import threading
from types import FrameType
from typing import Self

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class _Shared(ctypes.Structure):
    """Its fields start at 0, and lie in a page of their own that forked processes share."""

    def __new__(cls) -> Self:
        return cls.from_buffer(mmap.mmap(-1, ctypes.sizeof(cls)))


class StopFlag(_Shared):
    """The signal that asked the run to stop, or 0. Any process may set it, and the training loop polls it."""

    _fields_ = (("signal", ctypes.c_int64), ("ignores_ctrl_c", ctypes.c_bool))
    signal: int
    ignores_ctrl_c: bool  # While the user types at the debugger's prompt.

    def raise_for(self, signal_number: int, _frame: FrameType | None = None) -> None:
        if signal_number != signal.SIGINT or not self.ignores_ctrl_c:
            self.signal = self.signal or signal_number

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


class DebuggerState(_Shared):
    """Whether a process is at a breakpoint, and how many breakpoints the throwaway processes have passed over."""

    _fields_ = (("is_prompting", ctypes.c_bool), ("passed_over", ctypes.c_int64))
    is_prompting: bool
    passed_over: int


class Pulse(_Shared):
    """A rank's progress counter, which the watchdog reads, and whether the rank is waiting for other ranks."""

    _fields_ = (("beats", ctypes.c_int64), ("waiting", ctypes.c_bool))

    def beat(self, *, waiting: bool = False) -> None:
        self.beats += 1
        self.waiting = waiting

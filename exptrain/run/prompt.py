"""The runner's end of the debugger: shows what pdb says, and reads the user's commands."""

import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from multiprocessing.connection import Pipe
from types import FrameType

from exptrain.system.debugger import Output, Question
from exptrain.system.flags import StopFlag


class Prompt:
    def __init__(self, stop: StopFlag, redact: Callable[[str], str]) -> None:
        self._stop, self._redact = stop, redact
        self.connection, self.debuggers_end = Pipe()

    def serve(self) -> bool:
        """Takes one message of the debugger. False if the user has quit it, and EOFError if stdin has ended."""
        match self.connection.recv():
            case Output(text):
                with contextlib.suppress(OSError):
                    print(self._redact(text), end="", flush=True)
            case Question(prompt):
                self.connection.send(self._read(self._redact(prompt)))
            case _:
                return False
        return True

    def close(self) -> None:
        self.connection.close()
        self.debuggers_end.close()

    def _read(self, prompt: str) -> str:
        """As in pdb, Ctrl-C drops the line. After another signal the run goes on to its checkpoint."""
        if sys.stdin and sys.stdin.isatty():
            with contextlib.suppress(ImportError):
                import readline  # noqa: F401  Gives `input` line editing and a history.
        with self._interruptible():
            while not self._stop.signal:
                try:
                    return input(prompt)
                except KeyboardInterrupt:
                    print()
                except (OSError, RuntimeError, ValueError) as error:  # There is no stdin, or it is closed.
                    raise EOFError from error
        return "continue"

    @contextlib.contextmanager
    def _interruptible(self) -> Iterator[None]:
        def interrupt(number: int, _frame: FrameType | None) -> None:
            self._stop.raise_for(number)
            raise KeyboardInterrupt

        is_main = threading.current_thread() is threading.main_thread()
        caught = [
            n for n in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if is_main and callable(signal.getsignal(n))
        ]
        handlers = {number: signal.signal(number, interrupt) for number in caught}
        self._stop.ignores_ctrl_c = True
        try:
            yield
        finally:
            self._stop.ignores_ctrl_c = False
            for number, handler in handlers.items():
                signal.signal(number, handler)

"""pdb for a run's processes, whose output goes to logs. It talks through a pipe to the runner, which has the terminal.

One process at a time may prompt. Throwaway processes pass over breakpoints, and in any other a breakpoint is an error.
"""

import contextlib
import io
import os
import pdb
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from types import FrameType
from typing import Any, TextIO, cast

from exptrain.errors import ConfigError
from exptrain.system.flags import DebuggerState

IN_A_SWEEP = "in a sweep. Train one run, without -m and search, and set strategy.workers=1"
ON_SEVERAL_HOSTS = "on several hosts. Start the run without torchrun or srun, and set strategy.workers=1"
ON_SEVERAL_WORKERS = "on several workers. Set strategy.workers=1"
IN_A_LOADER = "in a process that loads data. Set strategy=single strategy.workers=1 loader.workers=0 data.cache=false"


@dataclass(frozen=True)
class Output:
    text: str


@dataclass(frozen=True)
class Question:
    """The runner answers with a line."""

    prompt: str


class Quit:
    """The runner answers by ending the run."""


@dataclass
class _Session:
    runner: Connection
    may_prompt: int | None
    """A process id."""
    where_not: str
    passes_over: bool = False
    state: DebuggerState = field(default_factory=DebuggerState)
    one_thread: threading.RLock = field(default_factory=threading.RLock)


_session: _Session | None = None


def install(runner: Connection, where_not: str | None = None) -> None:
    """Takes over pdb in this process and its forks. With `where_not`, none of them may prompt."""
    global _session
    _session = _Session(runner, None if where_not else os.getpid(), where_not or IN_A_LOADER)
    # The class too, since the user's script may have imported `set_trace` already.
    pdb.set_trace, pdb.Pdb = _set_trace, _Debugger  # type: ignore[misc]


def take_over_from_parent() -> None:
    """For a child that works alone while its parent waits."""
    if _session and _session.may_prompt == os.getppid():
        _session.may_prompt = os.getpid()


def refuse_on_several_workers() -> None:
    if _session and _session.may_prompt:
        _session.may_prompt, _session.where_not = None, ON_SEVERAL_WORKERS


def pass_over_breakpoints() -> None:
    if _session and _session.may_prompt:
        _session.passes_over = True


def breakpoints_passed_over() -> int:
    return _session.state.passed_over if _session else 0


def is_prompting() -> bool:
    """In any process of the run. Time limits do not count meanwhile."""
    return bool(_session and _session.state.is_prompting)


def _set_trace(*, header: str | None = None) -> None:
    _Debugger().set_trace(sys._getframe(1), header=header)


class _Terminal(io.TextIOBase):
    """Stands for both stdin and stdout. What was written after the last newline is the prompt."""

    def __init__(self, runner: Connection) -> None:
        self._runner, self._unfinished = runner, ""

    def write(self, text: str) -> int:
        lines, newline, self._unfinished = (self._unfinished + text).rpartition("\n")
        if newline:
            self._runner.send(Output(lines + newline))
        return len(text)

    def readline(self, size: int = -1) -> str:  # type: ignore[override]
        self._runner.send(Question(self._unfinished))
        self._unfinished = ""
        return f"{self._runner.recv()}\n"


class _Debugger(pdb.Pdb):
    def __init__(self, *_: Any, **__: Any) -> None:
        assert _session
        self._session = _session
        self._terminal = cast(TextIO, _Terminal(_session.runner))
        super().__init__(stdin=self._terminal, stdout=self._terminal, nosigint=True)

    def set_trace(self, frame: FrameType | None = None, *, header: str | None = None) -> None:
        frame = frame or sys._getframe(1)
        if self._stops_at(frame):
            if header:
                self.message(header)
            super().set_trace(frame)

    def interaction(self, frame: FrameType | None, traceback: Any) -> None:
        if self._stops_at(frame or sys._getframe(2)):  # `pdb.post_mortem` comes here without a frame.
            with self._prompting():
                if frame and frame.f_globals.get("__name__", "").startswith("torch._"):
                    self.message("This is inside torch. If the model is compiled, set trainer.compile=false.")
                super().interaction(frame, traceback)

    def set_quit(self) -> None:
        """pdb's own would raise an exception, which the user's code or ours might catch."""
        self._session.runner.send(Quit())
        self._session.runner.recv()

    def _stops_at(self, frame: FrameType) -> bool:
        session = self._session
        if session.passes_over:
            session.state.passed_over += 1
            return False
        if session.may_prompt != os.getpid():
            place = f"{frame.f_code.co_filename}:{frame.f_lineno}"
            raise ConfigError(f"The breakpoint at {place} cannot give a prompt {session.where_not}.")
        return True

    @contextlib.contextmanager
    def _prompting(self) -> Iterator[None]:
        with self._session.one_thread, contextlib.redirect_stdout(self._terminal):
            sys.stderr.flush()
            state, stdin = self._session.state, sys.stdin
            state.is_prompting, sys.stdin = True, self._terminal
            try:
                with contextlib.redirect_stderr(self._terminal):
                    yield
            finally:
                state.is_prompting, sys.stdin = False, stdin

"""Child processes that report to their parent and never outlive it.

Children are forked, so they share the parent's imports, data and anonymous shared memory at no cost.
"""

import contextlib
import fcntl
import gc
import io
import os
import pickle
import signal
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import psutil

from exptrain.system import debugger
from exptrain.system.failure import ChildFailed, Failure
from exptrain.system.operating_system import Lifeline, release_openmp_threads

T = TypeVar("T")

isolated_timeout: ContextVar[float | None] = ContextVar("isolated_timeout", default=None)
in_place_of_fork: ContextVar[Callable[[], contextlib.AbstractContextManager[None]] | None]
in_place_of_fork = ContextVar("in_place_of_fork", default=None)
"""Set while the calling process trains. It makes a context that undoes what a trial changes."""
_children: ContextVar[list["Child"] | None] = ContextVar("children", default=None)

_LOOK_SECONDS = 0.25


class Done:
    """A child's last message when its work returned."""


class Channel:
    """One end of a pipe. It pickles by itself, since `Connection.send` would put tensors into /dev/shm."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    def send(self, message: Any) -> None:
        self.connection.send_bytes(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))

    def receive(self) -> Any:
        return pickle.loads(self.connection.recv_bytes())


class Direct(Channel):
    """Stands for a pipe within one process. Sending calls the `listener`, and there is never a message to wait for."""

    def __init__(self, listener: Callable[[Any], None]) -> None:
        self._listener = listener

    def send(self, message: Any) -> None:
        self._listener(message)

    def receive(self) -> None:
        return None


class Child:
    """Forks to run `work(channel)`, then sends `Done` or a `Failure`, which with `sign_errors` starts with `name`.

    It handles SIGTERM as its parent does, unless `on_sigterm` is given.
    """

    def __init__(
        self,
        name: str,
        work: Callable[[Channel], None],
        *,
        sign_errors: bool = True,
        on_sigterm: Callable[..., None] | None = None,
    ) -> None:
        self.name = name
        self.exit_code: int | None = None
        ours, theirs = Pipe()
        self._lifeline, handler = Lifeline(), on_sigterm or signal.getsignal(signal.SIGTERM)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # Until the child has its handler back.
        try:
            self.pid = _fork()
            if self.pid == 0:
                signal.signal(signal.SIGTERM, handler or signal.SIG_DFL)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if self.pid == 0:
            ours.close()
            _run_child(name if sign_errors else "", work, theirs, self._lifeline)
        theirs.close()
        self._lifeline.hold_in_parent()
        self.channel = Channel(ours)
        if (children := _children.get()) is not None:
            children.append(self)

    def send(self, message: Any) -> None:
        # A dead child is reported by `receive`, which can say how it died.
        with contextlib.suppress(ConnectionError):
            self.channel.send(message)

    def poll(self, seconds: float | None) -> bool:
        """Whether a message comes within `seconds`. They start anew after each stop in the debugger."""
        since = time.monotonic()
        while not self.channel.connection.poll(seconds and min(seconds, _LOOK_SECONDS)):
            if debugger.is_prompting():
                since = time.monotonic()
            elif time.monotonic() - since >= (seconds or 0):
                return False
        return True

    def receive(self) -> Any:
        """The next message, or a `Failure` if the child died first."""
        try:
            return self.channel.receive()
        except (EOFError, OSError):
            return Failure.of_exit(self.name, self._reap())

    def expect(self) -> Any:
        """The next message; a failure is raised."""
        message = self.receive()
        if isinstance(message, Failure):
            raise ChildFailed(message)
        return message

    def kill(self) -> None:
        """Ends the child and all that it started. Harmless when it has ended already."""
        if self.exit_code is None:
            end_tree(self.pid)
            self._reap()
        self.channel.connection.close()
        self._lifeline.let_go()

    def _reap(self) -> int:
        if self.exit_code is None:
            self.exit_code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return self.exit_code


@contextlib.contextmanager
def children_ended() -> Iterator[None]:
    """For a process that lives on, and so does not take its children with it."""
    token = _children.set(children := list[Child]())
    try:
        yield
    finally:
        _children.reset(token)
        for child in children:
            child.kill()


def trains_in_calling_process() -> bool:
    return in_place_of_fork.get() is not None


def with_messages(children: list[Child], seconds: float) -> list[Child]:
    """Those whose `receive` would not block, waiting up to `seconds` for the first."""
    ready = wait([child.channel.connection for child in children], seconds)
    return [child for child in children if child.channel.connection in ready]


class FailedPastBreakpoint(ChildFailed):
    """A throwaway process failed after it had passed over a breakpoint, which no worker will now reach."""

    def __init__(self, failure: Failure, work: Callable[[], object], seconds: float | None) -> None:
        super().__init__(failure)
        self._work, self._seconds = work, seconds

    def repeat_with_prompt(self) -> None:
        def work(_: Channel) -> None:
            debugger.take_over_from_parent()
            self._work()

        child = Child("the trial of the model and data", work)
        try:
            child.poll(self._seconds)
        finally:
            child.kill()


def isolated(work: Callable[[], T], *, may_take_long: bool = False, is_repeat: bool = False) -> T:
    """`work()`, run in a throwaway process: what it opens, draws or changes never reaches the workers."""
    if undone := in_place_of_fork.get():
        try:
            with undone():
                return work()
        except Exception as error:
            raise ChildFailed(Failure.of_exception("", error)) from None
    seconds = None if may_take_long else isolated_timeout.get()

    def give_up(*_: object) -> None:
        raise TimeoutError(f"no progress for {seconds:g} s (trainer.timeout). Threads from __init__ are not forked")

    def timed(channel: Channel) -> None:
        debugger.pass_over_breakpoints()
        signal.signal(signal.SIGALRM, give_up)
        signal.setitimer(signal.ITIMER_REAL, seconds or 0)
        channel.send(work())

    passed_over = debugger.breakpoints_passed_over()
    child = Child("the trial of the model and data", timed, sign_errors=False)
    try:
        if not child.channel.connection.poll(seconds and seconds + 3):  # Stuck where no exception can be raised.
            raise ChildFailed(Failure(f"{child.name} made no progress for {seconds:g} s, which is trainer.timeout"))
        return child.expect()  # type: ignore[no-any-return]
    except ChildFailed as error:
        # A stray kill must not count as a trial's result, by which a run that resumes would choose other kernels.
        if child.exit_code == -signal.SIGKILL and not is_repeat:
            return isolated(work, may_take_long=may_take_long, is_repeat=True)
        if debugger.breakpoints_passed_over() > passed_over:
            raise FailedPastBreakpoint(error.failure, work, seconds) from None
        raise
    finally:
        child.kill()


def descendants(pid: int) -> list[psutil.Process]:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).children(recursive=True)
    return []


def end_tree(pid: int) -> None:
    """Kills a child of ours and all that it started, and waits a moment until those are gone."""
    processes = descendants(pid)
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    deadline = time.monotonic() + 2
    for process in processes:
        with contextlib.suppress(psutil.Error):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.002)


class _RedactedOutput(io.TextIOWrapper):
    def __init__(self, redact: Callable[[str], str]) -> None:
        super().__init__(io.FileIO(1, "w", closefd=False), "utf-8", "backslashreplace", line_buffering=True)
        self._redact = redact

    def write(self, text: str) -> int:
        with contextlib.suppress(OSError):  # A full disk is reported by the runner, not by a `print`.
            super().write(self._redact(text))
        return len(text)


def redirect_output(log: Path, redact: Callable[[str], str] | None = None) -> None:
    """Appends all that this process prints, from Python or from C, to `log`. Children inherit `redact`."""
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    os.close(descriptor)
    if redact or not isinstance(sys.stdout, _RedactedOutput):
        sys.stdout = sys.stderr = _RedactedOutput(redact or str)


def _fork() -> int:
    _flush_output()
    release_openmp_threads()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Python's general warning on fork with threads.
        return os.fork()


def _run_child(error_prefix: str, work: Callable[[Channel], None], connection: Connection, life: Lifeline) -> NoReturn:
    channel = Channel(connection)
    try:
        life.hold_in_child()
        gc.freeze()  # A collection would write to, and so copy, every page that holds an inherited object.
        os.register_at_fork(after_in_child=connection.close)  # Otherwise the pipe would outlive us.
        _reopen_files()
        last: Done | Failure = Done()
        try:
            work(channel)
        except BaseException as error:
            last = Failure.of_exception(error_prefix, error)
        _flush_output()
        channel.send(last)
        # Wait to be killed. Exiting would break other ranks' connections, and their errors would hide the cause.
        while True:
            channel.receive()
    finally:
        os._exit(1)


def _reopen_files() -> None:
    """Gives each file that is open for reading a position of its own; forked processes would share one."""
    for file in psutil.Process().open_files():
        with contextlib.suppress(OSError):
            if fcntl.fcntl(file.fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
                fresh = os.open(file.path, os.O_RDONLY)
                os.lseek(fresh, os.lseek(file.fd, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(fresh, file.fd, inheritable=False)
                os.close(fresh)


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()

"""An exception or a death in another process, described so that the user's own line is easy to find."""

import errno
import signal
import sysconfig
import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from exptrain.errors import ExptrainError, TrainingError

_NOT_THE_USERS = (
    str(Path(__file__).parents[1]) + "/",
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    "<frozen",
)
_LONGEST_MESSAGE = 600


class ConnectionLost(TrainingError):
    """The connection to another host broke. The real cause is usually a failure on that host."""


@dataclass(frozen=True)
class Failure:
    cause: str
    details: str = ""
    death: bool = False  # The process was killed, exited or hung, and raised nothing.
    connection_lost: bool = False

    @classmethod
    def of_exception(cls, who: str, error: BaseException) -> "Failure":
        if isinstance(error, ChildFailed):
            return error.failure
        prefix = f"{who}: " if who else ""
        if isinstance(error, ExptrainError):
            return cls(f"{prefix}{error}", error.details, connection_lost=isinstance(error, ConnectionLost))
        return cls(prefix + describe(error), "".join(traceback.format_exception(error)))

    @classmethod
    def of_exit(cls, who: str, exit_code: int) -> "Failure":
        if exit_code >= 0:
            return cls(f"{who} exited with status {exit_code} before its work was done", death=True)
        hint = ", as the system does when memory runs out" if exit_code == -signal.SIGKILL else ""
        return cls(f"{who} was killed by {signal.Signals(-exit_code).name}{hint}", death=True)


class ChildFailed(Exception):
    """Carries a child's failure up through its parent unchanged."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.cause)
        self.failure = failure


def describe(error: BaseException) -> str:
    """One line: the exception, and the innermost line of the user's code that led to it."""
    message = " ".join(str(error).split())
    if len(message) > _LONGEST_MESSAGE:  # Between words, since half a password would not be recognised and hidden.
        message = message[: message.rfind(" ", 0, _LONGEST_MESSAGE) + 1] + "…"
    message += "".join(f", {note}" for note in getattr(error, "__notes__", ()))
    if isinstance(error, OSError) and error.errno == errno.EMFILE:
        message += ". Raise the limit on open files with `ulimit -n`, or lower strategy.workers"
    return f"{type(error).__name__}: {message}{place_of(error)}"


def place_of(error: BaseException) -> str:
    frames = reversed(traceback.extract_tb(error.__traceback__))
    return users_line((frame.filename, frame.lineno or 0, frame.name) for frame in frames)


def is_users_file(file: str | None) -> bool:
    return file is not None and not file.startswith(_NOT_THE_USERS)


def users_line(innermost_first: Iterable[tuple[str, int, str]]) -> str:
    for file, line, function in innermost_first:
        if is_users_file(file) and function != "<module>":
            return f" (at {file}:{line}, in {function})"
    return ""

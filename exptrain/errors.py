"""The ways in which a command can go wrong, each with its exit status."""

import difflib
from collections.abc import Iterable


class ExptrainError(Exception):
    """`details` holds the traceback, stack or output behind the cause."""

    exit_status = 1

    def __init__(self, cause: str, details: str = "") -> None:
        super().__init__(cause)
        self.details = details


class ConfigError(ExptrainError):
    """A mistake in the config or the data, found before training starts."""

    exit_status = 2


class TrainingError(ExptrainError):
    """A run that began and failed."""


class Interrupted(ExptrainError):
    """A run that a signal stopped."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_status = 128 + signal_number


def suggest(wrong: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest match, or else the choices."""
    choices = sorted(known)
    by_lower_case = {choice.lower(): choice for choice in choices}
    if near := difflib.get_close_matches(wrong.lower(), by_lower_case, n=1):
        return f"Did you mean {by_lower_case[near[0]]}?"
    if not choices:
        return ""
    return f"Choose from {', '.join(choices[:20])}{', …' if len(choices) > 20 else '.'}"

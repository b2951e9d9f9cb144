"""Counts, figures and lists, as messages give them."""

from collections.abc import Collection

MOST_SHOWN_VALUES = 5
"""Of one of `task.metrics`. More would fill the terminal, and go to a file."""


def listed(names: Collection[object], most: int = 40) -> str:
    return ", ".join(map(str, list(names)[:most])) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def figure(value: float, digits: int, sign: str = "") -> str:
    """With this many significant digits, zeros included."""
    return f"{value:{sign}#.{digits}g}".removesuffix(".")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"

"""Patterns that pick some of a model's weights by name."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from exptrain.errors import ConfigError, suggest


def picked(names: Collection[str], patterns: Iterable[str], key: str) -> set[str]:
    """A pattern names a weight or a module that holds it, and may have `*` and `?`. Each must match something."""
    found: set[str] = set()
    for pattern in patterns:
        if not (matches := {name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")}):
            known = {part for name in names for part in (name.partition(".")[0], name.rpartition(".")[0] or name)}
            raise ConfigError(f"{key}: {pattern} matches no weight that it could apply to. {suggest(pattern, known)}")
        found |= matches
    return found

"""Patterns that pick some of a model's weights by name."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from exptrain.errors import ConfigError, suggest


def matching(names: Iterable[str], patterns: Collection[str]) -> set[str]:
    """A pattern names a weight or a module that holds it, and may have `*` and `?`."""
    return {name for name in names for one in patterns if fnmatchcase(name, one) or fnmatchcase(name, f"{one}.*")}


def picked(names: Collection[str], patterns: Collection[str], key: str) -> set[str]:
    """As `matching`, where each pattern must match something."""
    for pattern in (pattern for pattern in patterns if not matching(names, [pattern])):
        known = {part for name in names for part in (name.partition(".")[0], name.rpartition(".")[0] or name)}
        raise ConfigError(f"{key}: {pattern} matches no weight that it could apply to. {suggest(pattern, known)}")
    return matching(names, patterns)

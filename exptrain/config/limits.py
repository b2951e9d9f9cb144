"""Refuses configs that would take hours to expand or overflow the stack, before they do."""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from exptrain.errors import ConfigError

DEEPEST = 50
MOST_REPEATED = 5000
"""How many values aliases or interpolations may add. Building that many takes seconds."""
CIRCLE = f"The config refers to itself in a circle, or is nested over {DEEPEST} levels deep. Simplify it."

_CHARACTERS_PER_VALUE = 100  # A long text counts as several values.
_CHARACTERS_PER_STEP = 5  # Parsing this much of an interpolation takes about as long as building a value.
_LONGEST_KEY = 255  # Hydra looks for a folder of each key's name.


@dataclass
class _Node:
    anchor: str | None
    values: float = 1
    levels: int = 0


def check_yaml(path: Path, loader: Any = yaml.SafeLoader) -> None:
    """Follows the parser's events, and expands nothing. Mistakes of syntax are left to the real loader.

    `loader` must parse as that one does. The default is OmegaConf's parser, and libyaml's accepts other files.
    """
    unclosed, repeated = [_Node(None)], 0.0
    anchors: dict[str | None, _Node] = {}
    with contextlib.suppress(yaml.YAMLError), path.open("rb") as file:
        for event in yaml.parse(file, loader):
            if isinstance(event, yaml.CollectionStartEvent):
                unclosed.append(_Node(event.anchor, levels=1))
                node = _Node(event.anchor, values=float("inf"))  # Until it ends, an alias of it lies inside it.
            elif isinstance(event, yaml.CollectionEndEvent):
                node = unclosed.pop()
            elif isinstance(event, yaml.ScalarEvent):
                node = _Node(event.anchor, 1 + len(event.value) // _CHARACTERS_PER_VALUE)
            elif isinstance(event, yaml.AliasEvent):
                node = anchors.get(event.anchor, _Node(None))
                repeated += node.values
            else:
                continue
            if node.anchor:
                anchors[node.anchor] = node
            if not isinstance(event, yaml.CollectionStartEvent):
                unclosed[-1].values += node.values
                unclosed[-1].levels = max(unclosed[-1].levels, node.levels + 1)
            if repeated > MOST_REPEATED:
                raise ConfigError(
                    f"{_place(path, event)}: the aliases expand to over {MOST_REPEATED:,} values. Repeat less."
                )
            if len(unclosed) - 1 + node.levels > DEEPEST:
                raise ConfigError(f"{_place(path, event)}: it is nested over {DEEPEST} levels deep. Flatten it.")


def check_override(key: str, value: str) -> None:
    brackets = () if value.startswith(("'", '"')) else re.findall(r"[][{}]", value)
    if key.count(".") + max(itertools.accumulate(1 if mark in "[{" else -1 for mark in brackets), default=0) >= DEEPEST:
        raise ConfigError(f"{key[:40]}… is nested over {DEEPEST} levels deep. Flatten it.")
    if len(key.encode(errors="replace")) > _LONGEST_KEY:
        raise ConfigError(f"{key[:40]}… is too long: a key may have {_LONGEST_KEY} bytes.")


def check_composed(node: Any, key: tuple[str, ...] = ()) -> None:
    """Files nest inside each other."""
    if isinstance(node, dict | list):
        if len(key) >= DEEPEST:
            raise ConfigError(f"{'.'.join(key[:3])}… is nested over {DEEPEST} levels deep. Flatten it.")
        for name, child in node.items() if isinstance(node, dict) else enumerate(node):
            check_composed(child, (*key, str(name)))


class _TooMany(BaseException):
    """No `Exception`, which OmegaConf would wrap or swallow."""


@contextlib.contextmanager
def budget(owner: type, method: str, cost: Callable[..., int], what: str) -> Iterator[None]:
    """Ends the block once the calls of `method` have cost too much. `cost` gets a call's result and its arguments."""
    plain, spent = getattr(owner, method), 0

    def counted(*arguments: Any, **named: Any) -> Any:
        nonlocal spent
        result = plain(*arguments, **named)
        if (spent := spent + cost(result, *arguments, **named)) > MOST_REPEATED:
            raise _TooMany(f"In this config, {what}. Repeat less.")
        return result

    setattr(owner, method, counted)
    try:
        yield
    except _TooMany as error:
        raise ConfigError(str(error)) from None
    finally:
        setattr(owner, method, plain)


def few_interpolations() -> contextlib.AbstractContextManager[None]:
    """Counts them as they are resolved, which covers every way of writing one. Resolving each once is free."""
    from omegaconf import Container

    seen: dict[int, object] = {}

    def cost(result: object, *_: object, node: object, **__: object) -> int:
        repeated = 1 + len(str(node)) // _CHARACTERS_PER_STEP if id(node) in seen else 0
        seen[id(node)] = node
        return repeated + len(str(result)) // _CHARACTERS_PER_VALUE

    return budget(Container, "resolve_parse_tree", cost, f"the interpolations expand to over {MOST_REPEATED:,} values")


def _place(path: Path, event: yaml.Event) -> str:
    return f"{path}, line {event.start_mark.line + 1}" if event.start_mark else str(path)

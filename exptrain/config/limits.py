"""Refuses configs that would take hours to expand or overflow the stack, before OmegaConf builds them."""

import contextlib
import itertools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from exptrain.errors import ConfigError

DEEPEST = 50
MOST_REPEATED = 100_000
"""How many values the aliases of a file, or the interpolations of a config, may stand for."""
CIRCLE = f"The config refers to itself in a circle, or is nested over {DEEPEST} levels deep. Simplify it."

_CHARACTERS_PER_VALUE = 100  # A long text counts as several values.
_LONGEST_KEY = 255  # Hydra looks for a folder of each key's name.
_REFERENCE = re.compile(r"(?<!\\)\$\{\s*(?:oc\.[\w.]+:\s*)?(\.*)([\w.\[\]-]+)\s*[,}]")

_Key = tuple[str, ...]


@dataclass
class _Node:
    anchor: str | None
    values: float = 1
    levels: int = 0


def check_yaml(path: Path) -> None:
    """Follows the parser's events, and expands nothing. Mistakes of syntax are left to the real loader."""
    unclosed, repeated = [_Node(None)], 0.0
    anchors: dict[str | None, _Node] = {}
    with contextlib.suppress(yaml.YAMLError), path.open("rb") as file:
        for event in yaml.parse(file, yaml.SafeLoader):  # OmegaConf's parser. libyaml's accepts other files.
            if isinstance(event, yaml.CollectionStartEvent):
                unclosed.append(_Node(event.anchor, levels=1))
                node = _Node(event.anchor, values=float("inf"))  # Until it ends, an alias of it lies inside it.
            elif isinstance(event, yaml.CollectionEndEvent):
                node = unclosed.pop()
            elif isinstance(event, yaml.ScalarEvent):
                node = _Node(event.anchor, _values_in(event.value))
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


def check_composed(config: dict[str, Any]) -> None:
    """Files nest inside each other, and `${key}` multiplies as an alias does."""
    nodes: dict[_Key, Any] = {}
    sizes: dict[_Key, int] = {}

    def collect(key: _Key, node: Any) -> None:
        nodes[key] = node
        if isinstance(node, dict | list) and len(key) >= DEEPEST:
            raise ConfigError(f"{'.'.join(key[:3])}… is nested over {DEEPEST} levels deep. Flatten it.")
        for name, child in _children(node):
            collect((*key, str(name)), child)

    def size(key: _Key) -> int:
        if key not in sizes:
            sizes[key] = 1  # OmegaConf reports a circle itself.
            inside = sum(size((*key, str(name))) for name, _ in _children(nodes[key]))
            sizes[key] = _values_in(nodes[key]) + inside + referred_to(key)
        return sizes[key]

    def referred_to(key: _Key) -> int:
        total = 0
        for dots, name in _REFERENCE.findall(nodes[key]) if isinstance(nodes[key], str) else ():
            target = (*(key[: -len(dots)] if dots else ()), *re.findall(r"[\w-]+", name))
            while target not in nodes:  # The path may lead through another interpolation.
                target = target[:-1]
            total += size(target) if target else 0
        return total

    collect((), config)
    repeated = 0
    for key in nodes:
        if (repeated := repeated + referred_to(key)) > MOST_REPEATED:
            raise ConfigError(
                f"{'.'.join(key)}: the interpolations expand to over {MOST_REPEATED:,} values. Repeat less."
            )


def _children(node: Any) -> list[tuple[Any, Any]]:
    return list(node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ())


def _values_in(node: Any) -> int:
    return 1 + (len(node) // _CHARACTERS_PER_VALUE if isinstance(node, str) else 0)


def _place(path: Path, event: yaml.Event) -> str:
    return f"{path}, line {event.start_mark.line + 1}" if event.start_mark else str(path)

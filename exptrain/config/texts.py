"""Finds and changes the texts in a config, or in its settings."""

from collections.abc import Callable, Iterator
from typing import Any


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple) or _is_section(value):
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts_in(item)


def map_texts(value: Any, change: Callable[[str], str]) -> Any:
    if _is_section(value):
        changed = {name: new for name, item in value if (new := map_texts(item, change)) != item}
        return value.model_copy(update=changed)
    if isinstance(value, dict):
        return {name: map_texts(item, change) for name, item in value.items()}
    if isinstance(value, list):
        return [map_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def escaped(value: Any) -> Any:
    """So that OmegaConf takes none of its texts for an interpolation."""
    return map_texts(value, lambda text: text.replace("${", r"\${"))


def _is_section(value: Any) -> bool:
    """Known without importing pydantic, which `--help` has no time for."""
    return type(value).__module__ == "exptrain.config.settings"

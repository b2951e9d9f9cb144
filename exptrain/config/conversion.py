"""`_convert_: none` and `_recursive_: false` change what a class gets only in a config that has the mark below."""

from typing import Any

_MARK = {"runtime": {"version_base": "1.3"}}
"""In the config's `hydra` section."""
_KEYS = (("_convert_", "none"), ("_recursive_", False))


def marked(raw: dict[str, Any]) -> dict[str, Any]:
    return raw if _without_key(raw) == raw else raw | {"hydra": raw.get("hydra", {}) | _MARK}


def as_it_applies(config: dict[str, Any]) -> dict[str, Any]:
    """Without the mark, and without the keys where they did nothing."""
    if "runtime" not in (section := config.get("hydra") or {}):
        return _without_key(config)  # type: ignore[no-any-return]
    return config | {"hydra": {name: value for name, value in section.items() if name not in _MARK}}


def _without_key(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_key(item) for name, item in value.items() if (name, item) not in _KEYS}
    return [_without_key(item) for item in value] if isinstance(value, list) else value

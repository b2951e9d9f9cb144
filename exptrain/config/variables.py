"""Top-level keys of the user's own, such as `paths.root`. They are allowed where an interpolation uses them."""

import re
from collections.abc import Collection
from typing import Any

from exptrain.config.settings import Settings
from exptrain.config.texts import texts_in
from exptrain.errors import ConfigError

_INTERPOLATION = re.compile(r"\$\{(?:oc\.select:|oc\.dict\.\w+:)? *'?([\w.\[\]-]+) *(?=[,'}$])")
Key = tuple[str, ...]


def own_keys(config: dict[str, Any]) -> set[str]:
    return config.keys() - Settings.model_fields.keys()


def variables_of(config: dict[str, Any], *others: Any) -> set[str]:
    """The own keys that the settings or the `others` use, directly or through each other."""
    own, found = own_keys(config), set[str]()
    users = [*others, *(value for name, value in config.items() if name not in own)]
    while new := (own - found) & {path[0] for path in _references(users)}:
        found |= new
        users = [config[name] for name in new]
    return found


def without(config: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in config.items() if name not in names}


def used_parts(config: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    """The variables of these `names`, without the keys in them that nothing uses. Those may be secrets."""
    references = _references(config)

    def pruned(value: Any, path: Key) -> Any:
        if not isinstance(value, dict):
            return value
        inner = {name: pruned(item, (*path, str(name))) for name, item in value.items()}
        return {name: item for name, item in inner.items() if _is_used((*path, str(name)), references, item)}

    return {name: pruned(config[name], (name,)) for name in sorted(names)}


def refuse_unused(typed: Collection[str], config: dict[str, Any], variables: Collection[str], *others: Any) -> None:
    """Catches a typed key in one of the `variables` that nothing uses."""
    references = _references([config, *others])
    for path in (tuple(key.split(".")) for key in sorted(typed)):
        if path[0] in variables and not _is_used(path, references):
            raise ConfigError(f"{'.'.join(path)} would have no effect, since no interpolation uses it.")


def dependents(texts: dict[str, Any], changed: Collection[str]) -> set[str]:
    """The keys of the `texts` whose interpolations use a `changed` key, directly or through each other."""
    found, paths = set[str](), {tuple(key.split(".")) for key in changed}
    uses = {key: _references(text) for key, text in texts.items()}
    while new := {key for key in texts.keys() - found if any(_overlap(a, b) for a in paths for b in uses[key])}:
        found, paths = found | new, {tuple(key.split(".")) for key in new}
    return found


def _is_used(path: Key, references: set[Key], inner: Any = None) -> bool:
    """A relative interpolation gives only the last names of its key."""
    has_used_keys = isinstance(inner, dict) and bool(inner)
    return has_used_keys or any(path[-1] in used or _overlap(path, used) for used in references)


def _overlap(one: Key, other: Key) -> bool:
    return one[: len(other)] == other[: len(one)]


def _references(config: Any) -> set[Key]:
    found = (path for text in texts_in(config) for path in _INTERPOLATION.findall(text))
    return {names for path in found if (names := tuple(re.findall(r"[\w-]+", path)))}

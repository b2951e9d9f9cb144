"""Top-level keys of the user's own, such as `paths.root`. They are allowed where an interpolation uses them."""

import re
from collections.abc import Collection
from typing import Any

from exptrain.config.settings import Settings
from exptrain.config.texts import texts_in
from exptrain.errors import ConfigError

_INTERPOLATION = re.compile(r"\$\{(?:oc\.select:|oc\.dict\.\w+:)? *'?([\w.\[\]-]+) *(?=[,'}$])")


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


def refuse_unused(typed: Collection[str], config: dict[str, Any], *others: Any) -> None:
    """Catches a mistyped key inside a variable."""
    variables, references = variables_of(config, *others), _references([config, *others])
    for path in (tuple(key.split(".")) for key in sorted(typed)):
        is_used = any(path[-1] in used or used == path[: len(used)] for used in references)
        if path[0] in variables and not is_used:
            raise ConfigError(f"{'.'.join(path)} would have no effect, since no interpolation uses it.")


def _references(config: Any) -> set[tuple[str, ...]]:
    found = (path for text in texts_in(config) for path in _INTERPOLATION.findall(text))
    return {names for path in found if (names := tuple(re.findall(r"[\w-]+", path)))}

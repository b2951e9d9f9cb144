"""What the packaged YAML files say about a config, known without importing torch."""

import functools
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from exptrain.config.groups import PACKAGED, PRIMARY, packaged_options, users_folders
from exptrain.config.resolved import flatten
from exptrain.config.settings import SPECIAL_KEYS, Settings
from exptrain.errors import ConfigError, suggest

SERIES_READER, SERIES_MODEL = "exptrain.data.timeseries.read", "forecaster"
"""That reader's data gets this model, if nothing is said of the model."""
_BEFORE_THE_KEY = {"split": {"per_site": False}}
"""What exptrain did before it had these keys, where that is not their default."""


@functools.cache
def _file(name: str) -> dict[str, Any]:
    """The values that a packaged file sets, nested as in the whole config."""
    path = PACKAGED / f"{name}.yaml"
    if not path.is_file():
        return {}
    values: dict[str, Any] = OmegaConf.to_container(OmegaConf.load(path))  # type: ignore[assignment]
    group = name.rpartition("/")[0]
    return {group: values} if group and not path.read_text().startswith("# @package _global_") else values


def option_defaults(group: str, option: str | None) -> dict[str, Any]:
    return _file(f"{group}/{option}").get(group, {})  # type: ignore[no-any-return]


def with_later_keys(stored: dict[str, Any]) -> dict[str, Any]:
    """Fills in the keys that were added to exptrain after this config was stored, with what it did until then."""
    defaults = _file(PRIMARY)
    return stored | {
        name: defaults[name] | _BEFORE_THE_KEY.get(name, {}) | stored.get(name, {})
        for name in ("split", "task", "trainer", "loader", "tracking", "hooks")
    }


def overrides_as_before(stored: dict[str, Any], words: Collection[str]) -> list[str]:
    """They make a config that is composed now treat those later keys as this stored one does.

    `words` are the stored command's overrides and the axes of its search.
    """
    known = dict(flatten(stored))
    had_mlp = known.get("data._target_") == SERIES_READER and known["choices.model"] == "mlp"
    is_picked = any(re.match(r"\W*model\b", word) for word in words)
    later = [f"{key}={value}" for key, value in flatten(_BEFORE_THE_KEY) if key not in known]
    return later + ["model=mlp"] * (had_mlp and not is_picked)


def implied_by(choices: dict[str, str]) -> dict[str, Any]:
    """The values, by dotted key, that these options give when nothing else is set."""
    names = [PRIMARY, *(f"{group}/{option}" for group, option in choices.items())]
    return {key: value for name in names for key, value in flatten(_file(name))}


def is_set_by_options(key: str, choices: dict[str, Any], config_dir: str | Path | None) -> bool:
    """Whether one of the user's files that these options name sets a key, if only to its default."""
    files = (
        folder / group / f"{option}.yaml" for folder in users_folders(config_dir) for group, option in choices.items()
    )
    return any(key in dict(flatten(OmegaConf.to_container(OmegaConf.load(file)))) for file in files if file.is_file())  # type: ignore[arg-type]


def drop_foreign_defaults(raw: dict[str, Any], group: str, option: str | None, typed: Collection[str]) -> None:
    """When the command names another class, removes the arguments that were meant for the packaged one."""
    defaults, section = option_defaults(group, option), raw.get(group)
    if not isinstance(section, dict) or section.get("_target_") == defaults.get("_target_"):
        return
    if f"{group}._target_" not in typed:  # In a YAML file, set and inherited values look the same.
        return
    for name, value in defaults.items():
        is_general = name in ("_target_", "lr", "interval", "workers")
        if not is_general and f"{group}.{name}" not in typed and section.get(name) == value:
            section.pop(name, None)


def inherited_arguments(raw: dict[str, Any], group: str, is_set: Callable[[str], bool]) -> str | None:
    """A note, if a file names another class and Hydra's merging hands it arguments of the packaged one."""
    option = raw["choices"].get(group)
    defaults, section = option_defaults(group, option), raw.get(group)
    if not isinstance(section, dict) or defaults.get("_target_") in (section.get("_target_"), None, "???"):
        return None
    kept = [name for name, value in defaults.items() if value is not None and section.get(name) == value]
    if inherited := [f"{name}={section[name]}" for name in kept if not is_set(f"{group}.{name}")]:
        return (
            f"{section.get('_target_')} inherits {', '.join(inherited)} from {group}={option}. Set these "
            f"in your file, or give the class a file of its own in conf/{group}."
        )
    return None


def check_arguments(settings: Settings) -> None:
    """Refuses keys that a packaged option does not have. Other targets are checked when they are built."""
    name = settings.choices["strategy"]
    if _file(f"strategy/{name}").get("loader", {}).get("workers") and not settings.loader.workers:
        raise ConfigError(f"strategy={name} needs loader.workers of 1 or more. Without loaders, use strategy=single.")
    sections = {
        "data": settings.data,
        "model": settings.model,
        "scheduler": settings.scheduler.spec,
        "strategy": settings.strategy.model_dump(exclude_unset=True),
    }
    for group, section in sections.items():
        option = settings.choices.get(group)
        defaults = option_defaults(group, option)
        target = section.get("_target_")
        if not defaults or target != defaults["_target_"] or not str(target or "exptrain.").startswith("exptrain."):
            continue
        for name in section.keys() - defaults.keys() - set(SPECIAL_KEYS):
            raise ConfigError(f"{group}={option} has no key {group}.{name}. {_hint(group, name, defaults)}")


def _hint(group: str, name: str, defaults: dict[str, Any]) -> str:
    if owners := [option for option in packaged_options(group) if name in option_defaults(group, option)]:
        return f"It belongs to {group}={' or '.join(owners)}."
    return suggest(name, (key for key in defaults if key != "_target_"))

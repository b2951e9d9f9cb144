"""Applies overrides to a stored config, for `resume`, `evaluate`, `predict` and `export`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from exptrain.config.explanations import explained
from exptrain.config.overrides import Override
from exptrain.config.packaged import check_arguments, with_later_keys
from exptrain.config.resolved import Config, is_path, resolve
from exptrain.config.variables import own_keys, variables_of, without
from exptrain.errors import ConfigError


def amend(stored: dict[str, Any], words: Sequence[str]) -> Config:
    overrides = [Override.parse(word) for word in words]
    picks = [o for o in overrides if o.picks_option or o.key in stored["choices"]]
    for override in picks:
        if (chosen := stored["choices"].get(override.key)) != override.value:
            raise ConfigError(f"{override}: this run has {override.key}={chosen}, which cannot change.")
    with explained(words):
        config = OmegaConf.create(stored := with_later_keys(stored))
        for override in (override for override in overrides if override not in picks):
            value = None if override.value is None else typed_value(override)
            # The run's own paths are relative to where it was started; a new one is relative to here.
            if override.key.startswith("data.") and is_path(override.key):
                value = from_directory(Path.cwd(), value)
            OmegaConf.update(config, override.key, value, merge=False, force_add=True)
    raw: dict[str, Any] = OmegaConf.to_container(config)  # type: ignore[assignment]
    amended = resolve(without(raw, own_keys(stored) - variables_of(raw)))
    check_arguments(amended.settings)
    return amended


def typed_value(override: Override, or_sweep: str = "") -> Any:
    """For a deletion, the value that the key must have."""
    parsed = OverridesParser.create().parse_override(override.for_hydra())
    if parsed.is_sweep_override():
        raise ConfigError(f"{override.key} has several values. Write a list as [a,b]{or_sweep}.")
    return parsed.value()


def from_directory(directory: Path, value: Any) -> Any:
    is_local_path = isinstance(value, str) and "${" not in value and "://" not in value
    return str(directory / Path(value).expanduser()) if is_local_path else value

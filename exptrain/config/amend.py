"""Applies overrides to a stored config, for `resume`, `evaluate`, `predict` and `export`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from exptrain.config.compose import explained
from exptrain.config.overrides import Override
from exptrain.config.packaged import check_arguments, with_later_keys
from exptrain.config.resolved import Config, resolve
from exptrain.errors import ConfigError


def amend(stored: dict[str, Any], words: Sequence[str]) -> Config:
    config = OmegaConf.create(with_later_keys(stored))
    for override in map(Override.parse, words):
        if override.picks_option:
            if (chosen := stored["choices"].get(override.key)) != override.value:
                raise ConfigError(f"{override}: this run has {override.key}={chosen}, which cannot change.")
            continue
        with explained(words):
            parsed = OverridesParser.create().parse_override(override.for_hydra())
            if parsed.is_sweep_override():
                raise ConfigError(f"{override.key} has several values. Write a list as [a,b].")
            value = parsed.value()
            # The run's own paths are relative to where it was started; a new one is relative to here.
            is_path = override.key.startswith("data.") and override.key.endswith(("path", ".list"))
            if is_path and isinstance(value, str) and "${" not in value:
                value = str(Path(value).expanduser().absolute())
            OmegaConf.update(config, override.key, value, merge=False, force_add=True)
    amended = resolve(OmegaConf.to_container(config))  # type: ignore[arg-type]
    check_arguments(amended.settings)
    return amended

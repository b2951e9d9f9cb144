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
        raw = with_values(with_later_keys(stored), [o for o in overrides if o not in picks], Path.cwd())
    amended = resolve(raw)
    check_arguments(amended.settings)
    return amended


def with_values(
    stored: dict[str, Any], overrides: Sequence[Override], typed_in: Path, or_sweep: str = ""
) -> dict[str, Any]:
    config = OmegaConf.create(stored)
    for override in overrides:
        parsed = OverridesParser.create().parse_override(override.for_hydra())
        if parsed.is_sweep_override():
            raise ConfigError(f"{override.key} has several values. Write a list as [a,b]{or_sweep}.")
        value = None if override.value is None else parsed.value()
        # The run's own paths are relative to where it was started; a new one is relative to where it was typed.
        if is_path(override.key) and isinstance(value, str) and "${" not in value:
            value = str(typed_in / Path(value).expanduser())
        OmegaConf.update(config, override.key, value, merge=False, force_add=True)
    raw: dict[str, Any] = OmegaConf.to_container(config)  # type: ignore[assignment]
    return without(raw, own_keys(stored) - variables_of(raw))

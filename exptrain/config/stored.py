"""Composes a config from the one that an earlier run stored, for `rerun`."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.types import RunMode
from omegaconf import DictConfig, open_dict

from exptrain.config import hydra_keys
from exptrain.config.amend import with_values
from exptrain.config.compose import Composer
from exptrain.config.groups import GROUPS
from exptrain.config.options import BUILT_FROM_TARGET, let_options_win, put, remove
from exptrain.config.overrides import Override
from exptrain.config.packaged import implied_by, with_later_keys
from exptrain.config.resolved import flatten
from exptrain.config.variables import without
from exptrain.errors import ConfigError


class StoredComposer(Composer):
    """YAML files give only the options that the command picks, and the launch.

    `original` has the run's `dir` and `config`, and the directory that the command was `typed_in`.
    """

    def __init__(self, original: dict[str, Any], config_dir: str | Path | None = None) -> None:
        super().__init__(config_dir)
        self.original = original

    def command(self, words: Sequence[str]) -> list[str]:
        return ["rerun", self.original["dir"], *super().command(words)]

    def load(self, overrides: Sequence[Override], mode: RunMode = RunMode.RUN) -> DictConfig:
        for override in (override for override in overrides if override.key == "experiment"):
            raise ConfigError(f"{override}: a rerun takes the place of a recipe. Override single keys or groups.")
        launch = [override for override in overrides if not _is_value(override)]
        whole = super().load(launch, mode)
        if any(override.is_hydras and "${" in str(override) for override in launch):  # Such as out/${seed}.
            with open_dict(whole):
                for name, section in without(self._changed(overrides), ["choices", "hydra"]).items():
                    whole[name] = section
        return whole

    def _job_config(self, whole: DictConfig, node: dict[str, Any], overrides: list[Override]) -> dict[str, Any]:
        raw = self._changed(overrides)
        for key, value in flatten(hydra_keys.stored_section(node)):
            if any(override.is_hydras and override.picks_option for override in overrides):
                put(raw, key, value)
        node["runtime"]["choices"] = dict(raw["choices"])
        node["job"]["env_set"] = raw.get("hydra", {}).get("job", {}).get("env_set") or {}
        with open_dict(whole):
            whole.hydra.runtime.choices.update(raw["choices"])
            whole.hydra.job.override_dirname = node["job"]["override_dirname"] = ",".join(
                sorted(hydra_keys.safe_to_store([str(override) for override in overrides if not override.is_hydras]))
            )
        return raw

    def _changed(self, overrides: Sequence[Override]) -> dict[str, Any]:
        raw = copy.deepcopy(with_later_keys(self.original["config"]))
        picks = [o for o in overrides if o.picks_option and not o.is_hydras]
        for pick in (pick for pick in picks if pick.value is None):
            raise ConfigError(f"{pick}: the run's config no longer tells what came from that group. Set the keys.")
        chosen = raw["choices"] | {pick.key: str(pick.value) for pick in picks}
        _undo_earlier_options(raw, chosen)
        earlier = {pick.key: raw["choices"].get(pick.key) for pick in picks}
        let_options_win(self.files, raw, [o for o in overrides if not _is_value(o)], earlier, in_other_sections=True)
        values = [override for override in overrides if _is_value(override)]
        raw = with_values(raw | {"choices": chosen}, values, Path(self.original["typed_in"]), ", or add -m")
        for override in values:  # Elsewhere a key must stay, and null switches it off.
            if override.value is None and override.key.startswith((*BUILT_FROM_TARGET, "hydra.", "task.metrics.")):
                remove(raw, override.key)
        return raw


def _is_value(override: Override) -> bool:
    is_of_launch = override.key.startswith(("hydra.", "search.")) and not override.key.startswith(hydra_keys.STORED)
    return not override.picks_option and not is_of_launch


def _undo_earlier_options(raw: dict[str, Any], chosen: dict[str, str]) -> None:
    """Some options set keys of other sections, as `strategy=prefetch` does `loader.workers`."""
    before, after, values = implied_by(raw["choices"]), implied_by(chosen), dict(flatten(raw))
    for key, value in before.items():
        if key.partition(".")[0] not in GROUPS and values.get(key) == value != after.get(key, value):
            put(raw, key, after[key])

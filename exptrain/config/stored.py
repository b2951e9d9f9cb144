"""Composes a config from the one that an earlier run stored, for `rerun`."""

import copy
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.errors import MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from exptrain.config import conversion, hydra_keys
from exptrain.config.amend import from_directory, typed_value
from exptrain.config.compose import Composer
from exptrain.config.groups import GROUPS, PRIMARY, packaged_options
from exptrain.config.links import revive
from exptrain.config.options import BUILT_FROM_TARGET, let_options_win, put, recipes_in, remove
from exptrain.config.overrides import Override
from exptrain.config.packaged import implied_by, with_later_keys
from exptrain.config.resolved import flatten, is_path
from exptrain.config.variables import own_keys, without
from exptrain.errors import ConfigError


class StoredComposer(Composer):
    """YAML files give only the options that the command picks, and the launch.

    `original` has the run's `dir`, `config`, `stale_links` and `home`, and where the command was `typed_in`.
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
        if recipes_in(overrides) or any(override.is_hydras and override.picks_option for override in overrides):
            typed = {override.key for override in overrides}
            for key, value in flatten(hydra_keys.stored_section(node)):
                if key not in typed:
                    put(raw, key, value)
        node["runtime"]["choices"] = dict(raw["choices"])
        node["job"]["env_set"] = raw.get("hydra", {}).get("job", {}).get("env_set") or {}
        with open_dict(whole):
            whole.hydra.runtime.choices.update(raw["choices"])
            whole.hydra.job.override_dirname = node["job"]["override_dirname"] = ",".join(
                sorted(hydra_keys.safe_to_store([str(override) for override in overrides if not override.is_hydras]))
            )
        return raw

    def _earlier_variables(self, raw: dict[str, Any], overrides: list[Override]) -> set[str]:
        return own_keys(raw) & own_keys(self.original["config"]) | super()._earlier_variables(raw, overrides)

    def _groups_from_files(self, typed: set[str]) -> list[str]:
        return [group for group in super()._groups_from_files(typed) if group in typed]

    def _replacements(self, whole: DictConfig, raw: dict[str, Any], overrides: list[Override]) -> list[str]:
        return []

    def _changed(self, overrides: Sequence[Override]) -> dict[str, Any]:
        raw = copy.deepcopy(conversion.as_it_applies(with_later_keys(self.original["config"])))
        launch = [override for override in overrides if not _is_value(override)]
        launch += self._picked_by_own_options(launch)
        picks = [o for o in launch if o.picks_option and not o.is_hydras]
        for pick in (pick for pick in picks if pick.value is None):
            raise ConfigError(f"{pick}: the run's config no longer tells what came from that group. Set the keys.")
        revive(raw, self.original.get("stale_links", {}), [override.key for override in (*overrides, *picks)])
        chosen = raw["choices"] | {pick.key: str(pick.value) for pick in picks}
        _undo_earlier_options(raw, chosen)
        for pick in (pick for pick in picks if pick.is_own_group or self._is_own_file(pick.key, raw["choices"])):
            self._undo_own_option(raw, pick, launch)
        earlier = {pick.key: raw["choices"].get(pick.key) for pick in picks}
        let_options_win(self.files, raw, launch, earlier, in_other_sections=True)
        return self._with_values(raw | {"choices": chosen}, [o for o in overrides if _is_value(o)])

    def _picked_by_own_options(self, launch: list[Override]) -> list[Override]:
        """Such as the optimizer, for a file with `override /optimizer: adam`."""
        if not recipes_in(launch):
            return []
        listed = self.files.loader.compute_defaults_list(PRIMARY, self.files.words_for_hydra(launch), RunMode.RUN)
        named, typed = listed.overrides.override_choices, {override.key for override in launch}
        return [Override(group, named[group]) for group in GROUPS if group in named and group not in typed]

    def _is_own_file(self, group: str, choices: dict[str, str]) -> bool:
        is_own = group in GROUPS and choices.get(group) not in packaged_options(group)
        return is_own and choices.get(group) in self.loader.get_group_options(group, config_name=PRIMARY)

    def _undo_own_option(self, raw: dict[str, Any], pick: Override, launch: list[Override]) -> None:
        earlier = dataclasses.replace(pick, value=raw["choices"].get(pick.key))
        if earlier.value in (None, pick.value):
            return
        try:
            _, was_set = self.files.values_set_by(earlier, [earlier if o == pick else o for o in launch])
        except MissingConfigException:
            raise ConfigError(
                f"{pick}: the file of {earlier} is gone, so what it set is unknown. Set the keys."
            ) from None
        values, defaults = dict(flatten(raw)), implied_by(raw["choices"])
        for key in (key for key, value in was_set.items() if values.get(key) == value):
            put(raw, key, defaults[key]) if key in defaults else remove(raw, key)
        for key in [key for key, value in flatten(raw) if value == {} != values.get(key) and key in defaults]:
            put(raw, key, defaults[key])  # Emptied, as `task.loss` is when its `_target_` goes.

    def _with_values(self, raw: dict[str, Any], overrides: list[Override]) -> dict[str, Any]:
        config, typed_in = OmegaConf.create(raw), Path(self.original["typed_in"])
        for override in overrides:
            key, value = override.key, typed_value(override, ", or add -m")
            if override.value is None:
                if override.only_if is not None and (now := OmegaConf.select(config, key)) != value:
                    raise ConfigError(f"{override}: the value of {key} is {now}.")
                value = None
            elif is_path(key) and str(typed_in) != self.original["home"]:
                # An argument of the user's data set may be no path, but a name on a hub.
                path = from_directory(typed_in, value)
                value = path if key.count(".") == 1 or Path(str(path)).exists() else value
            OmegaConf.update(config, key, value, merge=isinstance(value, dict), force_add=True)
        changed: dict[str, Any] = OmegaConf.to_container(config)  # type: ignore[assignment]
        for override in overrides:  # Elsewhere a key must stay, and null switches it off.
            if override.value is None and override.key.startswith((*BUILT_FROM_TARGET, "hydra.", "task.metrics.")):
                remove(changed, override.key)
        return changed


def _is_value(override: Override) -> bool:
    is_of_launch = override.key.startswith(("hydra.", "search.")) and not override.key.startswith(hydra_keys.STORED)
    return not override.picks_option and not is_of_launch


def _undo_earlier_options(raw: dict[str, Any], chosen: dict[str, str]) -> None:
    """Some options set keys of other sections, as `strategy=prefetch` does `loader.workers`."""
    before, after, values = implied_by(raw["choices"]), implied_by(chosen), dict(flatten(raw))
    for key, value in before.items():
        if key.partition(".")[0] not in GROUPS and values.get(key) == value != after.get(key, value):
            put(raw, key, after[key])

"""The YAML files, as Hydra merges them for some overrides."""

import dataclasses
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.errors import ConfigCompositionException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from exptrain.config.groups import GROUPS, PACKAGED, PRIMARY, users_folders
from exptrain.config.hydra_internals import config_loader, content_of
from exptrain.config.overrides import Override
from exptrain.config.resolved import flatten
from exptrain.errors import ConfigError
from exptrain.system.wording import listed


class ConfigFiles:
    """The packaged files, those in ./conf, and those in `config_dir`. The later win."""

    def __init__(self, config_dir: str | Path | None) -> None:
        if config_dir is not None and not Path(config_dir).is_dir():
            raise ConfigError(f"--config-dir: there is no folder {config_dir}.")
        self.loader = config_loader(PACKAGED, users_folders(config_dir))

    def parse(self, words: Sequence[str]) -> list[Override]:
        """Tells the user's own groups from keys."""
        overrides = [Override.parse(word) for word in words]
        search_path = [override.for_hydra() for override in overrides if override.key == "hydra.searchpath"]
        if search_path and str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))  # For `pkg://`, as beside a script of the user's.

        def is_own_group(key: str) -> bool:
            is_candidate = key.replace("-", "_").isidentifier() and key not in GROUPS
            return is_candidate and bool(self.loader.get_group_options(key, config_name=PRIMARY, overrides=search_path))

        return [dataclasses.replace(override, is_own_group=is_own_group(override.key)) for override in overrides]

    def load(self, overrides: Sequence[Override], mode: RunMode = RunMode.RUN) -> DictConfig:
        return self._load(overrides, mode)[0]

    def words_for_hydra(self, overrides: Sequence[Override]) -> list[str]:
        return self._load(overrides)[1]

    def sections(self, overrides: Sequence[Override]) -> tuple[dict[str, Any], dict[str, Any]]:
        """What the files give with these overrides, unresolved, and the choices."""
        whole = self.load(overrides, RunMode.MULTIRUN)  # In this mode a group may still be `???`.
        return without_hydra(whole), choices_in(OmegaConf.to_container(whole.hydra.runtime))

    def values_set_by(self, pick: Override, picks: Sequence[Override]) -> tuple[str, dict[str, Any]]:
        """The option's package, and what its files set, by dotted key."""
        group, _, placed = pick.key.partition("@")
        defaults = self._listed(picks)
        paths = {f"{group}/{option.strip()}" for option in str(pick.value).strip("[]").split(",")}
        files = [file for file in defaults if file.config_path in paths and str(file.package).endswith(placed)]
        package = pick.key if pick.key in GROUPS else str(files[0].package) if files else ""
        for file in files:  # It grows by what each includes.
            files += [other for other in defaults if other.parent == file.config_path != other.config_path]
        in_order = (file for file in defaults if file in files)
        contents = ((file.package, content_of(self.loader, str(file.config_path)) or {}) for file in in_order)
        return package, dict(pair for at, values in contents for pair in flatten(values, f"{at}." if at else ""))

    def contents(self, picks: Sequence[Override]) -> list[dict[str, Any]]:
        """What each file holds that these options bring in, by top-level key, before any is merged or overridden."""
        files = ((file.package, content_of(self.loader, str(file.config_path)) or {}) for file in self._listed(picks))
        return [{package.partition(".")[0]: content} if package else content for package, content in files]

    def _listed(self, picks: Sequence[Override]) -> list[Any]:
        return self.loader.compute_defaults_list(PRIMARY, self.words_for_hydra(picks), RunMode.RUN).defaults  # type: ignore[no-any-return]

    def _load(self, overrides: Sequence[Override], mode: RunMode = RunMode.RUN) -> tuple[DictConfig, list[str]]:
        """Also returns the words that Hydra took. Only Hydra knows which groups need a `+`, so we let it tell us."""
        for pick in (override for override in overrides if override.picks_option and override.value == "null"):
            options = listed(self.loader.get_group_options(pick.key.partition("@")[0], config_name=PRIMARY))
            raise ConfigError(f"{pick}: null is no option. Choose from {options}, or leave the override out.")
        words = [override.for_hydra() for override in overrides]
        while True:
            try:
                return self.loader.load_configuration(PRIMARY, words, mode, from_shell=True), words
            except KeyError as error:  # Hydra wraps the errors of configs, but not that of `os.environ`.
                raise ConfigError(f"hydra.job.env_copy names {error.args[0]}, which is not set. Export it.") from None
            except ConfigCompositionException as error:
                absent = re.search(r"To append to your default list use \+([^=]*=)", str(error))
                if not absent or not any(word.startswith(absent[1]) for word in words):
                    raise
                words = ["+" * word.startswith(absent[1]) + word for word in words]


def choices_in(runtime: Any) -> dict[str, Any]:
    own = {group: option for group, option in runtime["choices"].items() if not group.startswith("hydra/")}
    return dict.fromkeys(GROUPS) | own


def without_hydra(whole: DictConfig) -> dict[str, Any]:
    raw: dict[str, Any] = OmegaConf.to_container(whole)  # type: ignore[assignment]
    del raw["hydra"], raw["search"]
    return raw

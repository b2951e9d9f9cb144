"""Composes a run's config from YAML files and overrides, with Hydra. No `DictConfig` leaves this package."""

import contextlib
import copy
import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from hydra.core.utils import JobRuntime, setup_globals
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from exptrain.config import conversion, hydra_keys
from exptrain.config.explanations import explained
from exptrain.config.files import ConfigFiles, choices_in, without_hydra
from exptrain.config.groups import GROUPS, PRIMARY, shadowing, users_folders
from exptrain.config.hydra_internals import config_restored
from exptrain.config.links import links_of
from exptrain.config.options import BUILT_FROM_TARGET, let_options_win, recipes_in
from exptrain.config.overrides import Override
from exptrain.config.packaged import (
    SERIES_MODEL,
    SERIES_READER,
    check_arguments,
    drop_foreign_defaults,
    inherited_arguments,
    is_set_by_options,
    option_defaults,
)
from exptrain.config.resolved import Config, flatten, resolve
from exptrain.config.secrets import Redactor
from exptrain.config.slurm import SLURM_LAUNCHER
from exptrain.config.texts import escaped
from exptrain.config.variables import own_keys, refuse_unused, variables_of, without
from exptrain.errors import ConfigError
from exptrain.system.wording import listed

_ALSO_FOR_GIVEN_DATA = {"data.classes", "data.cache", "data.max_samples", "data.prepare"}
_WITH_TARGET = ("optimizer", "scheduler", "model", "strategy")


@dataclass(frozen=True)
class Composed:
    config: Config
    run_dir: Path
    run_dir_is_default: bool
    notes: Sequence[str] = ()


class Composer:
    """`as_before` is for a search that began before Hydra's job keys applied and options won: its trials compete."""

    def __init__(self, config_dir: str | Path | None = None, *, as_before: bool = False) -> None:
        setup_globals()
        JobRuntime().set("name", "exptrain")
        self.config_dir, self._as_before, self._now = config_dir, as_before, datetime.now()
        self.files = ConfigFiles(config_dir)
        self.loader = self.files.loader

    def compose(self, words: Sequence[str], given: Sequence[str] = (), number: int | None = None) -> Composed:
        """`words` are the overrides, and `given` names the groups whose object is passed from Python.

        A sweep's run has a `number`, and its `run_dir` is relative to the sweep's folder.
        """
        with explained(words):
            overrides = self.parse(words)
            whole = self.load(overrides)
            if number is None:
                _refuse_sweep(whole)
            whole.hydra.mode = RunMode.RUN if number is None else RunMode.MULTIRUN
            whole.hydra.job.num = whole.hydra.job.id = number or 0
            whole.hydra.overrides.task = escaped([word for word in words if not Override.parse(word).is_hydras])
            node: Any = OmegaConf.to_container(whole.hydra)  # Unresolved, since it repeats the overrides.
            dirname = node["job"]["override_dirname"].replace("++", "")
            whole.hydra.job.override_dirname = node["job"]["override_dirname"] = Redactor({}, texts=words)(dirname)
            raw = self._job_config(whole, node, overrides)
            notes = self._notes(raw, overrides) + self._replacements(whole, raw, overrides)
            raw = self._without_idle_variables(_with_given(raw, overrides, given), node, overrides)
            if not self._as_before:
                hydra_keys.refuse_without_effect(node)
                raw = conversion.marked(hydra_keys.with_variables_from_environment(raw))
            with self.resolvers(whole):
                config = resolve(raw, defers_folders=not self._as_before)
                run_dir = Path(str(whole.hydra.run.dir if number is None else whole.hydra.sweep.subdir)).expanduser()
                node["job"]["name"] = whole.hydra.job.name
        check_arguments(config.settings)
        facts = hydra_keys.launch_facts(node, words, in_sweep=number is not None)
        origin = {"command": self.command(words), "hydra": facts, "links": links_of(raw, config.stored)}
        config = dataclasses.replace(config, origin=origin)
        if number is None and node["sweeper"].get("params"):
            notes.append("hydra.sweeper.params applies only with -m, or with hydra.mode=MULTIRUN.")
        return Composed(config, run_dir, "${now:" in str(node["run"]["dir"]), notes)

    def command(self, words: Sequence[str]) -> list[str]:
        """What follows `exptrain`."""
        return [*(["--config-dir", str(self.config_dir)] if self.config_dir else []), *hydra_keys.safe_to_store(words)]

    def parse(self, words: Sequence[str]) -> list[Override]:
        overrides = self.files.parse(words)
        for override in () if self._as_before else overrides:
            hydra_keys.refuse_unknown(override)
        return overrides

    def load(self, overrides: Sequence[Override], mode: RunMode = RunMode.RUN) -> DictConfig:
        return self.files.load(overrides, mode)

    @contextlib.contextmanager
    def resolvers(self, whole: DictConfig) -> Iterator[None]:
        """Lets `${hydra:…}` resolve. `${now:…}` is the same moment for all the runs of a sweep."""
        with config_restored() as holder:
            with open_dict(whole):
                holder.set_config(whole)
            OmegaConf.clear_cache(whole)
            OmegaConf.register_new_resolver("now", self._now.strftime, replace=True)
            try:
                yield
            finally:
                setup_globals()

    def _job_config(self, whole: DictConfig, node: dict[str, Any], overrides: list[Override]) -> dict[str, Any]:
        raw, choices = without_hydra(whole), choices_in(node["runtime"])
        if choices["experiment"] and any(
            o.picks_option and o.key != "experiment" and not o.is_hydras for o in overrides
        ):
            search_path = [override for override in overrides if override.key == "hydra.searchpath"]
            recipes = self.files.sections([Override("experiment", choices["experiment"]), *search_path])[1]
            if self._as_before:
                recipes = {group: recipes[group] for group in BUILT_FROM_TARGET if recipes[group] != choices[group]}
            let_options_win(self.files, raw, overrides, recipes)
        if self._as_before:
            choices = {group: choices[group] for group in GROUPS}
        else:
            others = [o for o in recipes_in(overrides) if o.key != "experiment" or not choices["experiment"]]
            if others:  # Their values are dropped only where they name another class than the option.
                let_options_win(self.files, raw, [o for o in overrides if o not in others], choices)
            raw |= hydra_keys.stored_section(node)
        typed = {override.key for override in overrides}
        if raw["data"].get("_target_") == SERIES_READER and not self._sets_model(overrides, choices, raw):
            choices["model"], raw["model"] = SERIES_MODEL, copy.deepcopy(option_defaults("model", SERIES_MODEL))
        trainer = raw.get("trainer", {})
        if raw.get("task", {}).get("phases") and not trainer.get("best") and trainer.get("monitor") == "val/loss":
            # The sum of a GAN's losses says nothing of its quality.
            is_named = "trainer.monitor" in typed or is_set_by_options("trainer.monitor", choices, self.config_dir)
            trainer["best"] = "monitor" if is_named else "last"
        return {"choices": {group: str(choice) for group, choice in choices.items() if choice}, **raw}

    def _without_idle_variables(
        self, raw: dict[str, Any], node: dict[str, Any], overrides: list[Override]
    ) -> dict[str, Any]:
        """Drops the user's own keys that only serve the launch, and those whose last use the command has replaced."""
        launch = [node["run"], node["sweep"], node["launcher"], node["job"]["name"], node["sweeper"]]
        variables = variables_of(raw, launch)
        if own_keys(raw) - variables:
            variables |= self._earlier_variables(raw, overrides)
        refuse_unused([o.key for o in overrides if o.value and not o.picks_option], raw, variables, launch)
        return without(raw, variables - variables_of(raw))

    def _earlier_variables(self, raw: dict[str, Any], overrides: list[Override]) -> set[str]:
        search_path = [override for override in overrides if override.key == "hydra.searchpath"]
        picks = (recipes_in(overrides), [override for override in overrides if override.picks_option])
        files = [raw, *(file for some in picks for file in self.files.contents([*some, *search_path]))]
        return variables_of({name: [file.get(name) for file in files] for name in raw})

    def _notes(self, raw: dict[str, Any], overrides: list[Override]) -> list[str]:
        choices, typed = raw["choices"], {override.key for override in overrides}

        def is_set(key: str) -> bool:
            return key in typed or is_set_by_options(key, choices, self.config_dir)

        groups = (group for group in self._groups_from_files(typed) if f"{group}._target_" not in typed)
        inherited = (inherited_arguments(raw, group, is_set) for group in groups)
        shadows = [f"{file} takes the place of exptrain's own file." for file in shadowing(choices)]
        return [*shadows, *filter(None, inherited)]

    def _groups_from_files(self, typed: set[str]) -> list[str]:
        return list(_WITH_TARGET)

    def _replacements(self, whole: DictConfig, raw: dict[str, Any], overrides: list[Override]) -> list[str]:
        """Names the values that Hydra would have taken from the recipe."""
        picks = [o for o in overrides if o.picks_option and o.key != "experiment" and not o.is_hydras]
        if not picks or not recipes_in(overrides):
            return []
        ours, notes = dict(flatten(raw)), []
        lost = [key for key, value in flatten(without_hydra(whole)) if ours.get(key) != value]
        for pick in picks:
            if keys := [key for key in lost if key.startswith(f"{pick.key.replace('/', '.')}.")]:
                notes.append(f"{pick.key}={pick.value} replaces the recipe's {listed(keys)}.")
        return notes

    def _sets_model(self, overrides: list[Override], choices: dict[str, Any], raw: dict[str, Any]) -> bool:
        """Whether the command or a file gives a model, its weights or one of its keys, if only as the default."""
        defaults = option_defaults("model", "mlp")
        if raw.get("trainer", {}).get("weights"):
            return True
        if raw.get("model") != defaults or any(o.key.partition(".")[0] == "model" for o in overrides):
            return True
        picked = self.loader.compute_defaults_list(PRIMARY, self.files.words_for_hydra(overrides), RunMode.RUN)
        replaced = (
            folder / name for folder in users_folders(self.config_dir) for name in ("model/mlp.yaml", f"{PRIMARY}.yaml")
        )
        is_in_file = any(is_set_by_options(f"model.{name}", choices, self.config_dir) for name in defaults)
        return "model" in picked.overrides.override_choices or is_in_file or any(map(Path.is_file, replaced))


def _refuse_sweep(whole: DictConfig) -> None:
    if whole.hydra.mode == RunMode.MULTIRUN:
        raise ConfigError("hydra.mode=MULTIRUN describes a sweep, and this is for one run. Add hydra.mode=RUN.")
    if whole.search.trials is not None:
        raise ConfigError("search.trials describes a sweep. Add -m to the command.")
    if whole.search.get("seeds", 1) != 1:
        raise ConfigError("search.seeds applies to a search. For several seeds alone, write -m seed=0,1,2.")
    if whole.hydra.launcher.get("_target_") == SLURM_LAUNCHER:
        raise ConfigError("The Slurm launcher submits only with -m, a single run too. Add -m to the command.")


def _with_given(raw: dict[str, Any], overrides: list[Override], given: Sequence[str]) -> dict[str, Any]:
    """Drops the values for classes that the command or the calling program has replaced."""
    typed = {override.key for override in overrides}
    for group in _WITH_TARGET:
        drop_foreign_defaults(raw, group, raw["choices"].get(group), typed)
    for group in given:
        raw["choices"][group] = "python"
        for key in sorted(typed - _ALSO_FOR_GIVEN_DATA):
            if key.partition(".")[0] == group:
                raise ConfigError(f"{key} does not apply, because {group}= passes the {group} itself.")
        raw[group] = {k: v for k, v in raw[group].items() if f"{group}.{k}" in typed & _ALSO_FOR_GIVEN_DATA}
    return raw

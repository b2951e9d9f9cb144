"""Composes a run's config from YAML files and overrides, with Hydra. No `DictConfig` leaves this package."""

import contextlib
import copy
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobRuntime, setup_globals
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import GrammarParseError, OmegaConfBaseException
from yaml import YAMLError

from exptrain.config.groups import GROUPS, PACKAGED, PRIMARY, users_folders
from exptrain.config.hydra_internals import config_loader, defaults_loop, few_loads
from exptrain.config.limits import CIRCLE, few_interpolations
from exptrain.config.overrides import Override
from exptrain.config.packaged import (
    SERIES_MODEL,
    SERIES_READER,
    check_arguments,
    drop_foreign_defaults,
    is_set_by_options,
    option_defaults,
)
from exptrain.config.resolved import Config, resolve
from exptrain.config.secrets import Redactor
from exptrain.config.slurm import MISSING_EXTRA, SLURM_LAUNCHER
from exptrain.errors import ConfigError, suggest

_ALSO_FOR_GIVEN_DATA = {"data.classes", "data.cache", "data.max_samples", "data.prepare"}


@dataclass(frozen=True)
class Composed:
    config: Config
    run_dir: Path
    run_dir_is_default: bool


class Composer:
    """Composes the packaged files, those in ./conf, and those in `config_dir`. The later win."""

    def __init__(self, config_dir: str | Path | None = None) -> None:
        if config_dir is not None and not Path(config_dir).is_dir():
            raise ConfigError(f"--config-dir: there is no folder {config_dir}.")
        setup_globals()
        JobRuntime().set("name", "exptrain")
        self._config_dir = config_dir
        self.loader = config_loader(PACKAGED, users_folders(config_dir))

    def compose(self, words: Sequence[str], given: Sequence[str] = (), number: int | None = None) -> Composed:
        """`words` are the overrides, and `given` names the groups whose object is passed from Python.

        A sweep's run has a `number`, and its `run_dir` is relative to the sweep's folder.
        """
        overrides = [Override.parse(word) for word in words]
        with explained(words):
            whole = self.load(overrides)
            if number is None and whole.search.trials is not None:
                raise ConfigError("search.trials describes a sweep. Add -m to the command.")
            if number is None and whole.hydra.launcher.get("_target_") == SLURM_LAUNCHER:
                raise ConfigError("The Slurm launcher submits only with -m, a single run too. Add -m to the command.")
            whole.hydra.job.num = whole.hydra.job.id = number or 0
            job: Any = OmegaConf.to_container(whole.hydra.job)  # Unresolved, since it repeats the overrides.
            whole.hydra.job.override_dirname = Redactor({}, texts=words)(job["override_dirname"].replace("++", ""))
            with _hydra_resolver(whole):
                config = resolve(self._job_config(whole, overrides, given))
                run_dir = Path(str(whole.hydra.run.dir if number is None else whole.hydra.sweep.subdir)).expanduser()
        check_arguments(config.settings)
        raw_dir = str(OmegaConf.to_container(whole.hydra.run)["dir"])  # type: ignore[index,call-overload]
        return Composed(config, run_dir, run_dir_is_default="${now:" in raw_dir)

    def load(self, overrides: Sequence[Override], mode: RunMode = RunMode.RUN) -> DictConfig:
        words = [override.for_hydra() for override in overrides]
        return self.loader.load_configuration(PRIMARY, words, mode, from_shell=True)

    def _job_config(self, whole: DictConfig, overrides: list[Override], given: Sequence[str]) -> dict[str, Any]:
        raw = _without_hydra(whole)
        choices = {group: whole.hydra.runtime.choices.get(group) for group in GROUPS}
        for group, section in self._sections_without_recipe(overrides, choices).items():
            raw[group] = section
        typed = {override.key for override in overrides}
        if raw["data"].get("_target_") == SERIES_READER and not self._sets_model(overrides, choices, raw):
            choices["model"], raw["model"] = SERIES_MODEL, copy.deepcopy(option_defaults("model", SERIES_MODEL))
        for group in ("optimizer", "scheduler", "model", "strategy"):
            drop_foreign_defaults(raw, group, choices[group], typed)
        trainer = raw.get("trainer", {})
        if raw.get("task", {}).get("phases") and not trainer.get("best") and trainer.get("monitor") == "val/loss":
            # The sum of a GAN's losses says nothing of its quality.
            is_named = "trainer.monitor" in typed or is_set_by_options("trainer.monitor", choices, self._config_dir)
            trainer["best"] = "monitor" if is_named else "last"
        for group in given:
            choices[group] = "python"
            for key in sorted(typed - _ALSO_FOR_GIVEN_DATA):
                if key.partition(".")[0] == group:
                    raise ConfigError(f"{key} does not apply, because {group}= passes the {group} itself.")
            raw[group] = {k: v for k, v in raw[group].items() if f"{group}.{k}" in typed & _ALSO_FOR_GIVEN_DATA}
        return {"choices": {group: str(choice) for group, choice in choices.items() if choice}, **raw}

    def _sets_model(self, overrides: list[Override], choices: dict[str, Any], raw: dict[str, Any]) -> bool:
        """Whether the command or a file gives a model, its weights or one of its keys, if only as the default."""
        defaults = option_defaults("model", "mlp")
        if raw.get("trainer", {}).get("weights"):
            return True
        if raw.get("model") != defaults or any(o.key.partition(".")[0] == "model" for o in overrides):
            return True
        picked = self.loader.compute_defaults_list(PRIMARY, [o.for_hydra() for o in overrides], RunMode.RUN)
        replaced = (
            folder / name
            for folder in users_folders(self._config_dir)
            for name in ("model/mlp.yaml", f"{PRIMARY}.yaml")
        )
        is_in_file = any(is_set_by_options(f"model.{name}", choices, self._config_dir) for name in defaults)
        return "model" in picked.overrides.override_choices or is_in_file or any(map(Path.is_file, replaced))

    def _sections_without_recipe(self, overrides: list[Override], choices: dict[str, Any]) -> dict[str, Any]:
        """Overriding a recipe's `model=cnn` with `model=mlp` also drops the values that the recipe set for the CNN."""
        picked = [o.key for o in overrides if o.key in GROUPS and o.key != "experiment"]
        if not choices["experiment"] or not picked:
            return {}
        recipe = self.load([Override("experiment", choices["experiment"])]).hydra.runtime.choices
        replaced = [key for key in picked if recipe[key] != choices[key] and key not in ("split", "task")]
        if not replaced:
            return {}
        plain = _without_hydra(self.load([o for o in overrides if o.key != "experiment"]))
        return {group: plain[group] for group in replaced}


def _without_hydra(whole: DictConfig) -> dict[str, Any]:
    raw: dict[str, Any] = OmegaConf.to_container(whole)  # type: ignore[assignment]
    del raw["hydra"], raw["search"]
    return raw


@contextlib.contextmanager
def _hydra_resolver(whole: DictConfig) -> Iterator[None]:
    """Lets `${hydra:…}` resolve, and then restores the config of any Hydra application that called us."""
    holder = HydraConfig.instance()
    callers = holder.cfg
    with open_dict(whole):
        holder.set_config(whole)
    try:
        yield
    finally:
        holder.cfg = callers


@contextlib.contextmanager
def explained(words: Sequence[str] = ()) -> Iterator[None]:
    """Turns Hydra's errors into a `ConfigError` that says what to do, and quotes no password of the `words`."""
    try:
        with few_loads(), few_interpolations():
            yield
    except (HydraException, OmegaConfBaseException, YAMLError, RecursionError) as error:
        raise ConfigError(Redactor({}, texts=words)(_explanation(error))) from None


def _explanation(error: Exception) -> str:
    if loop := defaults_loop(error):
        return f"The defaults lists form a loop: {' includes '.join(loop)}. Remove one of these entries."
    if isinstance(error, RecursionError) or "maximum recursion depth" in str(error):
        return CIRCLE
    if isinstance(error, MissingConfigException):
        group, _, option = (error.missing_cfg_file or "").rpartition("/")
        if option in ("submitit_slurm", "submitit_local"):
            return MISSING_EXTRA
        if not error.options:
            return str(error).splitlines()[0]
        return f"There is no option {group}={option}. {suggest(option, error.options)}"
    if isinstance(error, OverrideParseException):
        return f"Cannot read {error.override.lstrip('+')}. Put the value in quotes."
    if isinstance(error, GrammarParseError):  # Its message quotes the value, which may be a password.
        return f"{error.full_key or 'A value'} has a ${{ that starts no interpolation. Close it, or write it as \\${{."
    text = str(error).replace("++", "")
    if swept := re.match(r"Ambiguous value for argument '(.*)'", text):
        return f"{swept[1]} has several values. Add -m for a sweep, or write a list as [a,b]."
    if swept := re.match(r"Sweep parameters '(.*)' requires", text):
        return f"{swept[1]} describes a sweep. Add -m to the command."
    cause = f": {error.__cause__}" if error.__cause__ else ""
    return " ".join(f"{text}{cause}".split("full_key")[0].split())

"""Sorts the keys of Hydra's own node: those that a run stores, those that describe its launch, and those refused."""

import dataclasses
import functools
from collections.abc import Sequence
from importlib import resources
from typing import Any

import yaml
from hydra.conf import HydraConf
from omegaconf import OmegaConf

from exptrain.config.overrides import Override
from exptrain.config.secrets import Redactor, without_login
from exptrain.config.texts import map_texts
from exptrain.errors import ConfigError, suggest

Node = dict[str, Any]
"""Hydra's node, unresolved."""

STORED = (
    *("hydra.job.env_set", "hydra.job.env_copy", "hydra.job.chdir", "hydra.callbacks"),
    *("hydra.job_logging", "hydra.hydra_logging", "hydra.verbose", "hydra.output_subdir"),
)
"""They change what a run does, so they are part of its config."""
OTHER_SWEEPER = "exptrain plans its sweeps itself, with no sweeper plugin. To search with Optuna, set search.trials."

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_FILLED_IN: tuple[str, ...] = ("hydra.runtime", "hydra.overrides")
_FILLED_IN += tuple(f"hydra.job.{name}" for name in ("num", "id", "override_dirname", "config_name"))


def stored_section(node: Node) -> dict[str, Any]:
    """The `hydra` section of a run's config, if any of it is in use."""
    section = {name: node.get(name) for name in ("callbacks", "verbose", "output_subdir")}
    section |= {name: _logging(node, name) for name in ("job_logging", "hydra_logging")}
    job = {name: node["job"][name] for name in ("env_set", "env_copy", "chdir")}
    # Hydra has added the copied values, which may be secrets.
    job["env_set"] = {name: value for name, value in job["env_set"].items() if name not in job["env_copy"]}
    section["job"] = {name: value for name, value in job.items() if value}
    used = {name: value for name, value in section.items() if value}
    return {"hydra": map_texts(used, lambda text: text.replace("${hydra.", "${hydra:"))} if used else {}


def _logging(node: Node, group: str) -> Any:
    """Keys that are set while logging is off turn it on, as changes to Hydra's default."""
    layout, off = node.get(group) or {}, _hydras_file(f"{group}/none")
    changes = {name: value for name, value in layout.items() if value != off.get(name)}
    is_off = node["runtime"]["choices"].get(f"hydra/{group}") == "none"
    if changes and is_off and "handlers" not in (layout.get("root") or {}):
        return OmegaConf.to_container(OmegaConf.merge(_hydras_file(f"{group}/default"), changes))
    return layout.get("root") and layout


def with_variables_from_environment(raw: dict[str, Any]) -> Any:
    """As `oc.env`, a value of `env_copy` is known for a possible secret, and is not stored."""
    return map_texts(raw, lambda text: text.replace("${hydra:job.env_set.", "${oc.env:"))


def launch_facts(node: Node, words: Sequence[str], *, in_sweep: bool) -> dict[str, Any]:
    """What `HydraConfig.get()` tells the user's code, beside the stored section and the folders."""
    names = ("name", "config_name", "override_dirname", *("num", "id") * in_sweep)
    choices = {group: option for group, option in node["runtime"]["choices"].items() if not group.startswith("hydra/")}
    return {
        "mode": "MULTIRUN" if in_sweep else "RUN",
        "job": {name: node["job"][name] for name in names},
        "overrides": by_kind(words),
        "runtime": {"version": node["runtime"]["version"], "choices": choices},
    }


def by_kind(words: Sequence[str]) -> dict[str, list[str]]:
    of_hydra = [word for word in words if Override.parse(word).is_hydras]
    return {"task": safe_to_store([word for word in words if word not in of_hydra]), "hydra": safe_to_store(of_hydra)}


def safe_to_store(words: Sequence[str]) -> list[str]:
    return [without_login(word) for word in map(Redactor({}, texts=words), words)]


def refuse_unknown(override: Override) -> None:
    """Hydra would take any key, since we add `++` to all."""
    if override.key.startswith(_FILLED_IN):
        raise ConfigError(f"{override.key} is filled in as the run starts, and cannot be set.")
    schema: Any = HydraConf
    first, *names = override.key.split(".")
    for depth, name in enumerate(names if first == "hydra" else ()):
        known = {field.name: field.type for field in dataclasses.fields(schema)}
        if name not in known:
            raise ConfigError(f"There is no key {'.'.join([first, *names[: depth + 1]])}. {suggest(name, known)}")
        if not dataclasses.is_dataclass(schema := known[name]):
            return


def refuse_without_effect(node: Node) -> None:
    job, sweeper = node["job"], node["sweeper"]
    for name in (name for name in _THREAD_VARIABLES if name in job["env_set"] and name not in job["env_copy"]):
        raise ConfigError(
            f"hydra.job.env_set.{name} would have no effect, since each worker sets its own threads. "
            "Remove it, and set strategy.threads, or under strategy=single, strategy.workers."
        )
    if not str(sweeper.get("_target_")).endswith(".BasicSweeper"):
        raise ConfigError(OTHER_SWEEPER)
    if sweeper.get("max_batch_size") is not None:
        raise ConfigError(
            "hydra.sweeper.max_batch_size does not apply, since a run starts as soon as there is room for it. "
            "Limit that with hydra.launcher.cores, or under Slurm, hydra.launcher.array_parallelism."
        )
    for name in sweeper.keys() - {"_target_", "max_batch_size", "params"}:
        raise ConfigError(f"There is no key hydra.sweeper.{name}. {OTHER_SWEEPER}")
    for name in ("help", "hydra_help"):
        if any(node[name].get(key) != value for key, value in _hydras_file(f"{name}/default").items()):
            raise ConfigError(f"hydra.{name} would have no effect, since exptrain has a --help of its own. Remove it.")


@functools.cache
def _hydras_file(name: str) -> Any:
    return yaml.safe_load(resources.files("hydra.conf").joinpath(f"hydra/{name}.yaml").read_bytes())

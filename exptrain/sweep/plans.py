"""A sweep's runs, each named, composed and checked before any starts."""

import importlib
import os
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from exptrain.config import targets
from exptrain.config.compose import Composer
from exptrain.config.groups import GROUPS
from exptrain.config.hydra_job import HydraJob
from exptrain.config.resolved import Config
from exptrain.config.secrets import without_login
from exptrain.config.settings import Spec
from exptrain.errors import ConfigError

Plan = dict[str, Any]
"""`number`, `name`, the values that were `varied`, `dir` in the sweep's folder, and the `config` as it is stored.

Newer plans also have the `hydra` facts of the launch, the config's `links`, and `notes` on the config.
"""

_RESERVED = ("plans", "logs", "launcher", "jobs", "slurm", "..")


def short_keys(keys: Collection[str]) -> dict[str, str]:
    """`lr` for `optimizer.lr`, unless another key ends the same."""
    ends = Counter(key.rpartition(".")[2] for key in keys)
    return {key: end if ends[end := key.rpartition(".")[2]] == 1 and end != "_target_" else key for key in keys}


def name_of(values: dict[str, Any]) -> str:
    """Such as `ddp_cpu lr=0.05`."""
    short = short_keys(values)
    words = (
        str(value) if key in GROUPS and value != "none" else f"{short[key]}={value}" for key, value in values.items()
    )
    return " ".join(map(without_login, words))


def plan_run(composer: Composer, fixed: list[str], values: dict[str, str], number: int) -> tuple[Plan, Config]:
    name = name_of(values) or "run"
    try:
        composed = composer.compose([*fixed, *(f"{key}={value}" for key, value in values.items())], number=number)
    except ConfigError as error:
        raise ConfigError(f"{name}: {error}") from None
    if composed.run_dir.is_absolute() or not composed.run_dir.parts or composed.run_dir.parts[0] in _RESERVED:
        raise ConfigError(f"hydra.sweep.subdir gives '{composed.run_dir}'. Choose another name in the sweep's folder.")
    varied = {key: without_login(value) for key, value in values.items()}
    plan = {"number": number, "name": name, "varied": varied, "dir": str(composed.run_dir)}
    plan |= {name: composed.config.origin[name] for name in ("hydra", "links")} | {"notes": list(composed.notes)}
    return plan | {"config": composed.config.stored}, composed.config


def import_once() -> None:
    """Runs are forked from this process, so what it imports here they need not import again."""
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    importlib.import_module("exptrain.training.device").keep_cuda_forkable()
    for module in ("exptrain.launch.supervisor", "matplotlib.figure", "matplotlib.backends.backend_agg"):
        importlib.import_module(module)


def check_targets(planned: Iterable[tuple[Plan, Config]], places: dict[str, str]) -> None:
    """Checks what can be checked without reading the data: classes, their arguments, and the data's path."""
    from exptrain.training.optim.param_groups import general_options

    seen = set()
    for plan, unplaced in planned:
        config = unplaced.placed(places)
        settings = config.settings
        scheduler = {key: value for key, value in settings.scheduler.spec.items() if value is not None}
        specs = {"data": settings.data, "model": settings.model, "strategy": settings.strategy.spec}
        specs |= {
            "optimizer": general_options(settings.optimizer),
            "scheduler": scheduler,
            "task.loss": settings.task.loss or {},
        }
        specs |= {f"hydra.callbacks.{name}": spec or {} for name, spec in settings.hydra.callbacks.items()}
        try:
            with HydraJob(config, places, plan.get("hydra", {})).surroundings():  # Modules may read it on import.
                for key, spec in specs.items():
                    if (key, str(spec)) not in seen:
                        seen.add((key, str(spec)))
                        _check_target(spec, key)
        except ConfigError as error:
            raise ConfigError(config.redactor()(f"{plan['name']}: {error}")) from None


def _check_target(spec: Spec, key: str) -> None:
    import torch

    from exptrain.data.paths import existing

    targets.check(spec, key)
    if key == "optimizer":
        with targets.blamed_on("optimizer", quiet=True):
            targets.bind(spec, key)([torch.zeros(2, 2)])
    if key == "data" and isinstance(path := spec.get("path"), str) and not set(path) & set("*?["):
        existing(path, source=spec.get("source"))


def refuse_shared_folders(plans: Iterable[Plan]) -> None:
    for folder, count in Counter(Path(plan["dir"]) for plan in plans).most_common(1):
        if count > 1:
            raise ConfigError(f"hydra.sweep.subdir gives {count} runs the same folder, {folder}.")

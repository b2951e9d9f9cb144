"""Checks and resolves the `hydra.launcher.*` keys of Hydra's submitit launcher for Slurm."""

import dataclasses
import importlib.util
import os
import shutil
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from exptrain.errors import ConfigError, suggest

SLURM_LAUNCHER = "hydra_plugins.hydra_submitit_launcher.submitit_launcher.SlurmLauncher"
MISSING_EXTRA = "This launcher needs the extra `slurm`. Install it with: pip install hydra-submitit-launcher"

_MINIMUM = {"timeout_min": 1, "nodes": 1, "tasks_per_node": 1, "cpus_per_task": 1, "array_parallelism": 1}
_MINIMUM |= {"signal_delay_s": 0, "max_num_timeout": 0}


def check_slurm(launcher: dict[str, Any]) -> None:
    if not importlib.util.find_spec("submitit"):
        raise ConfigError(MISSING_EXTRA)
    from hydra_plugins.hydra_submitit_launcher.config import SlurmQueueConf

    known = [field.name for field in dataclasses.fields(SlurmQueueConf)]
    for name in launcher.keys() - known:
        raise ConfigError(f"There is no key hydra.launcher.{name}. {suggest(name, known)}")
    for name, minimum in _MINIMUM.items():
        if isinstance(value := launcher[name], int) and value < minimum:
            raise ConfigError(f"hydra.launcher.{name}={value}: should be {minimum} or more.")
    if {"clusters", "cluster"} & launcher["additional_parameters"].keys() or os.environ.get("SBATCH_CLUSTERS"):
        raise ConfigError(
            "exptrain cannot monitor jobs on another cluster. Submit from that cluster's login node, without "
            "hydra.launcher.additional_parameters.clusters and SBATCH_CLUSTERS."
        )
    for command in ("sbatch", "srun", "squeue", "scancel", "scontrol"):
        if not shutil.which(command):
            raise ConfigError(
                f"The Slurm launcher needs {command}, which is not on the PATH. "
                "Run this on a cluster's login node, or add hydra/launcher=cores to train here."
            )


def resolved_launcher(launcher: dict[str, Any], folder: Path, stored: dict[str, Any]) -> dict[str, Any]:
    """The launcher's values may refer to the sweep's folder, and to the config of a run."""
    hydra = {"launcher": launcher, "sweep": {"dir": str(folder)}, "job": {"name": "exptrain"}}
    try:
        return OmegaConf.to_container(OmegaConf.create(stored | {"hydra": hydra}).hydra.launcher, resolve=True)  # type: ignore[return-value]
    except OmegaConfBaseException as error:
        raise ConfigError(f"{error.full_key}: {str(error).splitlines()[0]}") from None

"""What it would take to repeat a run: the code's commit, the packages and the hardware."""

import contextlib
import platform
import subprocess
from importlib import metadata

import psutil

from exptrain.system.cores import granted_cores
from exptrain.system.operating_system import processor_facts

_PACKAGES = ("exptrain", "torch", "torchvision", "numpy", "hydra-core", "omegaconf", "mlflow")


def describe_environment() -> dict[str, str]:
    facts = {"version.python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            facts[f"version.{package}"] = metadata.version(package)
    if commit := _git("rev-parse", "--verify", "HEAD"):
        changed = _git("status", "--porcelain", "--untracked-files=no")
        facts |= {"git.commit": commit, "git.dirty": str(bool(changed)).lower()}
    return facts | {
        "hardware.processor": _processor(),
        "hardware.cores": str(granted_cores()),
        "hardware.memory_gb": f"{psutil.virtual_memory().total / 2**30:.1f}",
        "hardware.system": platform.platform(),
    }


def _git(*arguments: str) -> str:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        command = ["git", "--no-optional-locks", *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=3).stdout.strip()
    return ""


def _processor() -> str:
    for line in processor_facts().splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()

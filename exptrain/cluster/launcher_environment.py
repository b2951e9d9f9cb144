"""Which of a job's processes this is, whoever started it."""

import os
import re
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from exptrain.errors import ConfigError

_FIRST_PORT, _PORTS = 20_000, 9_000  # Below the ports that the system hands out by itself.


@dataclass(frozen=True)
class Seat:
    launcher: str = ""
    rank: int = 0
    size: int = 1
    host: int = 0
    hosts: int = 1
    slurm_job: str = ""
    is_restart: bool = False
    agent: str = ""
    """Names torchrun's agent, which stays through the restarts that it makes."""

    @classmethod
    def from_environment(cls, variables: Mapping[str, str] = os.environ) -> "Seat":
        def number(name: str, default: int = 0) -> int:
            return int(variables[name]) if variables.get(name, "").isdigit() else default

        slurm_job, is_requeued = variables.get("SLURM_JOB_ID", ""), number("SLURM_RESTART_COUNT") > 0
        if "TORCHELASTIC_RUN_ID" in variables:
            ranks = number("RANK"), number("WORLD_SIZE", 1), number("GROUP_RANK"), number("GROUP_WORLD_SIZE", 1)
            # The run id may be used again, but the folder of the agent's logs is made anew for each job.
            agent = str(Path(variables.get("TORCHELASTIC_ERROR_FILE") or f"/{os.getppid()}/x/x/x").parents[2])
            is_restart = is_requeued or number("TORCHELASTIC_RESTART_COUNT") > 0
            return cls("torchrun", *ranks, slurm_job, is_restart, agent)
        # A batch script has SLURM_NTASKS too, but only the tasks of a step were started together.
        if (tasks := number("SLURM_STEP_NUM_TASKS", 1)) > 1:
            ranks = number("SLURM_PROCID"), tasks, number("SLURM_NODEID"), number("SLURM_STEP_NUM_NODES", 1)
            return cls("srun", *ranks, slurm_job, is_requeued)
        return cls(slurm_job=slurm_job, is_restart=is_requeued or number("TORCHELASTIC_RESTART_COUNT") > 0)

    @property
    def serves_store(self) -> bool:
        """Unless torchrun's agent does."""
        is_served = self.launcher == "torchrun" and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        return self.rank == 0 and not is_served

    def meeting_point(self) -> tuple[str, int]:
        variables = os.environ
        port = variables.get("MASTER_PORT") or str(_step_port(variables))
        if not port.isdigit() or not 0 < int(port) < 65536:
            raise ConfigError(f"MASTER_PORT={port} is not a port's number.")
        if self.launcher == "srun" and self.hosts == 1:
            return "127.0.0.1", int(port)
        return variables.get("MASTER_ADDR") or _address_of_first(variables["SLURM_STEP_NODELIST"]), int(port)


def _step_port(variables: Mapping[str, str]) -> int:
    return _FIRST_PORT + (int(variables["SLURM_JOB_ID"]) * 97 + int(variables.get("SLURM_STEP_ID", 0))) % _PORTS


def first_node(nodes: str) -> str:
    """Of a Slurm list such as `rack[01-02]n[3,5],big7`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes).partition(",")[0]


def _address_of_first(nodes: str) -> str:
    """A node's name in Slurm need not be one that the network knows."""
    name = first_node(nodes)
    try:
        shown = subprocess.run(["scontrol", "show", "node", name], capture_output=True, text=True, timeout=20).stdout
    except (OSError, subprocess.SubprocessError):
        return name
    return found[1] if (found := re.search(r"NodeAddr=(\S+)", shown)) else name

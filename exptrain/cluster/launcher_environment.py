"""What torchrun or srun tells this process through environment variables."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from exptrain.errors import ConfigError
from exptrain.system import slurm


@dataclass(frozen=True)
class LauncherEnvironment:
    """`rank` and `size` count the processes that the launcher started, not the workers that they fork."""

    launcher: str = ""
    rank: int = 0
    size: int = 1
    host: int = 0
    hosts: int = 1
    slurm_job: str = ""
    is_restart: bool = False
    agent: str = ""
    """Identifies torchrun's agent, which is the same process across the restarts that it makes."""

    @classmethod
    def read(cls) -> Self:
        job = os.environ.get("SLURM_JOB_ID", "")
        is_restart = slurm.variable("RESTART_COUNT") > 0 or _number("TORCHELASTIC_RESTART_COUNT") > 0
        if "TORCHELASTIC_RUN_ID" in os.environ:
            ranks = _number("RANK"), _number("WORLD_SIZE", 1), _number("GROUP_RANK"), _number("GROUP_WORLD_SIZE", 1)
            # The run id may be used again, but the folder of the agent's logs is made anew for each job.
            agent = Path(os.environ.get("TORCHELASTIC_ERROR_FILE") or f"/{os.getppid()}/x/x/x").parents[2]
            return cls("torchrun", *ranks, job, is_restart, str(agent))
        # A batch script has SLURM_NTASKS too, but only the tasks of a step were started together.
        if (tasks := slurm.variable("STEP_NUM_TASKS", 1)) > 1 and not slurm.is_at_a_prompt():
            ranks = slurm.variable("PROCID"), tasks, slurm.variable("NODEID"), slurm.variable("STEP_NUM_NODES", 1)
            return cls("srun", *ranks, job, slurm.variable("RESTART_COUNT") > 0)
        return cls(slurm_job=job, is_restart=is_restart)

    @property
    def serves_store(self) -> bool:
        """Rank 0 runs the TCPStore's server, unless torchrun's agent does."""
        is_served = self.launcher == "torchrun" and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        return self.rank == 0 and not is_served

    def store_address(self) -> tuple[str, int]:
        port = os.environ.get("MASTER_PORT") or str(slurm.step_port())
        if not port.isdigit() or not 0 < int(port) < 65536:
            raise ConfigError(f"MASTER_PORT={port} is not a port number.")
        if self.launcher == "srun" and self.hosts == 1:
            return "127.0.0.1", int(port)
        return os.environ.get("MASTER_ADDR") or slurm.first_node_address(), int(port)


def _number(name: str, default: int = 0) -> int:
    return int(value) if (value := os.environ.get(name, "")).isdigit() else default

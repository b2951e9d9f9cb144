"""A run that torchrun or srun started as several processes.

One process on each host forks that host's workers; the others have nothing to do. The leader has the run's folder.
"""

import contextlib
import dataclasses
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from exptrain.cluster.hosts import Hosts
from exptrain.cluster.launcher_environment import LauncherEnvironment
from exptrain.config import targets
from exptrain.config.resolved import Config
from exptrain.errors import ConfigError
from exptrain.run.record import write_first_files
from exptrain.run.runner import Runner
from exptrain.run.signals import Signals
from exptrain.storage.folder import RunFolder, Summary
from exptrain.system.cores import pooled_with_tasks

if TYPE_CHECKING:
    from exptrain.cluster.rendezvous import Rendezvous

_DEFAULT_TIMEOUT, _MIN_TIMEOUT, _ERROR_TIMEOUT = 600, 60, 20  # Seconds to wait for the other processes.
_QUIET_TORCH = "TORCH_CPP_LOG_LEVEL", "ERROR"  # Set before the import, or each closed connection prints a C++ stack.


def run_on_hosts(
    env: LauncherEnvironment,
    config: Config | Callable[[dict[str, Any] | None], Config],
    lead: Callable[[Hosts], Summary],
    *,
    has_folder: bool,
    given: dict[str, Any],
) -> Summary:
    """Calls `lead` on the leader, which alone gets the summary. `config` may be a function of the leader's config."""
    if env.size == 1:
        return lead(Hosts(1 if env.launcher == "torchrun" else None))
    own = config if isinstance(config, Config) else None
    timeout = max(own.settings.trainer.timeout, _MIN_TIMEOUT) if own else _DEFAULT_TIMEOUT
    uses_gpus = bool(own and own.settings.trainer.device != "cpu" and _strategy_declares(own, "can_use_gpu"))
    rendezvous = _rendezvous(env, own.stored if own else None, timeout, has_folder=has_folder, uses_gpus=uses_gpus)
    with contextlib.closing(rendezvous):
        if not rendezvous.is_first_on_host:
            with Signals():  # A signal to the whole step must not end this task before the checkpoint is saved.
                rendezvous.stand_by()
            return {"status": "joined"}
        tasks = rendezvous.on_this_host
        workers = len(tasks) if env.launcher == "torchrun" else None
        with (
            contextlib.nullcontext() if workers else pooled_with_tasks([task.cores for task in tasks]),
            rendezvous.connected(workers) as hosts,
        ):
            config = config if isinstance(config, Config) else config(rendezvous.leader.config)
            return lead(hosts) if hosts.leads else _follow(config, hosts, given)


def launcher_environment_for(config: Config) -> LauncherEnvironment:
    """With a strategy of one process, each of srun's tasks trains its own run, as any other program would."""
    env = LauncherEnvironment.read()
    if env.launcher == "srun" and _strategy_declares(config, "one_process"):
        if env.rank == 0:
            print("Each of srun's tasks trains a run of its own. +strategy=ddp_cpu joins them.", file=sys.stderr)
        return dataclasses.replace(env, launcher="", rank=0, size=1, slurm_job=f"{env.slurm_job}/{env.rank}")
    return env


@contextlib.contextmanager
def config_errors_shared() -> Iterator[None]:
    """Passes a config error from before the rendezvous on to the other processes, which would wait for us."""
    try:
        yield
    except ConfigError as error:
        if (env := LauncherEnvironment.read()).size > 1:
            with contextlib.suppress(ConfigError):
                _rendezvous(env, None, _ERROR_TIMEOUT, has_folder=False, error=str(error))
        raise


def _strategy_declares(config: Config, name: str) -> bool:
    os.environ.setdefault(*_QUIET_TORCH)
    with contextlib.suppress(ConfigError):  # The supervisor reports a bad target, to all hosts.
        return targets.strategy_declares(config.settings, name)
    return False


def _rendezvous(env: LauncherEnvironment, config: dict[str, Any] | None, timeout: float, **info: Any) -> "Rendezvous":
    os.environ.setdefault(*_QUIET_TORCH)
    from exptrain.cluster.rendezvous import Rendezvous

    try:
        return Rendezvous(env, config, timeout, **info)
    except RuntimeError as error:
        raise ConfigError(f"The processes failed to rendezvous: {str(error).splitlines()[0]}") from None


def _follow(config: Config, hosts: Hosts, given: dict[str, Any]) -> Summary:
    """Runs a host other than the leader. Its logs go to the leader, so a temporary folder is enough."""
    with tempfile.TemporaryDirectory(prefix="exptrain-") as scratch, Signals() as signals:
        write_first_files(folder := RunFolder(scratch), config, None)
        Runner(config, folder, None, given, signals, quiet=True, hosts=hosts).run()
    return {"status": "joined"}

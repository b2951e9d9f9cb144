"""A run that a launcher started as several processes: one leads, one on each other host follows, the rest leave."""

import contextlib
import dataclasses
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from exptrain.cluster.hosts import Hosts
from exptrain.cluster.launcher_environment import Seat
from exptrain.config.resolved import Config
from exptrain.errors import ConfigError
from exptrain.run.record import first_summary
from exptrain.run.runner import Runner
from exptrain.run.signals import Signals
from exptrain.storage.folder import RunFolder, Summary
from exptrain.system.cores import pooled_with_tasks

if TYPE_CHECKING:
    from exptrain.cluster.rendezvous import Meeting

_USUAL_PATIENCE_SECONDS, _LEAST_PATIENCE_SECONDS, _PATIENCE_TO_REFUSE = 600, 60, 20


def run_together(
    seat: Seat,
    config: Config | Callable[[dict[str, Any] | None], Config],
    lead: Callable[[Hosts], Summary],
    *,
    has_folder: bool,
    given: dict[str, Any],
) -> Summary:
    """`config` may be a function of the leader's. Only the leader gets the run's summary."""
    if seat.size == 1:
        return lead(Hosts(1 if seat.launcher == "torchrun" else None))
    if isinstance(config, Config):
        patience = max(config.settings.trainer.timeout, _LEAST_PATIENCE_SECONDS)
        meeting = _meet(seat, config.stored, patience, has_folder=has_folder)
    else:
        meeting = _meet(seat, None, _USUAL_PATIENCE_SECONDS, has_folder=False)
    with contextlib.closing(meeting.board):
        if not meeting.stays:
            return {"status": "joined"}
        tasks = meeting.neighbours
        workers = len(tasks) if seat.launcher == "torchrun" else None
        with (
            contextlib.nullcontext() if workers else pooled_with_tasks([task.cores for task in tasks]),
            meeting.kept_in_touch(workers) as hosts,
        ):
            config = config if isinstance(config, Config) else config(meeting.leader.config)
            return lead(hosts) if hosts.leads else _follow(config, hosts, given)


def seat_for(config: Config | None) -> Seat:
    """Under srun a strategy of one process is a run for each task, as any other program would be."""
    seat = Seat.from_environment()
    if seat.launcher == "srun" and config and config.settings.choices["strategy"] in ("single", "prefetch"):
        if seat.rank == 0:
            print("Each of srun's tasks trains a run of its own. +strategy=ddp_cpu joins them.", file=sys.stderr)
        return dataclasses.replace(seat, launcher="", rank=0, size=1, slurm_job=f"{seat.slurm_job}/{seat.rank}")
    return seat


@contextlib.contextmanager
def mistakes_shared() -> Iterator[None]:
    """For what comes before the meeting, to which the others would otherwise come and wait."""
    try:
        yield
    except ConfigError as error:
        if (seat := Seat.from_environment()).size > 1:
            with contextlib.suppress(ConfigError):
                _meet(seat, None, _PATIENCE_TO_REFUSE, has_folder=False, error=str(error))
        raise


def _meet(seat: Seat, config: dict[str, Any] | None, patience: float, **card: Any) -> "Meeting":
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # Else a C++ stack for each connection that ends.
    from exptrain.cluster.rendezvous import Meeting

    try:
        return Meeting(seat, config, patience, **card)
    except RuntimeError as error:
        raise ConfigError(f"The processes lost each other as they met: {str(error).splitlines()[0]}") from None


def _follow(config: Config, hosts: Hosts, given: dict[str, Any]) -> Summary:
    """What its ranks print is passed on to the leader's folder, so its own is only scratch."""
    with tempfile.TemporaryDirectory(prefix="exptrain-") as scratch, Signals() as signals:
        folder = RunFolder(scratch)
        folder.write("summary.json", first_summary(config, None))
        Runner(config, folder, None, given, signals, quiet=True, hosts=hosts).run()
    return {"status": "joined"}

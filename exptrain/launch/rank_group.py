"""The ranks on this host: makes what they share, then forks and watches them."""

import dataclasses
import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from exptrain.cluster.hosts import Hosts
from exptrain.config import targets
from exptrain.errors import ConfigError
from exptrain.launch.disk import refuse_if_disk_too_small
from exptrain.launch.memory import refuse_if_too_large
from exptrain.launch.placement import make_world, place
from exptrain.launch.relay import Relay, with_log_sizes
from exptrain.launch.watchdog import Watchdog, dump_stack_on_request
from exptrain.storage.folder import RunFolder
from exptrain.strategies.base import Strategy
from exptrain.system import debugger
from exptrain.system.failure import ChildFailed, Failure
from exptrain.system.flags import Pulse, StopFlag
from exptrain.system.process import (
    Channel,
    Child,
    Direct,
    Done,
    redirect_output,
    trains_in_calling_process,
    with_messages,
)
from exptrain.training.job import Job
from exptrain.training.speedups.compiled.choice import missing_for_step
from exptrain.training.speedups.compiled.gradients import Programs
from exptrain.training.worker import Worker

Work = Callable[[Worker, Channel], None]
Listener = Callable[[Any], None]

_LOOK_SECONDS = 0.25
_FOLLOW_THE_WORKERS = ("learners", "clients")  # They shape the result, so one rank in place of many takes them all.
# A program cannot raise an error from within OpenMP's threads.
_ABORTED = (
    ", as a compiled step on several threads is when an index or a label is out of range. "
    "With trainer.compile=false the error names the line"
)


class RankGroup:
    def __init__(self, job: Job, fixed: dict[str, Any], folder: RunFolder, stop: StopFlag, hosts: Hosts) -> None:
        """`fixed` holds the strategy's arguments that a run which resumes keeps."""
        self._job, self._folder, self._stop, self._hosts = job, folder, stop, hosts
        spec = job.settings.strategy.spec | fixed
        self.strategy: Strategy = targets.build(spec, "strategy", job=job)
        if not isinstance(self.strategy, Strategy):
            raise ConfigError("strategy._target_ must name a subclass of exptrain.strategies.base.Strategy.")
        self.strategy.refuse_unsupported()
        self.placement = place(self.strategy, hosts)
        unset = [key for key in _FOLLOW_THE_WORKERS if key in spec and spec[key] is None]
        if self.placement.wanted and unset:
            self.strategy = targets.build(spec | dict.fromkeys(unset, self.placement.wanted), "strategy", job=job)
        refuse_if_too_large(self.strategy, self.placement.ranks)
        self.world, notes = make_world(self.strategy, self.placement, folder.path, hosts)
        if hosts.leads:
            refuse_if_disk_too_small(self.strategy, self.world.size, folder)
        self.programs, of_compiling = self._compile() if job.compiling.batch_sizes else (None, [])
        self.strategy.share(self.world)
        self.notes = [*self.placement.notes, *notes, *of_compiling, *self.strategy.notes]
        self._feed = job.feed(self.world)
        self._pulses = [Pulse() for _ in range(self.placement.ranks)]

    def run(self, work: Work, listener: Listener) -> None:
        """Has each rank do `work`, and passes their events on until all are done, or one fails."""
        if trains_in_calling_process():
            return self._run_here(work, Direct(listener))
        ranks: list[Child] = []
        try:
            for rank in range(self.placement.ranks):
                name = f"rank {self.placement.first_rank + rank}"
                ranks.append(Child(name, functools.partial(self._enter, rank, work)))
            self._watch(ranks, listener)
            self._hosts.gather("done")  # Ending our ranks sooner might cut off what they sent last.
        finally:
            for child in ranks:
                child.kill()

    def _compile(self) -> tuple[Programs | None, list[str]]:
        """Before any memory is shared, since the trial that compares it with eager code may write to the model."""
        if missing := missing_for_step():
            return None, [f"The step is not compiled: that needs {missing}."]
        try:
            from exptrain.training.speedups.compiled.prepare import compile_step  # Dynamo takes seconds to import.
        except OSError as error:  # It makes its cache as it is imported.
            return None, [f"The step is not compiled: {error}. Set TORCHINDUCTOR_CACHE_DIR to a folder for programs."]

        job, strategy, ranks = self._job, self.strategy, self.world.size
        sizes = job.compiling.batch_sizes
        shares = [(count, whole) for whole in sizes for count in strategy.micro_batches_of(whole, ranks)]
        synchronised, log = strategy.synchronises_batch_norm and ranks > 1, self._folder.logs / "compiler.log"
        return compile_step(job, shares, self.placement.threads, log, synchronised=synchronised)

    def _enter(self, rank: int, work: Work, channel: Channel) -> None:
        redirect_output(self._log(rank))
        dump_stack_on_request()
        self.placement.pin(rank, loaders=True)
        self._feed.start_loaders(self.placement.first_rank + rank)
        if self.world.size > 1:  # After the loaders have forked, which need other advice.
            debugger.refuse_on_several_workers()
        debugger.take_over_from_parent()
        self.placement.start_rank(rank)
        self.world.join(rank, self._pulses[rank])
        worker = Worker.of(self._job, self.world, self._feed, self._stop, channel.send, self.programs)
        worker = dataclasses.replace(worker, give_cores_to_rank_0=functools.partial(self._give_cores_away, rank))
        if not self._hosts.leads:
            relay = Relay(self._log(rank))
            worker = dataclasses.replace(worker, send=relay.send, unsent=relay.unsent)
        elif self.placement.first_rank + rank == 0:
            worker = dataclasses.replace(worker, send=with_log_sizes(channel.send))
        self._work_as(worker, work, channel)

    def _run_here(self, work: Work, channel: Channel) -> None:
        """Leaves out all that could not be undone, and the watchdog, which would have to end the caller."""
        self._feed.start_loaders(0)
        torch.set_num_threads(self.placement.threads)
        self.world.join(0, self._pulses[0])
        self._work_as(Worker.of(self._job, self.world, self._feed, self._stop, channel.send), work, channel)

    def _work_as(self, worker: Worker, work: Work, channel: Channel) -> None:
        worker.gradients.steps_per_epoch = self.strategy.steps_per_epoch
        self.strategy.join(worker)
        work(worker, channel)

    def _give_cores_away(self, rank: int) -> None:
        self.world.stop_polling()
        self.placement.give_cores_to_first_rank(rank)

    def _watch(self, ranks: list[Child], listener: Listener) -> None:
        watchdog = Watchdog(self._pulses, self._job.settings.trainer.timeout, sees_all=self._hosts.count == 1)
        working = list(ranks)
        while working:
            for child in with_messages(working, _LOOK_SECONDS):
                event = child.receive()
                if isinstance(event, Failure):
                    failure = _first_cause(event, [other for other in working if other is not child], listener)
                    if self.programs and failure.cause.endswith("SIGABRT"):
                        failure = dataclasses.replace(failure, cause=failure.cause + _ABORTED)
                    if not self._hosts.leads:  # The log goes with this host's scratch folder.
                        printed = self._log(ranks.index(child)).read_bytes()[-2000:].decode(errors="replace")
                        failure = dataclasses.replace(failure, details=printed + failure.details)
                    raise ChildFailed(failure)
                if isinstance(event, Done):
                    working.remove(child)
                else:
                    listener(event)
            stuck = watchdog.stuck_rank(ranks, [ranks.index(child) for child in working])
            if stuck is not None:
                raise ChildFailed(watchdog.failure(ranks[stuck], self._log(stuck)))

    def _log(self, rank: int) -> Path:
        return self._folder.logs / f"rank{self.placement.first_rank + rank}.log"


def _first_cause(failure: Failure, others: list[Child], listener: Listener) -> Failure:
    """A rank's death breaks its peers' connections, and their complaint may reach us first.

    Meanwhile what the other ranks had already sent, such as a checkpoint, is still passed on.
    """
    deadline = time.monotonic() + 2
    while time.monotonic() < deadline and (ready := with_messages(others, 0.05)):
        child = ready[0]
        event = child.receive()
        if isinstance(event, Failure | Done):
            others.remove(child)
        else:
            listener(event)
        if isinstance(event, Failure) and event.death and not failure.death:
            failure = event
    return failure

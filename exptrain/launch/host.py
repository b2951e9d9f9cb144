"""The host: the process that builds the job once, forks the ranks from it, and watches them."""

import contextlib
import dataclasses
import functools
import importlib
import json
import resource
import time
from pathlib import Path
from typing import Any

import torch

from exptrain import loop
from exptrain.checkpoint import Checkpointer, Saved, newest_whole
from exptrain.cluster.hosts import Hosts
from exptrain.config import targets
from exptrain.config.changes import refuse_changes
from exptrain.config.resolved import Config
from exptrain.errors import ConfigError
from exptrain.events import Ended, Prepared
from exptrain.failure import ChildFailed, Failure
from exptrain.flags import Pulse, StopFlag
from exptrain.folder import RunFolder
from exptrain.launch.memory import refuse_if_too_large
from exptrain.launch.placement import make_world, place
from exptrain.launch.relay import Relay
from exptrain.launch.watchdog import Watchdog, dump_stack_on_request
from exptrain.process import Channel, Child, Done, isolated, isolated_timeout, redirect_output, with_messages
from exptrain.strategies.base import Strategy
from exptrain.training.feed import Feed
from exptrain.training.fingerprint import differences, fingerprint, refuse_other_data
from exptrain.training.job import build_job
from exptrain.training.progress import Progress
from exptrain.training.schedule import refuse_short_schedule
from exptrain.training.trial import tried
from exptrain.training.weights import snapshot
from exptrain.training.worker import Worker

_LOOK_SECONDS = 0.25
_LEAST_TRIAL_SECONDS = 10  # A first step loads libraries, and is slower than the rest.


class Host:
    def __init__(
        self, config: Config, given: dict[str, Any], folder: RunFolder, stop: StopFlag, hosts: Hosts | None = None
    ) -> None:
        """Builds and checks everything, and takes up the folder's newest checkpoint. No worker has started yet."""
        self._config, self._folder, self._stop, self._hosts = config, folder, stop, hosts or Hosts()
        _allow_most_files()
        torch.set_num_threads(1)
        torch.set_grad_enabled(True)  # A calling program may have turned it off.
        importlib.import_module("torch._dynamo")  # The first optimizer imports it: once here, not in each rank.

        isolated_timeout.set(min(max(config.settings.trainer.timeout, _LEAST_TRIAL_SECONDS), 1e6))
        job = build_job(config.settings, given)
        self._saved = self._hosts.from_leader(lambda: self._last_checkpoint(job.notes))
        if self._saved:
            with targets.blamed_on("Loading the checkpoint into the model, which must be the one that it was,"):
                job.model.load_state_dict(self._saved.pop("weights"))
        self._job = tried(job)
        self._fingerprint = (
            isolated(lambda: fingerprint(self._job, folder.path)) if config.settings.trainer.check_data else {}
        )
        if (folder.path / "fingerprint.json").exists():
            refuse_other_data(folder.read("fingerprint.json")["marks"], self._fingerprint)
        if self._hosts.count > 1:
            self._agree_with_leader()

        # Where the number of learners followed the workers, it stays what it was.
        fixed = self._saved["strategy"].get("fixed", {}) if self._saved else {}
        self._strategy = targets.build(config.settings.strategy.spec | fixed, "strategy", job=self._job)
        if not isinstance(self._strategy, Strategy):
            raise ConfigError("strategy._target_ must name a subclass of exptrain.strategies.base.Strategy.")
        self._placement = place(self._strategy, self._hosts)
        refuse_if_too_large(self._strategy, self._placement.ranks)
        self._world = make_world(self._strategy, self._placement, folder.path, self._hosts)
        self._strategy.share(self._world)
        refuse_short_schedule(self._job, self._strategy.steps_per_epoch)
        self._feed = Feed(self._job, self._world)
        self._pulses = [Pulse() for _ in range(self._placement.ranks)]

    def run(self, runner: Channel) -> None:
        self._hosts.gather("ready")  # A run that any host refuses must not begin.
        runner.send(self._prepared())
        runner.receive()  # The runner has opened the run, and allows training.
        ranks: list[Child] = []
        try:
            for rank in range(self._placement.ranks):
                ranks.append(Child(f"rank {self._placement.first_rank + rank}", functools.partial(self._work, rank)))
            self._watch(ranks, runner)
            self._hosts.gather("done")  # Ending our ranks sooner might cut off what they sent last.
        finally:
            for child in ranks:
                child.kill()

    def _last_checkpoint(self, notes: list[str]) -> Saved | None:
        folder = self._folder
        saved = newest_whole(folder.checkpoints(), notes)
        if not saved and folder.summary()["steps"]:
            raise ConfigError(f"{folder.path} has lost its checkpoints. best.pt is kept; to train on, start a new run.")
        if saved:
            refuse_changes(saved["config"], self._config.stored)
        return saved

    def _agree_with_leader(self) -> None:
        """The same data, and the same first weights, which another processor might have drawn differently."""
        job, hosts = self._job, self._hosts
        ours = {f"the number of {name} samples": [len(part), 0, 0] for name, part in job.data.parts()}
        ours |= self._fingerprint
        if found := differences(hosts.from_leader(lambda: json.loads(json.dumps(ours))), ours):
            raise ConfigError(
                f"The data differs from that on {hosts.names[0]}: {found[0].replace('is gone', 'is missing')}. Each "
                "host needs a copy of the same data. If you know that it has, add trainer.check_data=false."
            )
        if not self._saved:
            with targets.blamed_on(f"Taking the first weights from {hosts.names[0]}, whose model must be the same,"):
                job.model.load_state_dict(hosts.from_leader(lambda: snapshot(job.model)))

    def _work(self, rank: int, channel: Channel) -> None:
        job, world, strategy = self._job, self._world, self._strategy
        redirect_output(self._log(rank))
        dump_stack_on_request()
        self._placement.pin(rank, loaders=True)
        self._feed.start_loaders(self._placement.first_rank + rank)
        self._placement.settle_in(rank)
        world.join(rank, self._pulses[rank])
        worker = Worker.of(job, world, self._feed, self._stop, channel.send)
        if not self._hosts.leads:
            relay = Relay(self._log(rank))
            worker = dataclasses.replace(worker, send=relay.send, unsent=relay.unsent)
        strategy.join(worker)
        progress = Progress(job.settings.trainer, job.traits.mode, strategy.steps_per_epoch)
        checkpoints = Checkpointer(worker, strategy, progress, self._config.stored)
        if self._saved:
            checkpoints.restore(self._saved)
        finished = loop.train(worker, strategy, progress, checkpoints)
        if rank == 0:
            channel.send(Ended(finished))

    def _watch(self, ranks: list[Child], runner: Channel) -> None:
        """Passes the ranks' events on until all are done, or one fails."""
        watchdog = Watchdog(self._pulses, self._job.settings.trainer.timeout, sees_all=self._hosts.count == 1)
        working = list(ranks)
        while working:
            for child in with_messages(working, _LOOK_SECONDS):
                event = child.receive()
                if isinstance(event, Failure):
                    failure = _first_cause(event, [other for other in working if other is not child], runner)
                    if not self._hosts.leads:  # The log goes with this host's scratch folder.
                        printed = self._log(ranks.index(child)).read_bytes()[-2000:].decode(errors="replace")
                        failure = dataclasses.replace(failure, details=printed + failure.details)
                    raise ChildFailed(failure)
                if isinstance(event, Done):
                    working.remove(child)
                else:
                    runner.send(event)
            stuck = watchdog.stuck_rank(ranks, [ranks.index(child) for child in working])
            if stuck is not None:
                raise ChildFailed(watchdog.failure(ranks[stuck], self._log(stuck)))

    def _log(self, rank: int) -> Path:
        return self._folder.logs / f"rank{self._placement.first_rank + rank}.log"

    def _prepared(self) -> Prepared:
        job, data = self._job, self._job.data
        task = data.task if job.settings.task.kind == "auto" else job.settings.task.kind
        return Prepared(
            samples={name: len(part) for name, part in data.parts()},
            task=job.settings.task.step or task,
            split=job.split,
            parameters=sum(tensor.numel() for tensor in job.model.parameters()),
            workers=self._world.size,
            hosts=self._hosts.count,
            threads=self._placement.threads,
            cores=self._placement.granted,
            transport=self._world.transport,
            steps_per_epoch=self._strategy.steps_per_epoch,
            first_step=self._saved["step"] if self._saved else 0,
            fingerprint=self._fingerprint,
            preprocessing={
                "task": task,
                "sizes": job.sizes,
                "classes": data.classes,
                "data": data.preprocessing,
            },
            baselines=data.baselines,
            notes=job.notes,
        )


def _first_cause(failure: Failure, others: list[Child], runner: Channel) -> Failure:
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
            runner.send(event)
        if isinstance(event, Failure) and event.death and not failure.death:
            failure = event
    return failure


def _allow_most_files() -> None:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 65536), most))

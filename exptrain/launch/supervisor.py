"""The supervisor: the process that builds and checks the job once, and forks the ranks from it."""

import contextlib
import dataclasses
import json
import math
import resource
import time
from collections.abc import Callable
from typing import Any

import torch

from exptrain.cluster.hosts import Hosts
from exptrain.config import targets
from exptrain.config.changes import refuse_changes
from exptrain.config.resolved import Config
from exptrain.data.loading import cache
from exptrain.errors import ConfigError
from exptrain.launch import auto
from exptrain.launch.rank_group import RankGroup
from exptrain.loop import Loop
from exptrain.storage.events import Ended, Prepared
from exptrain.storage.folder import RunFolder
from exptrain.system.flags import StopFlag
from exptrain.system.process import Channel, isolated, isolated_timeout, trains_in_calling_process
from exptrain.training.checkpoint import Saved, newest_whole
from exptrain.training.job import Compiling, Job, build_job
from exptrain.training.length import RunLength
from exptrain.training.prepare.fine_tuning import start_from_saved
from exptrain.training.prepare.fingerprint import differences, fingerprint, refuse_other_data
from exptrain.training.prepare.source import source_checksums
from exptrain.training.prepare.trial import with_traits
from exptrain.training.speedups.compiled import choice
from exptrain.training.weights import load_into, snapshot
from exptrain.training.worker import Worker
from exptrain.world.memory import shared_zeros

_LEAST_TRIAL_SECONDS = 10  # A first step loads libraries, and is slower than the rest.


class Supervisor:
    def __init__(
        self,
        config: Config,
        given: dict[str, Any],
        folder: RunFolder,
        stop: StopFlag,
        hosts: Hosts | None = None,
        job: Job | None = None,
        say: Callable[[str], None] = lambda text: None,
    ) -> None:
        """Builds and checks everything, and takes up the folder's newest checkpoint. No worker has started yet."""
        self._config, self._folder, self._stop, self._hosts = config, folder, stop, hosts or Hosts()
        self._deadline = time.monotonic() + (config.settings.trainer.max_time or math.inf)
        if not trains_in_calling_process():
            _allow_most_files()
        torch.set_num_threads(1)
        torch.set_grad_enabled(True)  # A calling program may have turned it off.

        isolated_timeout.set(min(max(config.settings.trainer.timeout, _LEAST_TRIAL_SECONDS), 1e6))
        job = job or build_job(config.settings, given, began_with=self._hosts.from_leader(folder.preprocessing))
        self._saved, self._notes = self._hosts.from_leader(self._last_checkpoint)
        if self._saved:
            with targets.blamed_on("Loading the checkpoint into the model, which must be the one that it was,"):
                load_into(job.model, self._saved.pop("weights"))
        elif config.settings.trainer.weights and self._hosts.leads:
            self._notes.append(start_from_saved(job.model, config.settings.trainer))
        self._job = with_traits(job)
        self._fingerprint = (
            isolated(lambda: fingerprint(job.settings, job.whole_data, job.readers, folder.path))
            if config.settings.trainer.check_data
            else {}
        )
        if (folder.path / "fingerprint.json").exists():
            refuse_other_data(folder.read("fingerprint.json")["marks"], self._fingerprint)
        if self._hosts.count > 1:
            self._agree_with_leader()

        if config.settings.data.get("cache"):
            for name, part in self._job.data.parts():
                cache.fill_cache(self._job.readers[name], part.rows, shared_zeros)
        earlier = self._saved or self._hosts.from_leader(self._checkpoint_of_original)
        self._chosen: dict[str, Any] = dict(earlier.get("chosen", {})) if earlier else {}
        """What was left to exptrain to choose. A run that resumes keeps it, and so does one that repeats another."""
        self._job = self._with_compiling(self._with_precision(self._job), earlier)
        if self._job.compiling.batch_sizes and not choice.missing_for_step():
            say("Compiling the step, which takes 20 s or more unless an earlier run has done it.")
        self._job = self._with_layout(self._job)
        # Where the number of learners followed the workers, it stays what it was.
        fixed = earlier["strategy"].get("fixed", {}) if earlier else {}
        self._ranks = RankGroup(self._job, fixed, folder, stop, self._hosts)
        for phase in map(self._job.of_phase, self._job.phase_names):
            schedules = phase.schedule_factory(self._ranks.strategy.steps_per_epoch)
            schedules.refuse_if_too_short()
            self._notes += schedules.notes()

    def run(self, runner: Channel) -> None:
        self._hosts.gather("ready")  # A run that any host refuses must not begin.
        runner.send(self._prepared())
        runner.receive()  # The runner has opened the run, and allows training.

        def pass_on(event: Any) -> None:
            if self._saved:  # The ranks are forked. Once they too drop the checkpoint, its memory is free.
                self._saved.clear()
            runner.send(event)

        self._ranks.run(self._train, pass_on)

    def _train(self, worker: Worker, channel: Channel) -> None:
        if backend := self._job.compiling.backend:
            self._job.model.compile(backend=backend)
        constants = {"config": self._config.stored, "chosen": self._chosen}
        loop = Loop(worker, self._ranks.strategy, self._folder.path, constants, self._saved)
        finished = loop.train(self._deadline)
        if worker.world.local_rank == 0:
            channel.send(Ended(finished))

    def _with_precision(self, job: Job) -> Job:
        if job.settings.trainer.precision != "auto":
            return job
        if "precision" not in self._chosen:
            precision, reason = min(self._hosts.gather(auto.fastest_precision(job, self._stop)), key=_is_mixed)
            self._chosen["precision"] = precision
            self._notes.append(f"trainer.precision=auto chose {precision}: {reason}.")
        return job.with_settings(job.settings.changed("trainer", precision=self._chosen["precision"]))

    def _with_compiling(self, job: Job, earlier: Saved | None) -> Job:
        """A run that resumes keeps its choice, also when it is made longer, unless `trainer.compile` is changed."""
        asked, kept = job.settings.trainer.compile, self._chosen.get("compile")
        if kept is None and earlier and asked is True and earlier["config"]["trainer"].get("compile") is True:
            compiling, notes = choice.of_model("inductor")  # What `true` meant to a checkpoint without a choice.
        elif kept and kept["backend"] and kept["asked"] == asked:
            compiling, notes = choice.of_model(kept["backend"])
        elif kept and kept["asked"] == asked == "auto" and not job.device.gpus:
            compiling, notes = Compiling(batch_sizes=tuple(kept["batch_sizes"])), []
        else:
            compiling, notes = choice.choose(job, _strategy_class(job))
        self._chosen["compile"] = {"asked": asked} | dataclasses.asdict(compiling)
        self._notes += notes
        return dataclasses.replace(job, compiling=compiling)

    def _with_layout(self, job: Job) -> Job:
        """A run that resumes keeps its layout, unless it is told other numbers of processes or threads."""
        settings = job.settings
        has_choice = self._hosts.count == 1 and not trains_in_calling_process()
        if not has_choice or not getattr(_strategy_class(job), "measures_layout", False):
            return job
        told = [settings.strategy.workers, settings.strategy.threads, settings.loader.workers]
        if self._chosen.get("told") != told:
            began = time.monotonic()
            layout, timings = auto.fastest_layout(job, self._stop)
            self._chosen["probe_s"] = round(time.monotonic() - began, 2)
            self._chosen |= {"told": told, "layout": dataclasses.asdict(layout), "timings": timings}
            if len(timings) > 1 and (note := auto.what_depends_on_layout(job, layout)):
                self._notes.append(note)
        return auto.WorkerLayout(**self._chosen["layout"]).applied_to(job)

    def _last_checkpoint(self) -> tuple[Saved | None, list[str]]:
        folder = self._folder
        saved, notes = newest_whole(folder.checkpoints())
        if not saved and folder.summary()["steps"]:
            raise ConfigError(f"{folder.path} has lost its checkpoints. best.pt is kept; to train on, start a new run.")
        if saved:
            refuse_changes(saved["config"], self._config.stored)
        return saved, notes

    def _checkpoint_of_original(self) -> Saved | None:
        """Of the run that this one repeats, without the tensors."""
        summary, saved = self._folder.summary(), None
        if summary.get("repeats"):
            with contextlib.suppress(ConfigError):
                saved = newest_whole(RunFolder(summary["rerun_of"]).checkpoints())[0]
        if not saved:
            return None
        strategy = {"fixed": saved["strategy"].get("fixed", {})}
        return {"config": saved["config"], "chosen": saved.get("chosen", {}), "strategy": strategy}

    def _agree_with_leader(self) -> None:
        """The same data, and the same first weights, which another processor might have drawn differently."""
        job, hosts = self._job, self._hosts
        ours = {f"the number of {name} samples": [len(part), 0, 0] for name, part in job.data.parts()}
        ours |= self._fingerprint
        if found := differences(hosts.from_leader(lambda: json.loads(json.dumps(ours))), ours):
            raise ConfigError(
                f"The data differs from that on {hosts.names[0]}: {found[0]}. Each "
                "host needs a copy of the same data. If you know that it has, add trainer.check_data=false."
            )
        if not self._saved:
            with targets.blamed_on(f"Taking the first weights from {hosts.names[0]}, whose model must be the same,"):
                job.model.load_state_dict(hosts.from_leader(lambda: snapshot(job.model)))

    def _prepared(self) -> Prepared:
        job, data, ranks = self._job, self._job.data, self._ranks
        task = data.task if job.settings.task.kind == "auto" else job.settings.task.kind
        return Prepared(
            samples={name: len(part) for name, part in data.parts()},
            task=job.settings.task.step_name or task,
            split=job.split,
            parameters=sum(tensor.numel() for tensor in job.model.parameters()),
            workers=ranks.world.size,
            hosts=self._hosts.count,
            threads=ranks.placement.threads,
            cores=ranks.placement.granted,
            transport=ranks.world.transport,
            steps_per_epoch=ranks.strategy.steps_per_epoch,
            steps=RunLength(job.settings.trainer, ranks.strategy.steps_per_epoch).steps,
            first_step=self._saved["step"] if self._saved else 0,
            fingerprint=self._fingerprint,
            preprocessing={
                "task": task,
                "sizes": job.sizes,
                "source": source_checksums(job.model, job.settings.model),
                "classes": data.classes,
                "data": data.preprocessing,
            },
            baselines=data.baselines,
            columns=data.columns,
            notes=[*job.notes, *self._notes, *ranks.notes],
            precision=job.settings.trainer.precision,
            device="cuda" if job.device.gpus else "cpu",
            compiled="step" if ranks.programs else "model" if job.compiling.backend else False,
            loaders=job.settings.loader.workers,
            layouts=self._chosen.get("timings", []),
            probe_s=self._chosen.get("probe_s", 0.0),
            cache_would_help=data.can_cache and cache.would_help(job.readers["train"]),
        )


def _strategy_class(job: Job) -> Any:
    return targets.locate(str(job.settings.strategy.spec.get("_target_")), "strategy._target_")


def _is_mixed(precision_and_reason: tuple[str, str]) -> bool:
    return precision_and_reason[0] == "bf16"


def _allow_most_files() -> None:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 65536), most))

"""How fast a job trains as it is set up, measured in throwaway processes that leave no trace."""

import tempfile
import time
from typing import NamedTuple

from exptrain.cluster.hosts import Hosts
from exptrain.config.settings import Spec
from exptrain.launch.rank_group import RankGroup
from exptrain.storage.folder import RunFolder
from exptrain.system.flags import StopFlag
from exptrain.system.process import Channel
from exptrain.training.job import Job
from exptrain.training.worker import Worker

_SECONDS, _LEAST_STEPS = 0.4, 3
_WARM_UP_STEPS = 2  # The first makes kernels and pages, and the second the optimizer's state.
_KEPT = 0.75  # The slowest steps are those that another process interrupted.
_SYNCHRONOUS: Spec = {"_target_": "exptrain.strategies.synchronous.Synchronous"}


class Timing(NamedTuple):
    samples_per_s: float
    loading: float
    """The share of the time."""
    compiled: float = False


def timed(job: Job, stop: StopFlag) -> Timing:
    """Trains `job` for a moment, so call it in a process that is thrown away."""
    settings = job.settings
    options = {key: value for key, value in settings.strategy.spec.items() if key in ("sync_batch_norm", "exact")}
    strategy = type(settings.strategy)(
        workers=settings.strategy.workers, threads=settings.strategy.threads, **_SYNCHRONOUS, **options
    )
    endless = settings.changed("trainer", epochs=1 << 30, max_steps=None)
    phases = {
        name: phase.model_copy(update={"scheduler": None}) for name, phase in (settings.task.phases or {}).items()
    }
    endless = endless.changed("task", phases=phases or None)
    job = job.with_settings(endless.model_copy(update={"strategy": strategy, "scheduler": type(settings.scheduler)()}))
    # Batches that loaders had ready before the clock started must not decide the figure.
    least_steps = _LEAST_STEPS + 2 * settings.loader.workers

    def work(worker: Worker, channel: Channel) -> None:
        seconds: list[float] = []
        counted = loaded = 0.0
        before = 0
        job.model.train()
        ranks.strategy.before_training()
        began = time.perf_counter()
        for step in ranks.strategy.rounds(0):
            now = time.perf_counter()
            if before < _WARM_UP_STEPS:
                loaded = worker.meter.load_s
            else:
                seconds.append((now - began) / (step - before))
                counted += now - began
            began, before = now, step
            is_enough = len(seconds) >= least_steps and counted > _SECONDS
            job.model.zero_grad()  # Before a hook they are kept.
            if worker.world.any(is_enough or bool(stop.signal and seconds)):
                break
        kept = sorted(seconds)[: max(round(_KEPT * len(seconds)), 1)]
        batch = min(settings.trainer.batch_size, len(job.data.train))
        loading = (worker.meter.load_s - loaded) / counted
        worker.report(Timing(batch * len(kept) / sum(kept), loading, bool(ranks.programs)))

    with tempfile.TemporaryDirectory(prefix="exptrain-") as scratch:
        folder, timings = RunFolder(scratch), list[Timing]()
        folder.logs.mkdir()
        ranks = RankGroup(job, {}, folder, stop, Hosts())
        ranks.run(work, timings.append)
    return next(event for event in timings if isinstance(event, Timing))

"""`strategy=auto` and `trainer.precision=auto`: the only choices that are made by timing."""

import contextlib
import dataclasses
import statistics
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from exptrain.launch.probe import Timing, timed
from exptrain.strategies.synchronous import Synchronous
from exptrain.system.cores import granted_cores
from exptrain.system.failure import ChildFailed
from exptrain.system.flags import StopFlag
from exptrain.system.process import isolated
from exptrain.training.job import Coupling, Job
from exptrain.training.prepare.trial import draws_random_numbers
from exptrain.training.speedups import convolutions

_LOADING_WORTH_A_CORE = 0.2
_CLOSE = 0.7  # A layout with this share of the best one's speed may only have been unlucky.
_FURTHER_TIMINGS, _ENOUGH_SECONDS = 6, 8
_SURE_TIMINGS = 2  # The first timings may share the cores with MLflow's start-up, so they rule nothing out.
_WORTH_THE_ROUNDING = 1.1
_BF16_FLAGS = {"avx512_bf16", "amx_bf16", "bf16"}


@dataclass(frozen=True)
class WorkerLayout:
    workers: int
    threads: int
    loaders: int
    channels_last: bool

    def applied_to(self, job: Job) -> Job:
        if job.traits.channels_last and not self.channels_last:
            convolutions.restore(job.model)
        settings = job.settings.changed("strategy", workers=self.workers, threads=self.threads)
        return job.with_settings(settings.changed("loader", workers=self.loaders))


def fastest_layout(job: Job, stop: StopFlag) -> tuple[WorkerLayout, list[dict[str, Any]]]:
    """Also returns what was measured, fastest first. One thing is varied at a time, from the best so far."""
    began, timings = time.monotonic(), dict[WorkerLayout, Timing]()
    history = defaultdict[WorkerLayout, list[Timing]](list)

    def time_them(layouts: list[WorkerLayout]) -> WorkerLayout:
        for layout in layouts:
            # A model that hangs would otherwise take trainer.timeout in each layout.
            if not timings or not (stop.signal or time.monotonic() - began > job.settings.trainer.timeout):
                history[layout].append(_timed(job, stop, layout))
                # Other processes only ever slow a timing down, but the very best may be a quiet moment's luck.
                better = sorted(history[layout])[len(history[layout]) // 2 :]
                timings[layout] = Timing(*map(statistics.fmean, zip(*better, strict=True)))
        return max(timings, key=timings.__getitem__)

    cores = job.settings.strategy.workers or granted_cores()
    best = time_them(candidates(job, cores, job.settings.loader.workers))
    if timings[best].loading > _LOADING_WORTH_A_CORE and not job.settings.loader.workers and cores > 1:
        best = time_them(candidates(job, cores, 1))
    if best.channels_last:
        best = time_them([dataclasses.replace(best, channels_last=False)])
    for again in range(_FURTHER_TIMINGS):
        least = _CLOSE * timings[best].samples_per_s if again >= _SURE_TIMINGS else 0
        close = [one for one in timings if timings[one].samples_per_s > least]
        if len(close) > 1 and time.monotonic() - began < _ENOUGH_SECONDS:
            best = time_them(sorted(close, key=timings.__getitem__)[-3:])
    ranked = sorted(timings, key=timings.__getitem__, reverse=True)
    return best, [dataclasses.asdict(one) | {"samples_per_s": round(timings[one].samples_per_s)} for one in ranked]


def candidates(job: Job, cores: int, loaders: int) -> list[WorkerLayout]:
    """From a worker for each core down to one, halving, with the threads that the rest of the cores allow."""
    threads = job.settings.strategy.threads
    most = Synchronous(job).processes(max(cores // ((threads or 1) + loaders), 1), asked=False)
    counts = [most >> halvings for halvings in range(most.bit_length())]
    return [WorkerLayout(n, threads or max(cores // n - loaders, 1), loaders, job.traits.channels_last) for n in counts]


def what_depends_on_layout(job: Job, chosen: WorkerLayout) -> str | None:
    """A note, if the choice changes more than rounding."""
    settings = job.settings
    is_synchronised = (
        settings.strategy.spec.get("sync_batch_norm", False) is not False and settings.trainer.accumulate == 1
    )
    reasons = ["BatchNorm"] * (job.traits.least_share > 1 and not is_synchronised)
    reasons += ["random layers"] * (settings.loader.collate and draws_random_numbers(job))
    reasons += ["a loss that couples samples"] * (
        job.traits.coupling is Coupling.IN_THE_LOSS and not settings.task.whole_batch
    )
    is_mixing = job.traits.coupling is Coupling.IN_THE_MODEL and not settings.strategy.spec.get("exact")
    reasons += ["a model that mixes samples"] * is_mixing
    if not reasons:
        return None
    words = f"strategy=ddp_cpu strategy.workers={chosen.workers} strategy.threads={chosen.threads}"
    words += " trainer.channels_last=false" * (job.traits.channels_last and not chosen.channels_last)
    return (
        f"With {' and '.join(reasons)}, the numbers depend on the number of workers and on the memory format, which "
        f"were chosen by timing. To repeat this run, name them: {words}"
    )


def fastest_precision(job: Job, stop: StopFlag) -> tuple[str, str]:
    """With the reason. It is timed on one core, with that core's share of a batch."""
    if job.device.gpus:
        return "fp32", "it measures only processors"
    if not has_bf16():
        return "fp32", "this processor has no bf16 instructions"
    share = max(job.settings.trainer.batch_size // granted_cores(), min(job.settings.trainer.batch_size, 4))
    speeds = dict.fromkeys(("fp32", "bf16"), 0.0)
    for precision in [*speeds] * 2:
        variant = job.with_settings(job.settings.changed("trainer", precision=precision, batch_size=share))
        timing = _timed(variant, stop, WorkerLayout(1, 1, 0, job.traits.channels_last))
        speeds[precision] = max(speeds[precision], timing.samples_per_s)
    gain = speeds["bf16"] / (speeds["fp32"] or 1)
    return "bf16" if gain > _WORTH_THE_ROUNDING else "fp32", f"bf16 ran at {gain:.2f} times the speed of fp32"


def has_bf16() -> bool:
    with contextlib.suppress(OSError):
        return not _BF16_FLAGS.isdisjoint(Path("/proc/cpuinfo").read_text().split())
    return False


def _timed(job: Job, stop: StopFlag, layout: WorkerLayout) -> Timing:
    """What fails here fails in training too, which reports it, or else is a layout to avoid."""
    try:
        return isolated(lambda: timed(layout.applied_to(job), stop), may_take_long=True)
    except ChildFailed:
        return Timing(0, 0)

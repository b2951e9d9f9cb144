"""`strategy=auto` and `trainer.precision=auto`: the only choices that are made by timing."""

import dataclasses
import statistics
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from exptrain.launch.probe import Timing, timed
from exptrain.strategies.synchronous import Synchronous
from exptrain.system.cores import granted_cores
from exptrain.system.failure import ChildFailed
from exptrain.system.flags import StopFlag
from exptrain.system.operating_system import processor_facts
from exptrain.system.process import isolated
from exptrain.training.job import Compiling, Coupling, Job
from exptrain.training.prepare.trial import draws_random_numbers
from exptrain.training.speedups import convolutions

_LOADING_WORTH_A_CORE = 0.2
_CLOSE = 0.7  # A layout with this share of the best one's speed may only have been unlucky.
_FURTHER_TIMINGS, _ENOUGH_SECONDS = 6, 8
_SURE_TIMINGS = 2  # The first timings may share the cores with MLflow's start-up, so they rule nothing out.
_SHORT_STEP_SECONDS, _BESIDE_THE_LOGS = 500e-6, 0.7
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


class _Contest:
    """The timings of one job in several layouts."""

    def __init__(self, job: Job, stop: StopFlag) -> None:
        self._job, self._stop, self._began = job, stop, time.monotonic()
        self._history = defaultdict[WorkerLayout, list[Timing]](list)
        self.timings: dict[WorkerLayout, Timing] = {}

    def time(self, layouts: list[WorkerLayout]) -> WorkerLayout:
        """Returns the best so far."""
        for layout in layouts:
            # A model that hangs would otherwise take trainer.timeout in each layout.
            is_late = self._stop.signal or time.monotonic() - self._began > self._job.settings.trainer.timeout
            if not self.timings or not is_late:
                (history := self._history[layout]).append(_timed(self._job, self._stop, layout))
                # Other processes only ever slow a timing down, but the very best may be a quiet moment's luck.
                better = sorted(history)[len(history) // 2 :]
                self.timings[layout] = Timing(*map(statistics.fmean, zip(*better, strict=True)))
        return self.ranked()[0]

    def time_the_close_again(self) -> None:
        for again in range(_FURTHER_TIMINGS):
            least = _CLOSE * self.timings[self.ranked()[0]].samples_per_s if again >= _SURE_TIMINGS else 0
            close = [one for one in self.ranked() if self.timings[one].samples_per_s > least]
            if len(close) > 1 and time.monotonic() - self._began < _ENOUGH_SECONDS:
                self.time(close[2::-1])

    def ranked(self) -> list[WorkerLayout]:
        return sorted(self.timings, key=self.timings.__getitem__, reverse=True)


def fastest_layout(job: Job, stop: StopFlag) -> tuple[WorkerLayout, list[dict[str, Any]]]:
    """Also returns what was measured, fastest first. One thing is varied at a time, from the best so far."""
    contest = _Contest(dataclasses.replace(job, compiling=Compiling()), stop)
    cores = job.settings.strategy.workers or granted_cores()
    best = contest.time(candidates(job, cores, job.settings.loader.workers))
    if contest.timings[best].loading > _LOADING_WORTH_A_CORE and not job.settings.loader.workers and cores > 1:
        best = contest.time(candidates(job, cores, 1))
    if best.channels_last:
        contest.time([dataclasses.replace(best, channels_last=False)])
    contest.time_the_close_again()
    if job.compiling.batch_sizes:
        contest = _when_compiled(job, stop, contest, cores) or contest
    ranked, timings = contest.ranked(), contest.timings
    return ranked[0], [dataclasses.asdict(one) | {"samples_per_s": round(timings[one].samples_per_s)} for one in ranked]


def _when_compiled(job: Job, stop: StopFlag, eager: _Contest, cores: int) -> _Contest | None:
    """Each layout is a program to compile, so few are tried. None if the step turns out not to be compiled.

    Short steps gain least from threads. They start from one thread a worker, and halve the workers while that helps.
    """
    best, batch = eager.ranked()[0], job.compiling.batch_sizes[0]
    widest = dataclasses.replace(candidates(job, cores, best.loaders)[0], channels_last=best.channels_last)
    contest = _Contest(dataclasses.replace(job, compiling=Compiling(batch_sizes=(batch,))), stop)
    if not contest.timings[contest.time([widest])].compiled:
        return None
    if contest.timings[widest].samples_per_s * _SHORT_STEP_SECONDS < batch:
        contest.time([best] * (best != widest and best.threads > 2))
        return contest
    # The logs of such steps keep a good part of a core busy. A probe has none, so it flatters a layout on all cores.
    if widest.workers * widest.threads >= granted_cores() > 1:
        timing = contest.timings[widest]
        contest.timings[widest] = timing._replace(samples_per_s=_BESIDE_THE_LOGS * timing.samples_per_s)
    layout = widest
    while layout.workers > 1:
        layout = dataclasses.replace(layout, workers=layout.workers // 2)
        if contest.time([layout]) != layout:
            break
    return contest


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
    return not _BF16_FLAGS.isdisjoint(processor_facts().split())


def _timed(job: Job, stop: StopFlag, layout: WorkerLayout) -> Timing:
    """What fails here fails in training too, which reports it, or else is a layout to avoid."""
    try:
        return isolated(lambda: timed(layout.applied_to(job), stop), may_take_long=True)
    except ChildFailed:
        return Timing(0, 0)

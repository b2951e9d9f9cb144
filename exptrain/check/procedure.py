"""The check: try the config as it is for errors, then compare it in fp64 with the plain loop."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

import torch

from exptrain.check.causes import LOST_STATE, likely_cause
from exptrain.check.difference import beyond, differences
from exptrain.check.plain_run import PlainResult, PlainRun
from exptrain.check.rehearsal import Rehearsal
from exptrain.check.shorten import shortened
from exptrain.config import targets
from exptrain.config.resolved import Config
from exptrain.config.settings import Settings, Strategy
from exptrain.errors import ExptrainError, TrainingError
from exptrain.run.columns import column_lines
from exptrain.storage.events import Prepared
from exptrain.system.failure import ChildFailed
from exptrain.system.process import isolated, isolated_timeout
from exptrain.training.job import Job, build_job
from exptrain.training.torch_internals import load_dynamo

Say = Callable[[str, str], None]
"""Prints a label and a text."""

_BOUND, _FP32_BOUND = 1e-9, 1e-4
_LEAST_TIMEOUT_SECONDS = 60  # The plain loop must take all its steps in this time.
_SINGLE, _SYNCHRONOUS = (f"exptrain.strategies.synchronous.{name}" for name in ("Single", "Synchronous"))


def check(config: Config, scratch: Path, say: Say) -> None:
    torch.set_num_threads(1)
    isolated_timeout.set(min(max(config.settings.trainer.timeout, _LEAST_TIMEOUT_SECONDS), 1e6))
    job = build_job(config.settings, {})
    # The fingerprint and the cache would read all the data.
    job = job.with_settings(job.settings.changed("trainer", check_data=False))
    uncached = job.settings.model_copy(update={"data": job.settings.data | {"cache": False}})
    plan = Rehearsal(config, scratch, job.with_settings(uncached)).prepare()
    for number, line in enumerate(column_lines(plan.columns)):
        say("" if number else "columns", line)
    for note in plan.notes:
        say("note", note)

    run = Rehearsal(config, scratch, shortened(job.with_settings(_as_chosen(job.settings, plan))))
    workers = _try(run, plan.notes, say)
    run = _comparable(run, workers, say)
    load_dynamo()
    _compare(*_in_best_precision(run, say), say)


def _as_chosen(settings: Settings, plan: Prepared) -> Settings:
    """What was chosen by timing is not timed again."""
    settings = settings.changed("trainer", precision=plan.precision)
    if not plan.layouts:
        return settings
    layout = {"_target_": _SYNCHRONOUS, "workers": plan.workers, "threads": plan.threads}
    return settings.changed("strategy", **layout).changed("loader", workers=plan.loaders)


def _try(run: Rehearsal, said: list[str], say: Say) -> int:
    """Returns the number of workers."""
    run = run.changed("trainer", checkpoint_every_steps=run.job.count_batches(len(run.job.data.train)))
    first = run.train()
    second = run.resume(first)
    for note in dict.fromkeys(note for note in first.notes + second.notes if note not in said):
        say("note", note)
    say("tried", f"{_layout(run, first.plan)} trained in {first.plan.precision}, validated, resumed and tested.")
    return first.plan.workers


def _comparable(run: Rehearsal, workers: int, say: Say) -> Rehearsal:
    job, settings = run.job, run.job.settings
    if not isolated(lambda: targets.build(settings.strategy.spec, "strategy", job=job).equals_one_process):
        name = settings.choices["strategy"]
        say("note", f"strategy={name} is not meant to equal one process, so the comparison is under strategy=single.")
        strategy = Strategy.model_validate({"_target_": _SINGLE})
        single = {"strategy": strategy, "choices": settings.choices | {"strategy": "single"}}
        run = dataclasses.replace(run, job=job.with_settings(settings.model_copy(update=single)))
    elif job.device.gpus and workers > 1:
        run = run.changed("strategy", workers=workers)
    if job.device.gpus or settings.trainer.compile not in (False, "auto"):
        say("note", "The comparison is on the CPU and without trainer.compile.")
    steps = job.count_batches(len(job.data.train))
    after_validation = steps + (steps > 1)  # Inside the second epoch, if that leaves a step to take.
    resumed_at = min(after_validation, max((settings.trainer.max_steps or 2 * steps) - 1, 1))
    return run.changed("trainer", device="cpu", compile=False, checkpoint_every_steps=resumed_at)


def _in_best_precision(run: Rehearsal, say: Say) -> tuple[Rehearsal, Prepared, PlainResult]:
    def attempt(precision: str) -> tuple[Rehearsal, Prepared, PlainResult]:
        changed = dataclasses.replace(run, job=_rebuilt(run.job, precision))
        plan = changed.prepare()
        return changed, plan, PlainRun(changed.job, run.scratch, plan.steps_per_epoch).result()

    try:
        return attempt("fp64")
    except Exception as error:  # The user's model and data may raise anything as they are built.
        obstacle = str(error).rstrip(".")
    try:
        result = attempt("fp32")
    except ChildFailed as error:
        raise TrainingError(
            f"exptrain trains this model, but a plain loop fails: {error}", error.failure.details
        ) from None
    say("note", f"The model cannot run in fp64, so the bound is {_FP32_BOUND:g}, in fp32. In fp64: {obstacle}.")
    return result


def _rebuilt(job: Job, precision: str) -> Job:
    if precision == job.settings.trainer.precision and not job.device.gpus:
        return job
    return shortened(build_job(job.settings.changed("trainer", precision=precision), {}))


def _with_equal_draws(run: Rehearsal, plan: Prepared, drawn: PlainResult, say: Say) -> tuple[Rehearsal, PlainResult]:
    """The plain loop seeds a batch as one process does, and a sample that comes alone as any worker does."""
    settings = run.job.settings
    shares = settings.strategy.model_dump().get("shares")
    if not settings.loader.collate or (plan.workers == settings.trainer.accumulate == 1 and not shares):
        say("random", "The model draws random numbers. They are held equal in both loops.")
        return run, drawn
    try:
        undrawn = PlainRun(run.job, run.scratch, plan.steps_per_epoch, without_draws=True).result()
    except ChildFailed:
        undrawn = drawn
    if not undrawn.drew:
        say("random", "Random layers are turned off in both loops, since each part of a batch has draws of its own.")
        return dataclasses.replace(run, without_draws=True), undrawn
    say("random", "Some draws cannot be turned off. They are held equal, on one worker that takes whole batches.")
    whole = run.changed("trainer", accumulate=1).changed("strategy", workers=1, **({"shares": None} if shares else {}))
    return whole, drawn


def _compare(run: Rehearsal, plan: Prepared, expected: PlainResult, say: Say) -> None:
    if expected.drew:
        run, expected = _with_equal_draws(run, plan, expected, say)
    plain, unbroken = PlainRun(run.job, run.scratch, plan.steps_per_epoch, run.without_draws), run.train()
    found = differences(unbroken.last_weights, expected.weights)
    bound = _BOUND if plan.precision == "fp64" else _FP32_BOUND
    if bound < max(found.values()) <= _FP32_BOUND and plain.computes_below_fp64():
        bound = _FP32_BOUND
        say("note", f"The model computes partly in fp32 or less, so the bound is {bound:g}.")
    steps = f"{expected.steps} step{'s' * (expected.steps != 1)}"
    say("compared", f"{_layout(run, unbroken.plan)} with a plain PyTorch loop, over {steps} in {plan.precision}.")
    if beyond(found, bound):
        cause = likely_cause(run, unbroken.plan.workers, plain, expected.weights, unbroken.last_weights, bound)
        raise _disagreement(found, bound, cause)
    resumed = differences(run.resume(unbroken).last_weights, expected.weights)
    if beyond(resumed, bound):
        raise _disagreement(resumed, bound, LOST_STATE)
    largest = max(*found.values(), *resumed.values())
    what = "weights and buffers" if run.job.settings.trainer.ema is None else "weights, their averages and buffers"
    say("agree", f"All {what} are within {bound:g}, also after resuming. Largest difference: {largest:.1e}.")


def _disagreement(found: dict[str, float], bound: float, cause: str) -> ExptrainError:
    first, *others = beyond(found, bound)
    more = f" So do {len(others)} more of the {len(found)} tensors." if others else ""
    return ExptrainError(
        f"{first} differs from the plain loop's by {found[first]:.1e}, and the bound is {bound:g}.{more}\n"
        f"Likely cause: {cause}"
    )


def _layout(run: Rehearsal, plan: Prepared) -> str:
    return f"strategy={run.job.settings.choices['strategy']} on {plan.workers} worker{'s' * (plan.workers > 1)}"

"""Why the weights differ. Each suspect is tried: the cause is the setting whose change makes them agree."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from exptrain.check.difference import beyond, differences
from exptrain.check.plain_run import PlainRun
from exptrain.check.rehearsal import Rehearsal
from exptrain.errors import ExptrainError
from exptrain.training.torch_internals import is_batch_norm

LOST_STATE = (
    "The run agrees until it resumes, so some state does not survive the checkpoint. Keep what the model, the loss or "
    "the optimizer remembers between steps in a buffer, or in its state_dict(). A hook that remembers something needs "
    "state_dict() and load_state_dict()."
)
_NOT_REPEATABLE = (
    "The plain loop does not repeat its own result. The model, the loss, a hook or the data depends on something that "
    "no seed fixes, such as the time or a generator without a seed."
)
_ROUNDING = (
    "Rounding: the plain loop moves about as far when its first weights change in the last bit. A lower optimizer.lr, "
    "a larger optimizer.eps, or fewer iterations of L-BFGS keep rounding errors from growing."
)
_UNKNOWN = (
    "No setting makes them agree. Look for what the model, the loss or the optimizer keeps outside itself, such as a "
    "file or a count of its calls. If there is nothing, this is a fault in exptrain."
)
_LUCK = 30
"""One rounding error may grow this much more than another."""


class _Suspect(NamedTuple):
    section: str
    change: dict[str, Any]
    cause: str


def likely_cause(run: Rehearsal, workers: int, plain: PlainRun, expected: bytes, actual: bytes, bound: float) -> str:
    def agrees(changed: Rehearsal) -> bool:
        try:
            return not beyond(differences(changed.train().last_weights, expected), bound)
        except ExptrainError:
            return False

    if beyond(differences(plain.result().weights, expected), bound):
        return _NOT_REPEATABLE
    noise = max(differences(plain.result(nudged=True).weights, expected).values())
    if max(differences(actual, expected).values()) < _LUCK * noise:
        return _ROUNDING
    suspects = list(_suspects(run, workers))
    # There may be several causes. So all are changed, and the changes that are not needed are dropped, harshest first.
    if not agrees(_with_all(run, suspects)):
        return _UNKNOWN
    for suspect in suspects[::-1]:
        if agrees(_with_all(run, others := [other for other in suspects if other is not suspect])):
            suspects = others
    return " Also: ".join(suspect.cause for suspect in suspects) or _UNKNOWN


def _with_all(run: Rehearsal, suspects: list[_Suspect]) -> Rehearsal:
    for suspect in suspects:
        run = run.changed(suspect.section, **suspect.change)
    return run


def _suspects(run: Rehearsal, workers: int) -> Iterator[_Suspect]:
    """The mildest change first."""
    settings = run.job.settings
    strategy, accumulate = settings.strategy.model_dump(), settings.trainer.accumulate
    shares, has_norm = strategy.get("shares") or 1, any(map(is_batch_norm, run.job.model.modules()))
    is_batched = settings.loader.collate
    what = "BatchNorm" if has_norm else "The model or the loss depends on the whole batch, but"
    if has_norm and workers > 1 and is_batched and strategy.get("sync_batch_norm") is False:
        cause = f"BatchNorm sees only a share of each batch on {workers} workers. Set strategy.sync_batch_norm=true."
        yield _Suspect("strategy", {"sync_batch_norm": True}, cause)
    if workers > 1 and strategy.get("exact") is False:
        cause = "The model changes itself in forward(), and the workers' changes are averaged. Set strategy.exact=true."
        yield _Suspect("strategy", {"exact": True}, cause)
    if max(workers, accumulate, shares) > 1 and is_batched and not settings.task.whole_batch:
        cause = "The loss couples the samples of a batch, and sees only some at a time. Set task.whole_batch=true."
        yield _Suspect("task", {"whole_batch": True}, cause)
    if accumulate > 1:
        cause = f"{what} sees only a part of each batch under trainer.accumulate={accumulate}. Set it to 1."
        yield _Suspect("trainer", {"accumulate": 1}, cause)
    if shares > 1:
        cause = f"{what} sees only a part of each batch under strategy.shares={shares}. Set it to null."
        yield _Suspect("strategy", {"shares": None}, cause)
    if settings.loader.autobatch:
        cause = "The samples share some state when they run side by side. Set loader.autobatch=false."
        yield _Suspect("loader", {"autobatch": False}, cause)
    if settings.trainer.speedups:
        cause = "One of exptrain's speed-ups changes the result. Set trainer.speedups=false."
        yield _Suspect("trainer", {"speedups": False}, cause)
    if settings.loader.workers:
        cause = "The data set gives other samples in a loader's process. Set loader.workers=0."
        yield _Suspect("loader", {"workers": 0, "depth": None}, cause)
    if workers > 1:
        cause = (
            f"The model or the loss depends on the whole batch, but each of the {workers} workers sees only a share. "
            "Use strategy=single."
        )
        yield _Suspect("strategy", {"workers": 1}, cause)

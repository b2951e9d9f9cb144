"""Gives the result of one process to a model that changes itself in `forward`, though each rank sees only a share.

After each backward pass the ranks look at what the model changed.

- Nothing, which is usual: the step goes on.
- The same on every rank, as a step counter or a weight decay does: the step goes on. The first time, rank 0
  makes sure that the whole batch would have changed it alike.
- Anything else: rank 0 undoes its share and takes the whole batch, and the others copy what that changed.

A model that needs the last way again and again is left to rank 0 alone.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from exptrain.training.state.watch import Change, StateWatch
from exptrain.world.base import World

_PATIENCE = 2.5
"""Rank 0 goes on alone at this many repeated steps, of which each ordinary step forgives a quarter."""
_OR_INEXACT = "depends on the batch. strategy.exact=false would keep all workers busy, but change the result"


class Report(NamedTuple):
    """What one pass changed. It is small enough to go to every rank."""

    digests: dict[str, Any]
    unsendable: set[str]
    attributes: set[str]
    """Those that are a plain attribute of an object, which may be mere scratch."""
    with_graph: set[str]
    shapes: dict[str, tuple[tuple[int, ...], ...]]
    carried: set[str]
    is_busy: bool


class Verdict(NamedTuple):
    repeated: bool = False
    """Whether rank 0's gradients are now those of the whole batch."""
    alone: str | None = None
    """Why rank 0 must go on alone."""


class SideEffects:
    """All ranks call each method together, and come to the same verdict."""

    def __init__(self, watch: StateWatch, world: World, note: Callable[[str], None]) -> None:
        self._watch, self._world, self._note = watch, world, note
        watch.guesses_scratch = False  # Hidden state may keep its graph too, until the next batch detaches it.
        self.trusted: set[str] = set()
        """What changes alike whatever the samples are."""
        self._repeats = 0.0
        self._scratch_is_exact = False

    def state_dict(self) -> dict[str, Any]:
        return {"trusted": sorted(self.trusted), "repeats": self._repeats, "scratch": list(self._watch.scratch_names)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.trusted, self._repeats = set(state["trusted"]), state["repeats"]
        for name in state["scratch"]:
            self._watch.treat_as_scratch(name)

    def saw_none(self, steps: int = 1) -> None:
        self._repeats, self._scratch_is_exact = max(self._repeats - 0.25 * steps, 0.0), False

    def reconcile(self, repeat: Callable[[], None], *, is_busy: bool, obstacle: str | None) -> Verdict:
        """`repeat` undoes this rank's share and, on rank 0, takes the whole batch. An `obstacle` forces that."""
        world = self._world
        reports = world.all_gather(self._report(is_busy=is_busy))
        shares = [report for report in reports if report.is_busy or report.digests]
        names = {name for report in shares for name in report.digests}
        carried = sorted(name for report in reports for name in report.carried)
        are_alike = names <= self.trusted and all(report.digests == shares[0].digests for report in shares)
        stale = set() if len(shares) == world.size else names  # On the ranks that had no sample.
        is_simple = are_alike and not obstacle and not carried and (reports[0].is_busy or not names)
        if is_simple and not self._copy(stale, reports[0].unsendable):
            self.saw_none()
            return Verdict()

        attributes = {name for report in shares for name in report.attributes}
        places = {name: place for name in attributes if (place := self._watch.attribute(name))}
        with self._watch.scratch.on_trial(places) as used:
            repeat()
        whole, used = world.broadcast((self._report(is_busy=True), used))
        if carried:
            return Verdict(True, self._tell_of_carrying(carried[0]))
        names |= whole.digests.keys()
        unlike = {name for name in names if any(r.digests.get(name) != whole.digests.get(name) for r in shares)}
        # A single share is the whole batch, so that the two agree shows nothing.
        self.trusted = (self.trusted | names if len(shares) > 1 else self.trusted) - unlike
        # A weight that is computed anew for each call, as by pruning, would be costly to compare at every step.
        scratch = (unlike | whole.with_graph) & attributes - used
        for name in scratch:
            self._watch.treat_as_scratch(name)
        unlike -= scratch
        self._repeats, self._scratch_is_exact = self._repeats + bool(obstacle or unlike), True
        resized = [name for name in unlike if len({r.shapes[name] for r in (*shares, whole) if name in r.shapes}) > 1]
        if resized or self._repeats > _PATIENCE:
            return Verdict(True, obstacle or f"what the model writes to {min(resized or unlike)} {_OR_INEXACT}")
        stale = unlike if len(shares) == world.size else names - scratch
        return Verdict(True, self._copy(stale, {name for report in (*shares, whole) for name in report.unsendable}))

    def copy_from_rank_0(self) -> str | None:
        """For what only rank 0 has done. Returns why it must go on alone, if it must."""
        report = self._world.broadcast(self._report(is_busy=True))
        if report.carried:
            return self._tell_of_carrying(min(report.carried))
        return self._copy(set(report.digests), report.unsendable)

    @torch.no_grad()
    def average(self, model: nn.Module, share: float) -> None:
        """`strategy.exact=false`: buffers are averaged by samples, and weights over the ranks that changed them."""
        watch, world = self._watch, self._world
        watch.guesses_scratch = True
        model_tensors = watch.tensors.named.keys() & model.state_dict().keys()
        tensors = {n: c.value for n, c in watch.changes().items() if isinstance(c.value, torch.Tensor)}
        shapes = world.all_gather(
            {n: (t.shape, t.is_floating_point()) for n, t in tensors.items() if n in model_tensors}
        )
        for name, (shape, is_float) in sorted({n: form for some in shapes for n, form in some.items()}.items()):
            tensor, before = watch.objects.places[name].get(), watch.tensors.before(name)
            if not is_float or shape != before.shape or not before.isfinite().all():
                self._note(f"With strategy.exact=false, {name} takes the value that rank 0 gives it.")
                self._copy({name}, set())
                continue
            counts = (tensor != before).to(tensor.dtype) if tensor.requires_grad else torch.full_like(tensor, share)
            changes, counts = totals = torch.stack([(tensor - before) * counts, counts]).contiguous()
            world.sum(totals)
            if changes.any():
                self._note(f"With strategy.exact=false, what the ranks write to {name} is averaged.")
            value = before + torch.where(counts != 0, changes / counts, 0)
            if tensor is not watch.tensors.named[name]:
                tensor.copy_(value)
            elif not torch.equal(tensor, value):
                watch.tensors.write(name, value)

    def _tell_of_carrying(self, name: str) -> str:
        if not self._scratch_is_exact:
            self._note(
                f"The model has read {name} as one worker's share of a batch left it, unlike one process. "
                "Keep it in a buffer, or use strategy=single."
            )
        return f"the model carries {name} from batch to batch"

    def _copy(self, names: set[str], unsendable: set[str]) -> str | None:
        """Gives the other ranks rank 0's values. Returns why it must go on alone, if that cannot be done."""
        if blocked := names & unsendable:
            return f"{min(blocked)} has changed on only some ranks, and cannot be copied to the others"
        if not names:
            return None
        packed = self._world.broadcast(b"" if self._world.rank else self._watch.packed(names))
        if self._world.any(bool(self._world.rank) and not self._watch.unpack(packed)):
            return f"{min(names)} has changed on only some ranks, and cannot be copied to the others"
        return None

    def _report(self, *, is_busy: bool) -> Report:
        watch = self._watch
        changes: Mapping[str, Change] = watch.changes()
        return Report(
            {name: change.digest() for name, change in changes.items()},
            {name for name, change in changes.items() if not change.can_be_sent},
            {n for n, change in changes.items() if not change.in_place and watch.objects.places[n].owner is not None},
            {name for name, change in changes.items() if change.has_graph},
            {name: change.shapes for name, change in changes.items() if change.shapes},
            set(watch.scratch.carried),
            is_busy,
        )

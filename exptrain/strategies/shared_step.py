"""The step of `ddp_cpu` on several ranks, with what it takes to give the result of one process."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from exptrain import seeds
from exptrain.strategies.all_reduce import AllReduce
from exptrain.strategies.rank_step import RankStep
from exptrain.strategies.side_effects import SideEffects, Verdict
from exptrain.strategies.statistics import StatisticsAverage
from exptrain.training import sync_batch_norm
from exptrain.training.evaluation import evaluate
from exptrain.training.feed import Batch
from exptrain.training.optim.optimization import Optimization
from exptrain.training.speedups.sliced import SlicedUpdate
from exptrain.training.speedups.write_trap import WriteTrap
from exptrain.training.state.watch import StateWatch
from exptrain.training.step import Phase
from exptrain.training.sync_batch_norm import SyncBatchNorm
from exptrain.training.torch_internals import global_hooks, has_gradient_hooks
from exptrain.training.whole_batch import WholeBatchGradients
from exptrain.training.worker import Worker

_UNSYNCHRONISED = (
    "BatchNorm cannot be synchronised where the shares take different paths, in a subclass with its own arithmetic, "
    "or for the gradient of a gradient"
)

_FAILED = "the model changes itself, and fails on a share of a batch"


class SharedStep(RankStep):
    """Starts on the fastest path that applies, and changes to a safer one when the model gives it cause.

    The paths are: each rank updates a slice of shared weights; each updates a whole model; rank 0 trains alone.
    """

    def __init__(
        self,
        worker: Worker,
        optimizations: Mapping[str, Optimization],
        watch: StateWatch,
        sliced: SlicedUpdate | None,
        *,
        exact: bool,
        synchronises_batch_norm: bool,
    ) -> None:
        super().__init__(worker, optimizations)
        model, world = worker.job.model, worker.world
        self._world, self._watch, self._sliced, self._exact = world, watch, sliced, exact
        self._side_effects = SideEffects(watch, world, worker.note)
        self._parameters = dict(model.named_parameters())
        self._all_reduce = AllReduce(list(self._parameters.values()), world)
        self._evaluates_alone = self._left_slices = self._has_stepped = False

        compiled = bool(worker.job.compiling.backend)
        self._norms = SyncBatchNorm(model, world, compiled=compiled) if synchronises_batch_norm else None
        self._statistics = StatisticsAverage(model, sync_batch_norm.statistics(model), worker.note)
        if isinstance(worker.gradients, WholeBatchGradients):
            wait = self._norms.wait_for_others if self._norms else lambda: None
            self.phases[0].gradients = dataclasses.replace(worker.gradients, world=world, before_gathering=wait)
        self._own_traps: list[WriteTrap] = []
        self._hooks_so_far, self._global_hooks = -1, global_hooks()
        self._has_users_scheduler = not all(one.schedule.is_stock for one in optimizations.values())
        self._frozen = list(worker.job.frozen().values())
        if not sliced:
            self._keep_whole_model()

    def merged_gradients(self, phase: Phase, batches: Iterable[Batch], whole: int, step: int, stream: int) -> float:
        if self.is_alone:
            return self._whole_batch_on_rank_0(phase, list(batches), whole, step)
        meter, norms, world = self.worker.meter, self._norms, self._world
        if self._has_users_scheduler and self._watch.has_changed():
            self._watch.accept()  # Each rank has run it alike, and a repeated pass must not undo what it did.
        self._watch.mark()
        before, busy = copy.copy(meter), self.worker.job.batching.parts(whole, world.size)
        with norms.synchronised(is_idle=world.rank >= busy) if norms else contextlib.nullcontext():
            try:
                weight, failure = self.own_gradients(phase, batches, whole, step, stream), None
            except Exception:
                if not self._exact or not self._watch.has_changed():
                    raise
                weight, failure = 0.0, _FAILED  # If the whole batch fails too, rank 0 reports that.
        share = (meter.samples - before.samples) / whole
        if not self._has_stepped:
            self._tell_of_random_layers()
        if (total := self._merge(weight, unless=bool(failure) or self._is_unusual())) is not None:
            self._side_effects.saw_none()
            self._merge_statistics(share, are_alike=busy == world.size)
            return total

        def repeat() -> None:
            nonlocal weight, share
            meter.forget_samples_since(before)
            self.worker.job.model.zero_grad()
            if self.worker.leads:  # The others keep their changes, and are sent only those that turn out otherwise.
                self._watch.rewind()
                self._statistics.rewind()
            weight, share = self._whole_batch_on_rank_0(phase, [], whole, step), float(self.worker.leads)

        verdict = self._settle(repeat, share, failure)
        self._merge_statistics(share, are_alike=busy == world.size and not verdict.repeated)
        if verdict.alone:
            self.go_alone(verdict.alone)
            return weight
        self._accept_changes()
        return self._merge(weight) or 0.0

    def take_several(self, order: Tensor, epoch: int, index: int, step: int) -> int:
        if not self._has_stepped or not self._sliced:
            return 0
        if taken := super().take_several(order, epoch, index, step):
            self._side_effects.saw_none(taken)
        return taken

    def update(self, phase: Phase, factor: float, step: int) -> None:
        if self._sliced:
            self._sliced.step(factor)
        elif self.worker.leads or not self.is_alone:
            with self._watch.tensors.open(self._own_traps):
                super().update(phase, factor, step)

    def start(self) -> None:
        self._accept_changes()

    def evaluate(self, part: str) -> dict[str, float] | None:
        """A model that changes itself as it is evaluated sees all the batches, in order, on rank 0."""
        watch = self._watch
        if self.is_alone:
            return evaluate(self.worker, part, ranks=1)
        watch.mark()
        if not self._evaluates_alone:
            metrics = evaluate(self.worker, part)
            if self._world.any(bool(watch.changes() or watch.scratch.carried or self._statistics.has_changed())):
                self._evaluates_alone = True
                watch.rewind()
                self._statistics.rewind()
        if self._evaluates_alone:
            watch.mark()
            metrics = evaluate(self.worker, part, ranks=1)
            self._statistics.average(self._world, float(self.worker.leads))
            if (reason := self._side_effects.copy_from_rank_0()) and self._exact:
                self.go_alone(reason)
        self._accept_changes()
        return metrics

    @contextlib.contextmanager
    def changing_weights(self) -> Iterator[None]:
        self._world.barrier()
        with self._watch.tensors.open(self._watch.tensors.traps):
            yield
        self._accept_changes()

    def on_rank_0(self, work: Callable[[], None]) -> None:
        if not self.is_alone:
            self._watch.mark()
        super().on_rank_0(work)

    def copy_model_from_rank_0(self) -> None:
        for name in sorted(self._watch.scratch.carried)[:1]:
            self.worker.note(f"A hook reads {name}, which holds only what rank 0's last samples left there.")
        self._watch.scratch.mark()
        self._statistics.average(self._world, float(self.worker.leads))
        if reason := self._side_effects.copy_from_rank_0():
            self.go_alone(reason)
        elif self._world.any(global_hooks() != self._global_hooks):
            self.go_alone("a hook has changed the hooks for all modules, which other processes cannot be sent")
        self._accept_changes()

    def go_alone(self, reason: str | None) -> None:
        self._leave_slices(takes_state=self.worker.leads)
        self._watch.tensors.release(self._watch.tensors.named if self.worker.leads else ())
        self.is_alone, self.seeds_update, self._own_traps = True, False, []
        self.worker.give_cores_to_rank_0()
        if reason:
            self.worker.note(f"To give the result of one process, rank 0 trains alone, on all the cores: {reason}.")

    def state_dict(self) -> dict[str, Any]:
        paths = {"alone": self.is_alone, "evaluates_alone": self._evaluates_alone, "left_slices": self._left_slices}
        optimizers = {"optimizer": self._sliced.state()} if self._sliced else super().state_dict()
        return optimizers | {"paths": paths, "side_effects": self._side_effects.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        names = state.get("optimizer", {}).get("names", ())
        paths = state.get("paths", {})
        if paths.get("alone"):
            self.go_alone(None)
        elif not self.is_alone and (paths.get("left_slices") or self.optimization.frozen.keys() & names):
            self._keep_whole_model()
        self._evaluates_alone = paths.get("evaluates_alone", False)
        if "side_effects" in state:
            self._side_effects.load_state_dict(state["side_effects"])
        if self._sliced:
            self._sliced.load(state["optimizer"])
        elif self.worker.leads or not self.is_alone:
            super().load_state_dict(state)

    def _merge(self, weight: float, *, unless: bool = False) -> float | None:
        return (self._sliced or self._all_reduce).merge(weight, veto=unless)

    def _is_unusual(self) -> bool:
        return (
            self._watch.has_changed()
            or self._has_gradient_hooks()
            or bool(self._norms and self._norms.has_failed)
            or bool(self._sliced and not self._sliced.applies())
        )

    def _has_gradient_hooks(self) -> bool:
        """It looks only when a hook has been registered anywhere since it last found none."""
        if self._hooks_so_far != RemovableHandle.next_id and has_gradient_hooks(self._parameters.values()):
            return True
        self._hooks_so_far = RemovableHandle.next_id
        return False

    def _settle(self, repeat: Callable[[], None], share: float, failure: str | None) -> Verdict:
        hook = next(filter(None, self._world.all_gather(hook_in_the_way(self._parameters))), None)
        obstacle = _UNSYNCHRONISED if self._norms and self._norms.has_failed else None
        obstacle = _FAILED if self._world.any(bool(failure)) else obstacle
        if self._exact:
            verdict = self._side_effects.reconcile(repeat, is_busy=share > 0, obstacle=hook or obstacle)
            return verdict._replace(alone=hook or verdict.alone)
        if hook:
            self.worker.note(f"With strategy.exact=false each rank calls hooks on its own share, though {hook}.")
        if obstacle:
            repeat()
        self._side_effects.average(self.worker.job.model, float(self.worker.leads) if obstacle else share)
        return Verdict(repeated=bool(obstacle))

    def _whole_batch_on_rank_0(self, phase: Phase, at_hand: list[Batch], whole: int, step: int) -> float:
        if not self.worker.leads:
            return 0.0
        batch = at_hand[0] if len(at_hand) == 1 and at_hand[0].rows.numel() == whole else self.read_whole_batch()
        is_gathering = isinstance(phase.gradients, WholeBatchGradients)
        alone = dataclasses.replace(phase, gradients=self.worker.gradients) if is_gathering else phase
        return self.own_gradients(alone, [batch], whole, step, 0)

    def _merge_statistics(self, share: float, *, are_alike: bool) -> None:
        """BatchNorm's. Where it is synchronised, they are alike on all ranks that had samples."""
        if self._norms and are_alike:
            self._statistics.restart()
        else:
            self._statistics.average(self._world, float(self.worker.leads) if self._norms else share)

    def _accept_changes(self) -> None:
        if self.is_alone:
            return
        self._watch.accept()
        self._statistics.restart()
        is_unfrozen = any(tensor.requires_grad for tensor in self._frozen)
        if self._world.any(is_unfrozen or bool(self._sliced and not self._sliced.applies())):
            self._keep_whole_model()

    def _keep_whole_model(self) -> None:
        self._leave_slices(takes_state=True)
        self._frozen = [tensor for tensor in self._frozen if not tensor.requires_grad]
        frozen, tensors = set(self._frozen), self._watch.tensors
        names = tensors.names_of(tensor for tensor in self._parameters.values() if tensor not in frozen)
        tensors.release(names)
        # With a closure the optimizer writes between the passes, where a trap could not tell it from the model.
        self._own_traps = [] if self._closures else tensors.trap(names)
        tensors.accept()
        self.seeds_update = True

    def _leave_slices(self, *, takes_state: bool) -> None:
        if self._sliced:
            self._sliced.leave(takes_state=takes_state)
            self._sliced, self._left_slices = None, True

    def _tell_of_random_layers(self) -> None:
        self._has_stepped = True
        if self.worker.leads and self.worker.job.settings.loader.collate and seeds.has_drawn():
            self.worker.note(
                "The model draws random numbers, as dropout does, and draws others on another number of workers. "
                "With strategy.shares=N, any number of workers up to N gives the same bits."
            )


def hook_in_the_way(parameters: Mapping[str, Tensor]) -> str | None:
    hooked = next((name for name, tensor in parameters.items() if has_gradient_hooks([tensor])), None)
    return hooked and f"the hook on the gradient of {hooked} needs the whole batch's gradient"

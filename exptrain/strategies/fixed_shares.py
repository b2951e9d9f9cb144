"""`strategy.shares`: each batch is cut into the same shares, and summed in the same order, on any number of ranks."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from exptrain.errors import ConfigError, TrainingError
from exptrain.strategies.rank_step import RankStep
from exptrain.strategies.side_effects import SideEffects
from exptrain.system.process import isolated
from exptrain.training import sync_batch_norm
from exptrain.training.evaluation import evaluate
from exptrain.training.feed import Batch
from exptrain.training.job import Job
from exptrain.training.optim.optimization import Optimization
from exptrain.training.prepare.trial import first_batch
from exptrain.training.state.tensors import assign
from exptrain.training.state.watch import StateWatch
from exptrain.training.step import Phase
from exptrain.training.worker import Worker
from exptrain.world.base import World, share
from exptrain.world.flat import FlatLayout
from exptrain.world.memory import shared_zeros

_MOST_NOTES = 3


class OrderedSum:
    """Sums tensors of one type over the shares, first to last. Made before the fork."""

    def __init__(self, like: Sequence[Tensor], dtype: torch.dtype, shares: int, world: World) -> None:
        self._layout, self._world, self._shares = FlatLayout(like), world, shares
        self._is_shared = world.transport in ("none", "shm")
        # Only the pages that are written take up memory.
        self._rows = shared_zeros(shares + 1, self._layout.size, dtype=dtype) if self._is_shared else None
        self._own: dict[int, tuple[Tensor, list[Tensor]]] = {}
        self._total = torch.empty(self._layout.size, dtype=dtype)
        self._ends = [*self._layout.starts[1:], self._layout.size]

    def places(self, number: int) -> list[Tensor]:
        """Where one of this rank's shares puts its tensors."""
        if number not in self._own:
            row = self._rows[number] if self._rows is not None else torch.zeros_like(self._total)
            self._own[number] = row, self._layout.views(row)
        return self._own[number][1]

    def total(self, count: int) -> list[Tensor]:
        """The sums of the first `count` tensors. All ranks have put theirs, and have met since."""
        world, size = self._world, self._ends[count - 1] if count else 0
        total = self._total[:size].zero_()
        if self._rows is not None:
            mine = share(size, world.rank, world.size)
            for row in self._rows[:-1, mine]:
                total[mine] += row
            self._rows[-1, mine] = total[mine]
            world.barrier()
            total.copy_(self._rows[-1, :size])
        for number in range(self._shares if self._rows is None else 0):
            row = self._own[number][0][:size].clone() if number in self._own else torch.zeros_like(total)
            world.sum(row)  # All other ranks add zeros, which changes no bit.
            total += row
        return self._layout.views(self._total)[:count]


class FixedShares:
    """What the ranks share. Tensors that the model changes start each share from one value, and are averaged."""

    def __init__(self, job: Job, shares: int, world: World) -> None:
        if job.traits.closures:
            raise ConfigError("strategy.shares does not work with an optimizer that needs a closure. Leave it out.")
        if job.traits.sparse_gradients or job.settings.task.whole_batch:
            what = "sparse gradients" if job.traits.sparse_gradients else "task.whole_batch"
            raise ConfigError(f"strategy.shares does not work with {what}. Leave it out.")
        self.count, statistics = shares, sync_batch_norm.statistics(job.model)
        changed, self.evaluation_changes_model = isolated(lambda: _side_effects(job))
        tensors = dict(job.model.named_buffers()) | dict(job.model.named_parameters())
        self.changing = {name: tensors[name] for name in (*statistics, *changed)}
        self.notes = [
            f"The model changes {name}. Under strategy.shares each share starts from the same value, and "
            + (
                "their results are averaged."
                if tensors[name].is_floating_point()
                else "the first one's result is kept."
            )
            for name in changed[:_MOST_NOTES]
        ]
        self.parameters = [*job.trainable().values(), *job.frozen().values()]
        if len({tensor.dtype for tensor in self.parameters if tensor.is_floating_point()}) > 1:
            raise ConfigError("strategy.shares needs all weights to be of one type. Leave it out.")
        self.gradients = OrderedSum(self.parameters, self.parameters[0].dtype, shares, world)
        self.changes = OrderedSum(list(self.changing.values()), torch.float64, shares, world) if self.changing else None


class FixedSharesStep(RankStep):
    def __init__(self, worker: Worker, optimizations: Mapping[str, Optimization], shares: FixedShares) -> None:
        super().__init__(worker, optimizations)
        self._shares, self.seeds_update = shares, True
        self.numbers = range(worker.world.rank, shares.count, worker.world.size)
        """The shares that this rank takes."""
        self._watch = StateWatch(
            worker.job.code_roots(), list(shares.changing.values()), traps=worker.job.settings.trainer.speedups
        )
        self._watch.tensors.trap(list(self._watch.tensors.named))
        self._were_used: set[int] = set()

    def start(self) -> None:
        self._watch.accept()

    @contextlib.contextmanager
    def changing_weights(self) -> Iterator[None]:
        with self._watch.tensors.open(self._watch.tensors.traps):
            yield

    def on_rank_0(self, work: Callable[[], None]) -> None:
        self._watch.mark()
        super().on_rank_0(work)
        self._watch.accept()

    def copy_model_from_rank_0(self) -> None:
        world = self.worker.world
        self._watch.scratch.mark()
        if reason := SideEffects(self._watch, world, self.worker.note).copy_from_rank_0():
            raise TrainingError(f"after a hook, {reason}. Leave out strategy.shares")
        for tensor in self._shares.changing.values():
            tensor.data.copy_(torch.from_numpy(world.broadcast(tensor.detach().numpy())))

    def evaluate(self, part: str) -> dict[str, float] | None:
        metrics = evaluate(self.worker, part, on_each_rank=self._shares.evaluation_changes_model)
        if self._shares.evaluation_changes_model:
            self._watch.accept()
        return metrics

    def merged_gradients(self, phase: Phase, batches: Iterable[Batch], whole: int, step: int, stream: int) -> float:
        shares, tensors = self._shares, list(self._shares.changing.values())
        starts = [tensor.detach().clone() for tensor in tensors]
        census = torch.zeros(shares.count, 1 + len(shares.parameters), dtype=torch.float64)
        for number, batch in zip(self.numbers, batches, strict=True):
            self._watch.mark()
            weight = self.own_gradients(phase, [batch], whole, step, number)
            self._refuse_other_changes(step)
            census[number] = torch.tensor([weight, *self._put_gradients(number)], dtype=torch.float64)
            for place, tensor, start in zip(
                shares.changes.places(number) if shares.changes else (), tensors, starts, strict=True
            ):
                part = batch.rows.numel() / whole if tensor.is_floating_point() else number == 0
                place.copy_((tensor.detach().double() - _finite(start)) * part if part else torch.zeros(()))
                assign(tensor, start)
        self.worker.world.sum(census)
        used = census[:, 1:].sum(0).nonzero().flatten().tolist()
        totals = shares.gradients.total(max(used, default=-1) + 1)
        for index in used:
            shares.parameters[index].grad = totals[index]
        for tensor, start, change in zip(
            tensors, starts, shares.changes.total(len(tensors)) if shares.changes else (), strict=True
        ):
            tensor.data.copy_(_finite(start) + change)
        return sum(census[:, 0].tolist())  # type: ignore[no-any-return]

    def update(self, phase: Phase, factor: float, step: int) -> None:
        with self._watch.tensors.open(self._watch.tensors.traps):
            super().update(phase, factor, step)

    def _put_gradients(self, number: int) -> list[bool]:
        parameters = self._shares.parameters
        used = [tensor.grad is not None for tensor in parameters]
        for index, (place, tensor) in enumerate(zip(self._shares.gradients.places(number), parameters, strict=True)):
            if tensor.grad is not None:
                place.copy_(tensor.grad)
                self._were_used.add(index)
            elif index in self._were_used:
                place.zero_()
            tensor.grad = None
        return used

    def _refuse_other_changes(self, step: int) -> None:
        if self._watch.has_changed():
            watch = self._watch  # A layer may be unfrozen, which every rank that has a share then does alike.
            written = (
                n
                for n, c in watch.changes().items()
                if not c.in_place or not torch.equal(c.value, watch.tensors.before(n))
            )
            if names := sorted([*written, *watch.scratch.carried]):
                raise TrainingError(f"at step {step + 1}, {_refusal(names[0])}")
            self._watch.accept()


def _side_effects(job: Job) -> tuple[list[str], bool]:
    """The parameters and buffers that training changes in place, and whether evaluation changes any."""
    model, found = job.model.train(), []
    watch = StateWatch(job.code_roots(), list(sync_batch_norm.statistics(model).values()), traps=False)
    names = dict(model.named_buffers()).keys() | dict(model.named_parameters()).keys()
    for training in (True, False):
        watch.mark()
        shapes = {name: tensor.shape for name, tensor in watch.tensors.named.items()}
        with job.autocast():
            job.task.loss(model.train(training), *first_batch(job, "train"))
        model.train()
        found.append(changes := watch.changes())
        for name, change in changes.items():
            if not change.in_place or name not in names or change.value.shape != shapes[name]:
                raise ConfigError(f"In a trial step, {_refusal(name)}.")
        watch.accept()
    return sorted(found[0].keys() | found[1].keys()), bool(found[1])


def _refusal(name: str) -> str:
    return (
        f"the model changes {name} as it runs. With strategy.shares that would depend on how many shares each worker "
        "takes. Keep such state in a buffer that is updated in place from the first step on, "
        "or leave out strategy.shares"
    )


def _finite(tensor: Tensor) -> Tensor:
    return tensor.double().nan_to_num(0, 0, 0)

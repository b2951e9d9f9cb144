"""The objects that the settings describe, built once before the workers are forked."""

import contextlib
import dataclasses
import enum
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from exptrain import seeds
from exptrain.config import targets
from exptrain.config.settings import Settings
from exptrain.config.targets import FROM_DATA
from exptrain.data.base import Data, Fitted
from exptrain.data.loading.batches import BatchReader
from exptrain.data.split import Splitter
from exptrain.errors import ConfigError
from exptrain.tasks.base import Task
from exptrain.tasks.choose import build_task
from exptrain.tasks.own_metrics import OwnMetrics
from exptrain.tasks.phases import Phases
from exptrain.training.batching import Batching
from exptrain.training.device import Device, choose_device, refuse_unless_on_cpu
from exptrain.training.eval_samples import with_eval_samples
from exptrain.training.feed import Feed
from exptrain.training.names import picked
from exptrain.training.optim.closures import Closure
from exptrain.training.optim.optimization import Optimization
from exptrain.training.optim.param_groups import OptimizerFactory
from exptrain.training.optim.schedule import ScheduleFactory
from exptrain.training.prepare.fine_tuning import freeze
from exptrain.training.reading import as_it_began, model_sizes, read_data
from exptrain.training.sampling import Sampler, build_sampler
from exptrain.training.speedups.autobatch.batcher import allow_deep_samples
from exptrain.training.speedups.autobatch.side_effects import SideEffects
from exptrain.world.base import World


class Coupling(enum.Enum):
    """Whether the samples of a batch affect each other's gradients, BatchNorm aside."""

    NONE = enum.auto()
    IN_THE_MODEL = enum.auto()
    IN_THE_LOSS = enum.auto()
    UNKNOWN = enum.auto()
    """It was not tried, or the model draws random numbers even with its dropout off."""


@dataclass(frozen=True)
class Traits:
    """What a trial step showed about the model."""

    sparse_gradients: bool = False
    changes_own_weights: bool = False
    overlapping_weights: bool = False
    """Whether two parameters are views of the same memory, which ties them."""
    moving: tuple[str, ...] = ()
    """The frozen parameters that the model updates itself, as an EMA teacher's. They are merged like buffers."""
    least_share: int = 1
    """The fewest samples that a rank's share of a batch may have: 2 with BatchNorm."""
    least_batch: int = 1
    """2 where BatchNorm would see a single value, which PyTorch refuses."""
    sample_bytes: int = 0
    """What one sample's activations take until the backward pass."""
    optimizer_bytes: int = 0
    update_bytes: int = 0
    """What the optimizer's step takes for a moment."""
    model_bytes: int = 0
    """Of the whole state dict, with frozen weights and buffers."""
    mode: str = "min"
    """Whether the best value of the monitored metric is its minimum or its maximum."""
    channels_last: bool = False
    closures: dict[str, Closure] = field(default_factory=dict)
    """The phases whose optimizer needs a closure. Without `task.phases`, the one phase is called ""."""
    coupling: Coupling = Coupling.UNKNOWN
    side_effects: dict[bool, SideEffects] = field(default_factory=dict)
    """Under `loader.autobatch`, by the model's `training` flag."""

    @property
    def can_share_weights(self) -> bool:
        return not self.changes_own_weights and not self.overlapping_weights


@dataclass(frozen=True)
class Compiling:
    """What `trainer.compile` has come to. At most one of the two is set."""

    backend: str | None = None
    """That of `torch.compile(model)`."""
    batch_sizes: tuple[int, ...] = ()
    """The whole step is compiled for batches of these sizes."""


@dataclass(frozen=True)
class Job:
    settings: Settings
    data: Data
    split: str
    model: nn.Module
    sizes: dict[str, Any]
    """The values that the model's `from_data` arguments got."""
    task: Task
    readers: dict[str, BatchReader]
    traits: Traits = Traits()
    notes: list[str] = field(default_factory=list)
    """What the user should know about how the data and the model were prepared."""
    device: Device = field(default_factory=Device)
    own_metrics: OwnMetrics = field(default_factory=lambda: OwnMetrics({}))
    sampler: Sampler = field(default_factory=Sampler)
    whole_data: Data = field(kw_only=True)
    """`data` before `trainer.eval_samples` has cut it."""
    hooks: dict[str, list[Callable[..., Any]]] = field(default_factory=dict)
    others: frozenset[Tensor] = frozenset()
    """In the job of one phase: the parameters that it does not train."""
    compiling: Compiling = Compiling()

    def take_device(self, local_rank: int) -> None:
        """After the fork and before the optimizer is built: moves to this rank's GPU, if the run uses GPUs."""
        if self.device.gpus:
            self.device.take_gpu(local_rank)
            self.model.to(self.device.current)
            self.task.move_to(self.device.current)

    def with_settings(self, settings: Settings) -> "Job":
        return dataclasses.replace(self, settings=settings)

    def of_phase(self, name: str) -> "Job":
        """The job with that phase's loss, parameters, optimizer and scheduler. The name "" gives the job itself."""
        if not name:
            return self
        assert isinstance(self.task, Phases) and self.settings.task.phases
        phase, settings = self.settings.task.phases[name], self.settings
        weights = dict(self.model.named_parameters(remove_duplicate=False))
        own = {weights[one] for one in picked(weights, phase.params, f"task.phases.{name}.params")}
        optimizer = phase.optimizer or {}
        optimizer = optimizer if "_target_" in optimizer else settings.optimizer | optimizer
        scheduler = phase.scheduler or settings.scheduler
        if "_target_" not in scheduler.spec:
            scheduler = settings.scheduler.model_copy(update=scheduler.model_dump(exclude_unset=True))
        settings = settings.model_copy(update={"optimizer": optimizer, "scheduler": scheduler})
        others = frozenset(weights.values()) - own
        return dataclasses.replace(self, settings=settings, task=self.task.tasks[name], others=others)

    @property
    def phase_names(self) -> list[str]:
        return list(self.settings.task.phases or [""])

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: tensor for name, tensor in self._parameters() if tensor.requires_grad}

    def frozen(self) -> dict[str, nn.Parameter]:
        return {name: tensor for name, tensor in self._parameters() if not tensor.requires_grad}

    def _parameters(self) -> list[tuple[str, nn.Parameter]]:
        return [(name, tensor) for name, tensor in self.model.named_parameters() if tensor not in self.others]

    def code_roots(self) -> dict[str, Any]:
        """The user's code that a step runs, by the names under which its state is reported."""
        return {"": self.model, "task.step" if self.settings.task.has_own_step else "task.loss": self.task.criterion}

    @property
    def weight_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.trainable().values())

    @property
    def batch_bytes(self) -> int:
        """Half as much again as autograd keeps: the backward pass has temporaries, and the allocator leaves gaps."""
        trainer = self.settings.trainer
        kept = self.traits.sample_bytes * min(trainer.batch_size, len(self.data.train)) // trainer.accumulate
        return kept + kept // 2

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        is_mixed = self.settings.trainer.precision == "bf16"
        return torch.autocast(self.device.type, torch.bfloat16) if is_mixed else contextlib.nullcontext()

    def batch_size_of(self, part: str) -> int:
        return (part != "train" and self.data.evaluation_batch_size) or self.settings.trainer.batch_size

    @functools.cached_property
    def batching(self) -> Batching:
        return Batching(self.settings.trainer.batch_size, self.traits.least_batch, self.traits.least_share)

    def count_batches(self, samples: int) -> int:
        return self.batching.count(samples)

    def batch_rows(self, order: Tensor, index: int) -> Tensor:
        return self.batching.rows(order, index)

    def feed(self, world: World) -> Feed:
        return Feed(self.settings, self.data.train, self.readers, self.batching, self.device, world, self.sampler)

    def optimizer_factory(self) -> OptimizerFactory:
        spec, trainer = self.settings.optimizer, self.settings.trainer
        # A group may name weights that a hook unfreezes later.
        names = [name for name, t in self.model.named_parameters() if t.requires_grad or any(self.hooks.values())]
        fuse = not self.traits.sparse_gradients and not self.traits.changes_own_weights
        return OptimizerFactory(spec, names, trainer.clip_grad_norm, speedups=trainer.speedups, may_fuse=fuse)

    def schedule_factory(self, steps_per_epoch: int) -> ScheduleFactory:
        return ScheduleFactory(self.settings.scheduler, self.settings.trainer, steps_per_epoch, self.traits.mode)

    def optimization(self, steps_per_epoch: int, tensors: Mapping[str, Tensor] | None = None) -> Optimization:
        """Of the parameters that train, or of `tensors` that stand for some of them."""
        factories = self.optimizer_factory(), self.schedule_factory(steps_per_epoch)
        return Optimization(tensors or self.trainable(), self.frozen(), *factories)


def build_job(
    settings: Settings, given: dict[str, Any], fitted: Fitted | None = None, began_with: dict[str, Any] | None = None
) -> Job:
    """`given` holds the model or the data where they are not to be built.

    With `fitted`, the job is one to evaluate. `began_with` is the saved preprocessing of a run that resumes.
    """
    targets.take_from_python(given)
    if settings.loader.autobatch:
        allow_deep_samples()
    dtype = dtype_of(settings)
    device = Device() if fitted else choose_device(settings)
    splitter = Splitter(settings.split, needs_training_part=fitted is None)
    whole_data = read_data(settings, splitter, given, fitted or as_it_began(settings, began_with), dtype)
    data = with_eval_samples(whole_data, settings.trainer.eval_samples)
    collate, own = settings.loader.collate, settings.loader.collate_fn
    collate_fn = targets.callable_of(own, "loader.collate_fn") if own else None
    readers = {
        name: BatchReader(part.dataset, name, settings.seed, dtype, collate=collate, collate_fn=collate_fn)
        for name, part in data.parts()
    }
    for reader in readers.values():
        reader.masks_by_row = not settings.task.has_own_step  # Such a step gets the collator's own batch.
    task = build_task(settings, data, dtype)
    wanted = [name for name, value in settings.model.items() if value == FROM_DATA and "model" not in given]
    sizes = model_sizes(data, wanted) if wanted else {}
    model = given["model"] if "model" in given else build_model(settings, sizes)
    if isinstance(model, nn.Module):
        refuse_unless_on_cpu(model)
    model = in_precision(model, settings)
    _unshare(model)
    if any(is_lazy(tensor) for tensor in model.parameters()):
        with targets.blamed_on("Initialising the model's lazy layers"), torch.no_grad():
            batch = readers["train"].read(data.train.rows[:2], epoch=-1)
            seeds.seed_everything(settings.seed)
            task.loss(model.eval(), batch if settings.loader.collate else batch[0], 2)
    notes = data.notes + splitter.notes + ([freeze(model, settings.trainer)] if settings.trainer.freeze else [])
    own_metrics = OwnMetrics(settings.task.metrics or {})
    sampler, of_sampler = (Sampler(), []) if fitted else build_sampler(settings, data, readers["train"])
    notes += of_sampler
    job = Job(
        settings,
        data,
        splitter.kind,
        model,
        sizes,
        task,
        readers,
        Traits(),
        notes,
        device,
        own_metrics,
        sampler,
        whole_data=whole_data,
        hooks={} if fitted else {key: targets.callables_of(specs, f"hooks.{key}") for key, specs in settings.hooks},
    )
    if not job.trainable():
        raise ConfigError("The model has no parameter that requires a gradient, so there is nothing to train.")
    return job


def dtype_of(settings: Settings) -> torch.dtype:
    return torch.float64 if settings.trainer.precision == "fp64" else torch.float32


def build_model(settings: Settings, sizes: dict[str, Any]) -> Any:
    seeds.seed_everything(settings.seed)
    return targets.build(settings.model | sizes, "model")


def in_precision(model: Any, settings: Settings) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise ConfigError(f"model must be an nn.Module, but it is a {type(model).__name__}.")
    return model.double() if settings.trainer.precision == "fp64" else model.float()


def _unshare(model: nn.Module) -> None:
    """The fork has copied the caller's model, except for tensors in shared memory. This copies those."""
    model.zero_grad()
    for tensor in (*model.parameters(), *model.buffers()):
        if not is_lazy(tensor) and not tensor.is_sparse and tensor.is_shared():
            tensor.data = tensor.data.clone()

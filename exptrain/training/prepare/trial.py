"""A trial step on a few samples, in a throwaway process. It finds mistakes early, and the model's traits."""

import contextlib
import dataclasses
import functools
import itertools
from typing import Any

import torch
from torch import Tensor, nn

from exptrain import seeds
from exptrain.config import targets
from exptrain.config.targets import blamed_on
from exptrain.data.loading.generators import generators_of
from exptrain.data.loading.nested import map_leaves
from exptrain.errors import ConfigError, suggest
from exptrain.system.failure import ChildFailed
from exptrain.system.process import isolated
from exptrain.tasks.lightning import ignored_methods
from exptrain.tasks.own_metrics import Observations
from exptrain.training import storable
from exptrain.training.device import count_gpus
from exptrain.training.hooks import stateful
from exptrain.training.job import Job, Traits
from exptrain.training.optim.closures import try_step
from exptrain.training.prepare.coupling import find_coupling
from exptrain.training.prepare.fine_tuning import is_frozen
from exptrain.training.prepare.side_effects import side_effects_of
from exptrain.training.speedups import convolutions
from exptrain.training.state import attributes
from exptrain.training.state.tensors import is_plain_tensor
from exptrain.training.torch_internals import has_loaded_dynamo, is_batch_norm, load_dynamo

_SAMPLES, _SAMPLES_FOR_METRICS = 3, 16
_ROUNDING = {"fp32": 0.02, "bf16": 0.3}
"""Two sets of gradients that differ by more than this share are not those of one model."""


def with_traits(job: Job) -> Job:
    """The job with its traits known. Its convolutions are sped up if a trial step then gives the same gradients."""
    notes = [*job.notes, *_check_validation_is_there(job), *_check_device(job), *_check_phases(job)]
    notes += ignored_methods(job.model, job.settings.task)
    (traits, made_late), generators, needs_dynamo = isolated(
        lambda: (_try_step(job), {n: r.drawn_from for n, r in job.readers.items()}, has_loaded_dynamo())
    )
    notes += made_late
    if needs_dynamo:
        load_dynamo()
    for name, reader in job.readers.items():
        reader.drawn_from = generators[name]
    if traits.least_batch > 1 and not job.settings.loader.collate:
        raise ConfigError("The model's BatchNorm needs 2 samples at a time, and loader.collate=false gives it one.")
    if traits.least_batch > min(job.settings.trainer.batch_size, len(job.data.train)):
        raise ConfigError("The model's BatchNorm needs 2 samples in a batch. Raise trainer.batch_size.")
    if traits.overlapping_weights and job.device.gpus:
        raise ConfigError(
            "Two of the model's parameters are views of the same memory, and a move to the GPU would untie them. "
            "Use one parameter in both places, or set trainer.device=cpu."
        )
    if len(job.trainable()) < len(list(job.model.parameters())):
        traits = dataclasses.replace(traits, moving=isolated(lambda: _moving_frozen(job)))
    if job.settings.loader.autobatch:
        traits = dataclasses.replace(traits, side_effects=side_effects_of(job, traits))
    if _may_cut_batches(job):
        traits = dataclasses.replace(traits, coupling=find_coupling(job))
    if not traits.overlapping_weights and not traits.closures and _allows_channels_last(job):
        convolutions.speed_up(job.model, on_cpu=not job.device.gpus)
        traits = dataclasses.replace(traits, channels_last=True)
    trainer = job.settings.trainer
    if trainer.channels_last and trainer.speedups and trainer.compile in (False, True, "auto"):
        convolutions.pool_first(job.model)
    return dataclasses.replace(job, traits=traits, notes=notes)


def draws_random_numbers(job: Job) -> bool:
    def attempt() -> bool:
        batch, count = first_batch(job, "train")
        generators = generators_of(job.model).values()
        before = [generator.state() for generator in generators]
        with contextlib.suppress(Exception):  # What fails only in training is reported by the rank that meets it.
            job.task.loss(job.model.train(), batch, count)
        return [generator.state() for generator in generators] != before

    return isolated(attempt)


def _may_cut_batches(job: Job) -> bool:
    settings = job.settings
    strategy = targets.locate(str(settings.strategy.spec.get("_target_")), "strategy._target_")
    has_ranks = not getattr(strategy, "one_process", False)
    return getattr(strategy, "equals_one_process", False) and (has_ranks or settings.trainer.accumulate > 1)


def _check_validation_is_there(job: Job) -> list[str]:
    if len(job.data.val):
        return []
    if job.settings.trainer.patience:
        raise ConfigError("trainer.patience needs a validation part. Raise split.val.")
    if job.settings.trainer.monitor != "val/loss":
        raise ConfigError("trainer.monitor needs a validation part. Raise split.val.")
    if any(job.of_phase(name).settings.scheduler.interval == "validation" for name in job.phase_names):
        raise ConfigError("scheduler.interval=validation needs a validation part. Raise split.val.")
    return ["There is no validation part, so the last model counts as the best."]


def _check_phases(job: Job) -> list[str]:
    left = job.trainable().keys() - {name for phase in job.phase_names for name in job.of_phase(phase).trainable()}
    return [f"{name} is among the params of no phase, so it does not train." for name in sorted(left)[:1]]


def _check_device(job: Job) -> list[str]:
    if job.device.gpus:
        count = count_gpus(required=True)  # Again, since building the model or the data may have started CUDA.
        return [f"Training on CUDA. This host has {count} GPU{'s' * (count > 1)}."]
    return ["trainer.device=auto chose the CPU."] if job.settings.trainer.device == "auto" else []


def _try_step(job: Job) -> tuple[Traits, list[str]]:
    weights, keys = job.trainable(), set(job.model.state_dict())
    before = _checksums(weights)
    norms = [module for module in job.model.modules() if is_batch_norm(module) and not is_frozen(module)]
    values_per_sample: list[int] = []
    for norm in norms:
        norm.register_forward_pre_hook(lambda _, inputs: values_per_sample.append(inputs[0][0, 0].numel()))

    job.model.eval()
    _backward(job)
    traits = Traits(
        sparse_gradients=any(tensor.grad is not None and tensor.grad.is_sparse for tensor in weights.values())
        or any(getattr(module, "sparse", None) is True for module in job.model.modules()),
        changes_own_weights=_checksums(weights) != before
        or any(getattr(module, "max_norm", None) for module in job.model.modules()),
        overlapping_weights=_overlap(job.model),
        sample_bytes=_sample_bytes(job),
        least_share=2 if norms and job.settings.loader.collate else 1,
        least_batch=2 if 1 in values_per_sample else 1,
        mode=_mode(job, _metric_names(job)),
    )
    job, steps = dataclasses.replace(job, traits=traits), job.count_batches(len(job.data.train))
    states, kept, closures, temporaries = {"model": job.model.state_dict()}, list[object](), {}, [0]
    for name, phase in ((name, job.of_phase(name)) for name in job.phase_names):
        if not phase.trainable():
            raise ConfigError(f"task.phases.{name}.params names only frozen weights.")
        phase.optimizer_factory().check_groups()
        optimization = phase.optimization(steps)
        with blamed_on("A trial step of the optimizer"):
            closures[name] = try_step(optimization, functools.partial(_backward, phase))
        states[f"{name} optimizer".strip()] = optimization.state()["state_dict"]
        kept += optimization.optimizer.state.values()
        if not optimization.optimizer.defaults.get("fused"):  # It goes through the weights one by one.
            temporaries += [_bytes_in(state) for state in optimization.optimizer.state.values()]
    states |= {f"hooks.{name}": hook.state_dict() for name, hook in stateful(job.hooks).items()}
    traits = dataclasses.replace(traits, closures={name: kind for name, kind in closures.items() if kind})
    for whose, state in states.items():
        if found := storable.obstacle(state, f"{whose}.state_dict()"):
            raise ConfigError(
                f"A checkpoint cannot hold {found}: loading it could run code. Keep such state as tensors, arrays, "
                "numbers or text, in dicts, lists or deques."
            )
    traits = dataclasses.replace(traits, optimizer_bytes=_bytes_in(kept), update_bytes=max(temporaries))
    notes = [attributes.made_late(name) for name in sorted(job.model.state_dict().keys() - keys)[:1]]
    return dataclasses.replace(traits, model_bytes=_bytes_in(states["model"])), notes


def _bytes_in(state: Any) -> int:
    """Tied tensors count once."""
    sizes: dict[int, int] = {}
    map_leaves(state, lambda item: is_plain_tensor(item) and sizes.setdefault(item.data_ptr(), item.nbytes))
    return sum(sizes.values())


def _sample_bytes(job: Job) -> int:
    """What autograd keeps for one more sample. The difference of two sizes leaves out what is kept only once."""
    batch_size = job.settings.trainer.batch_size if job.settings.loader.collate else 1

    def kept_for(samples: int) -> int:
        sizes: dict[int, int] = {}

        def note(tensor: Tensor) -> Tensor:
            sizes[tensor.data_ptr()] = tensor.nbytes
            return tensor

        batch, count = first_batch(job, "train", samples)
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor), job.autocast():
            job.task.loss(job.model, batch, count)
        return sum(sizes.values())

    with contextlib.suppress(Exception):  # Sparse tensors and torch.func do not allow this way of measuring.
        return max(kept_for(_SAMPLES) - kept_for(_SAMPLES - 1), 0) if batch_size >= _SAMPLES else 0
    return 0


def _overlap(model: nn.Module) -> bool:
    spans = sorted((tensor.data_ptr(), tensor.nbytes) for tensor in model.parameters() if tensor.numel())
    return any(start + size > following for (start, size), (following, _) in itertools.pairwise(spans))


def _moving_frozen(job: Job) -> tuple[str, ...]:
    frozen = job.frozen()
    before = _checksums(frozen)
    for tensor in job.trainable().values():
        tensor.detach().mul_(1.01)  # An average of weights that have not moved yet would not move either.
    job.model.train()
    with contextlib.suppress(ConfigError):  # What fails only in training is reported by the rank that meets it.
        _backward(job)
    return tuple(name for name, old, new in zip(frozen, before, _checksums(frozen), strict=True) if old != new)


def _checksums(weights: dict[str, nn.Parameter]) -> list[tuple[int, str]]:
    """Enough to notice a change, without the memory for a copy."""
    return [(tensor.data_ptr(), repr(tensor.detach().sum().item())) for tensor in weights.values()]


def first_batch(job: Job, name: str, samples: int = _SAMPLES) -> tuple[Any, int]:
    rows = getattr(job.data, name).rows[: min(samples, job.batch_size_of(name))]
    with blamed_on(f"Reading the {name} data"):
        batch = job.readers[name].read(rows, epoch=-1)
    return (batch, len(rows)) if job.settings.loader.collate else (batch[0], 1)


def _backward(job: Job) -> Tensor:
    job.model.zero_grad()
    batch, count = first_batch(job, "train")
    with blamed_on("A trial of the model on the first samples"):
        with job.autocast():
            loss, weight, _ = job.task.loss(job.model, batch, count)
        if weight and loss.requires_grad:
            loss.backward()
    return loss.detach()


def _metric_names(job: Job) -> list[str]:
    names: list[str] = []
    for name in ("test", "val"):
        if len(getattr(job.data, name)):
            batch, count = first_batch(job, name)
            with blamed_on(f"A trial of the model on the {name} data"), torch.no_grad(), job.autocast():
                names = list(job.task.metrics(job.task.measure(job.model, batch, count)))
                names += _own_metric_names(job, name) if job.own_metrics else []
    return names


def _own_metric_names(job: Job, part: str) -> list[str]:
    def names_on(rows: Tensor) -> list[str]:
        observer = functools.partial(job.own_metrics.observe, observations := Observations(), 0)
        for some in rows.split(max(job.batch_size_of(part) // job.settings.trainer.accumulate, 1)):
            batch = job.readers[part].read(some, epoch=-1)
            for piece in [batch] if job.settings.loader.collate else batch:
                job.task.measure(job.model, piece, len(some), observer)
        return list(job.own_metrics.values([observations]))

    rows = getattr(job.data, part).rows
    try:
        return names_on(rows[:: -(-len(rows) // _SAMPLES_FOR_METRICS)])
    except (ValueError, ZeroDivisionError):  # A few samples may lack a class, which is no mistake of the user's.
        return names_on(rows)


def _mode(job: Job, names: list[str]) -> str:
    trainer = job.settings.trainer
    known = [f"val/{name}" for name in names]
    if len(job.data.val) and trainer.monitor not in known:
        raise ConfigError(
            f"trainer.monitor={trainer.monitor} is not one of this task's validation metrics. "
            f"{suggest(trainer.monitor, known)}"
        )
    name = trainer.monitor.removeprefix("val/")
    mode = trainer.mode or job.own_metrics.mode_of(name) or job.task.modes.get(name)
    if mode is None:
        raise ConfigError(f"Say whether {trainer.monitor} should be low or high, with trainer.mode=min or max.")
    return mode


def _allows_channels_last(job: Job) -> bool:
    """oneDNN is much faster in this order, but a model's own `x.view(…)` may fail on it, or `as_strided` err."""

    def gradients() -> list[Tensor]:
        job.model.eval().zero_grad()
        seeds.seed_everything(0)
        _backward(job)
        return [tensor.grad.to_dense() for tensor in job.trainable().values() if tensor.grad is not None]

    def attempt() -> bool:
        before = gradients()
        convolutions.speed_up(job.model, on_cpu=not job.device.gpus)
        error = sum(float((new - old).norm()) for new, old in zip(gradients(), before, strict=True))
        job.model.train()
        _backward(job)
        return not error > _ROUNDING.get(trainer.precision, _ROUNDING["fp32"]) * sum(
            float(old.norm()) for old in before
        )

    trainer = job.settings.trainer
    if not (trainer.channels_last and trainer.speedups) or trainer.precision == "fp64":
        return False
    try:
        return bool(convolutions.weights_of(job.model)) and isolated(attempt)
    except ChildFailed:
        return False

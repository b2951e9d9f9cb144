"""Builds the scheduler that a config describes, with any that are nested in it."""

import inspect
import itertools
from typing import Annotated, Any

from pydantic import Field
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LinearLR, ReduceLROnPlateau, SequentialLR

from exptrain.config import targets
from exptrain.config.settings import Count, Spec
from exptrain.errors import ConfigError


class LinearDecay(LinearLR):
    """`scheduler=linear`. torch's own defaults make a warm-up of five steps."""

    def __init__(
        self, optimizer: Optimizer, total_steps: Count, end_factor: Annotated[float, Field(ge=0, le=1)] = 0.0
    ) -> None:
        super().__init__(optimizer, start_factor=1.0, end_factor=end_factor, total_iters=total_steps)


def build_scheduler(spec: Spec, key: str, optimizer: Optimizer, length: int, mode: str) -> Any:
    """A scheduler that will be stepped `length` times. `mode` is for a plateau scheduler."""
    spec = {name: value for name, value in spec.items() if value is not None}
    target, groups = _target_of(spec, key), optimizer.param_groups
    offered: dict[str, Any] = {"T_max": length, "total_steps": None if "epochs" in spec else length}
    if target is ReduceLROnPlateau:
        offered["mode"] = mode
    if not {"momentum", "betas"} & optimizer.defaults.keys():
        offered["cycle_momentum"] = False
    for name in ("max_lr", "base_lr") if len(groups) > 1 and groups[0]["lr"] else ():
        if isinstance(spec.get(name), int | float):  # torch would give every group this one rate.
            spec[name] = [spec[name] * group["lr"] / groups[0]["lr"] for group in groups]
    for name in ("step_size", "T_max"):
        if not isinstance(spec.get(name, 1), int | float) or spec.get(name, 1) < 1:
            raise ConfigError(f"{key}.{name}={spec[name]}: should be at least 1.")
    if "lr_lambda" in spec:
        spec["lr_lambda"] = _lr_lambda(spec["lr_lambda"], f"{key}.lr_lambda", length)
    if members := _members(spec, key, length):
        spec["schedulers"] = [build_scheduler(member, name, optimizer, span, mode) for member, name, span in members]
    scheduler = targets.bind(spec, key, **offered)
    with targets.blamed_on(f"{key} ({spec['_target_']})"):
        return scheduler(optimizer=optimizer) if members else scheduler(optimizer)


def refuse_early_end(spec: Spec, key: str, length: int) -> None:
    """OneCycleLR raises when it is stepped past its end, which would be late to find out."""
    if (total := spec.get("total_steps")) is not None and total < length:
        raise ConfigError(f"{key}.total_steps={total}, but the run takes {length}.")
    for member in _members(spec, key, length):
        refuse_early_end(*member)


def is_kind_of(spec: Spec, key: str, kind: type) -> bool:
    target = _target_of(spec, key)
    return inspect.isclass(target) and issubclass(target, kind)


def _target_of(spec: Spec, key: str) -> Any:
    return targets.bind({"_target_": spec.get("_target_")}, key).func


def _members(spec: Spec, key: str, length: int) -> list[tuple[Spec, str, int]]:
    """The nested schedulers that need the optimizer, each with its key and the length of its stretch."""
    members = spec.get("schedulers")
    if members is None:
        return []
    if not isinstance(members, list) or not members or not all(isinstance(member, dict) for member in members):
        raise ConfigError(f"{key}.schedulers should be a list of schedulers, each with a _target_ and its arguments.")
    if any(member.get("_partial_") for member in members):  # A class of the user's own builds them itself.
        return []
    spans = [length] * len(members)
    if is_kind_of(spec, key, SequentialLR):
        milestones = spec.get("milestones", [])
        are_counts = isinstance(milestones, list) and all(type(one) is int and one >= 0 for one in milestones)
        if not are_counts or len(milestones) != len(members) - 1 or milestones != sorted(milestones):
            raise ConfigError(
                f"{key}.milestones={milestones}: should be a list of rising whole numbers, one for each scheduler "
                f"after the first, so {len(members) - 1}."
            )
        spans = [max(end - start, 1) for start, end in itertools.pairwise([0, *milestones, length])]
    return [(member, f"{key}.schedulers.{number}", spans[number]) for number, member in enumerate(members)]


def _lr_lambda(value: Any, key: str, length: int) -> Any:
    """A function of the step, or a list with one for each parameter group."""
    if isinstance(value, list):
        return [_lr_lambda(item, f"{key}.{number}", length) for number, item in enumerate(value)]
    if not isinstance(value, str | dict):
        raise ConfigError(f"{key}={value}: should name a function of the step, such as mine.decay.")
    spec = {"_target_": value} if isinstance(value, str) else value
    parameter = targets.parameters_of(_target_of(spec, key)).get("total_steps")
    offered = {"total_steps": length} if parameter and parameter.default is parameter.empty else {}
    bound = targets.bind(spec, key, **offered)
    awaits_the_step = any(
        parameter.default is parameter.empty and parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
        for parameter in targets.parameters_of(bound).values()
    )
    if awaits_the_step and not inspect.isclass(bound.func):
        return bound
    return targets.build(spec, key, **offered)  # A class, or a function that returns the function.

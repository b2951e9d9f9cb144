"""Builds the optimizer that `optimizer` and `optimizer.param_groups` describe."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, optim

from exptrain.config import targets
from exptrain.config.settings import Spec, as_patterns
from exptrain.errors import ConfigError
from exptrain.training.names import matching, picked
from exptrain.training.speedups.optimizer import can_fuse


class OptimizerFactory:
    def __init__(
        self, spec: Spec, names: Collection[str], clip_norm: float | None, *, speedups: bool, may_fuse: bool
    ) -> None:
        """`names` are those of all the parameters that train, of which an optimizer may get only some."""
        self.clip_norm, self.speedups, self._may_fuse = clip_norm, speedups, speedups and may_fuse
        groups = spec.get("param_groups") or {}
        if not isinstance(groups, dict) or not all(isinstance(g, dict) and g.get("params") for g in groups.values()):
            raise ConfigError(
                "Each of optimizer.param_groups needs a name and params, as in "
                "optimizer.param_groups.head.params=fc optimizer.param_groups.head.lr=0.1."
            )
        self.group_names = list(groups)
        self._general = general_options(spec)
        self._options = [_for_torch(group, without="params") for group in groups.values()]
        self._patterns = [as_patterns(group["params"]) for group in groups.values()]
        for number, (name, patterns) in enumerate(zip(groups, self._patterns, strict=True), 1):
            key = f"optimizer.param_groups.{name}.params"
            if number not in map(self._group_of, picked(names, patterns, key)):
                raise ConfigError(f"{key}: the groups before it have taken all its weights. Put it before them.")

    @property
    def kind(self) -> Any:
        return targets.locate(self._general["_target_"], "optimizer._target_")

    def build(self, named: Mapping[str, Tensor]) -> optim.Optimizer:
        # Group 0 has the weights that no pattern matches. Empty groups are kept, so that all ranks have the same.
        groups = [
            {"params": [tensor for name, tensor in named.items() if self._group_of(name) == number], **options}
            for number, options in enumerate([{}, *self._options])
        ]
        make, tensors = targets.bind(self._general, "optimizer"), list(named.values())
        fuses = self._may_fuse and can_fuse(make.func, [self._general, *self._options], tensors)
        with targets.blamed_on(f"optimizer ({', '.join(f'{name}={value}' for name, value in self._general.items())})"):
            return make(groups if self._options else tensors, **({"fused": True} if fuses else {}))  # type: ignore[no-any-return]

    def _group_of(self, name: str) -> int:
        return next((number for number, some in enumerate(self._patterns, 1) if matching([name], some)), 0)

    def check_groups(self) -> None:
        """torch checks an optimizer's own arguments, but lets a group have any key and any value."""
        for name, options in zip(self.group_names, self._options, strict=True):
            with targets.blamed_on(key := f"optimizer.param_groups.{name}", quiet=True):
                targets.bind(self._general | options, key)([torch.zeros(2, 2)])


def general_options(spec: Spec) -> Spec:
    return _for_torch(spec, without="param_groups")


def _for_torch(options: dict[str, Any], *, without: str) -> Spec:
    named = {name: value for name, value in options.items() if value is not None and name != without}
    return named | (
        {"betas": tuple(float(b) if type(b) is int else b for b in named["betas"])}
        if isinstance(named.get("betas"), list)
        else {}
    )

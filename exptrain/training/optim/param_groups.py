"""`optimizer.param_groups`: the optimizer's arguments, for all weights and for some of them."""

from collections.abc import Collection
from typing import Any

import torch

from exptrain.config import targets
from exptrain.config.settings import Settings, Spec, as_patterns
from exptrain.errors import ConfigError
from exptrain.training.names import picked


def general_options(settings: Settings) -> Spec:
    return _for_torch({name: value for name, value in settings.optimizer.items() if name != "param_groups"})


def group_options(settings: Settings) -> dict[str, Spec]:
    """By group, the arguments in which it differs."""
    groups = settings.optimizer.get("param_groups") or {}
    if not isinstance(groups, dict) or not all(isinstance(g, dict) and g.get("params") for g in groups.values()):
        raise ConfigError(
            "Each of optimizer.param_groups needs a name and params, as in "
            "optimizer.param_groups.head.params=fc optimizer.param_groups.head.lr=0.1."
        )
    return {name: _for_torch({k: v for k, v in group.items() if k != "params"}) for name, group in groups.items()}


def members(settings: Settings, names: Collection[str]) -> list[set[str]]:
    """The weights that no group takes, and then those of each group. The first group that matches gets a weight."""
    left, groups = set(names), []
    for name in group_options(settings):
        key = f"optimizer.param_groups.{name}.params"
        groups.append(left & picked(names, as_patterns(settings.optimizer["param_groups"][name]["params"]), key))
        if not groups[-1]:
            raise ConfigError(f"{key}: the groups before it have taken all its weights. Put it before them.")
        left -= groups[-1]
    return [left, *groups]


def check_groups(settings: Settings) -> None:
    """torch checks an optimizer's own arguments, but lets a group have any key and any value."""
    for name, options in group_options(settings).items():
        with targets.blamed_on(key := f"optimizer.param_groups.{name}", quiet=True):
            targets.bind(general_options(settings) | options, key)([torch.zeros(2, 2)])


def _for_torch(options: dict[str, Any]) -> Spec:
    named = {name: value for name, value in options.items() if value is not None}
    return named | ({"betas": tuple(named["betas"])} if isinstance(named.get("betas"), list) else {})

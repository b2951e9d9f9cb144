"""`strategy.server_optimizer`: FedAvgM (Hsu et al., 2019), FedAdam (Reddi et al., 2021) and their like."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from exptrain.config import targets
from exptrain.config.settings import Spec
from exptrain.errors import ConfigError
from exptrain.strategies.weighted_average import WeightedAverage
from exptrain.system.process import isolated
from exptrain.training.device import CPU, moved
from exptrain.training.torch_internals import load_dynamo

_KEY = "strategy.server_optimizer"


class ServerOptimizer:
    """Every rank has one, and steps it alike."""

    def __init__(self, spec: Spec, weights: WeightedAverage) -> None:
        self._weights, self.optimizer = weights, targets.bind(spec, _KEY)(weights.anchor)

    def step(self) -> None:
        """The gradient is the old weights minus the clients' average."""
        for anchor, change in zip(self._weights.anchor, self._weights.change, strict=True):
            anchor.grad = change.neg().to(anchor.dtype)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def state(self) -> dict[str, Any]:
        return moved(self.optimizer.state_dict(), CPU)  # type: ignore[no-any-return]

    def load(self, saved: dict[str, Any]) -> None:
        """`load_state_dict` alone casts all state to the weights' type, after which NAdam rounds differently."""
        self.optimizer.load_state_dict(copy.deepcopy(saved))
        weights = (weight for group in self.optimizer.param_groups for weight in group["params"])
        for number, weight in enumerate(weights):
            for key, value in saved.get("state", {}).get(number, {}).items():
                if isinstance(value, Tensor):
                    state = self.optimizer.state[weight]
                    state[key] = value.to(state[key].device, copy=True)


def try_server_optimizer(spec: Any, tensors: Iterable[Tensor]) -> None:
    """Its first real step may be hours away."""
    kind = targets.bind(spec, _KEY).func if isinstance(spec, dict) and "_target_" in spec else None
    if kind is None or (isinstance(kind, type) and not issubclass(kind, torch.optim.Optimizer)):
        raise ConfigError(f"{_KEY} must name an optimizer, such as {_KEY}._target_=torch.optim.Adam.")
    load_dynamo()

    def step() -> None:
        with targets.blamed_on(f"A trial step of {_KEY} ({spec['_target_']}), with dense gradients and no closure,"):
            ServerOptimizer(spec, WeightedAverage(list(tensors))).step()

    isolated(step)

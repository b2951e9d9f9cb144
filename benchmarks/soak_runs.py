"""The runs that soak.py interrupts. All of them draw random numbers, and carry state that a checkpoint must hold."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, TensorDataset

SAMPLES = 300  # 240 of them train, which fills every batch, so a compiled run needs one program.


class Dropping(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.Linear(16, 2048), nn.ReLU(), nn.Dropout(0.2), nn.Linear(2048, 2))


class Augmented(Dataset):
    def __init__(self) -> None:
        self.points = torch.randn(SAMPLES, 16)

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, row: int) -> tuple[Tensor, int]:
        return self.points[row] + 0.1 * torch.randn(16) * np.random.rand(), int(self.points[row, 0] > 0)


def tensors() -> TensorDataset:
    """On these a compiled run takes several steps to one call."""
    points = torch.randn(SAMPLES, 16)
    return TensorDataset(points, (points[:, 0] > 0).long())


def anneal(run: Any) -> None:
    run.model[2].p *= 0.8


class Shake:
    """Its noise fades with a count of its own."""

    calls = 0

    def __call__(self, run: Any) -> None:
        self.calls += 1
        bias = run.model[0].bias.data
        bias.add_(torch.randn_like(bias), alpha=0.01 / self.calls)

    def state_dict(self) -> dict[str, int]:
        return {"calls": self.calls}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.calls = state["calls"]


def look(run: Any) -> None:
    run.log("norm", run.model[0].weight.norm())
    run.save("weights", run.model[0].weight[:16].reshape(16, 1, 4, 4))


class Gan(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.generator = nn.Sequential(nn.Linear(4, 512), nn.ReLU(), nn.Linear(512, 16))
        self.critic = nn.Sequential(nn.Linear(16, 512), nn.ReLU(), nn.Linear(512, 1))

    def fakes(self, count: int) -> Tensor:
        return self.generator(torch.randn(count, 4))


def critic_loss(model: Gan, batch: tuple[Tensor, Tensor]) -> Tensor:
    real, fake = batch[0], model.fakes(len(batch[0])).detach()
    return (nn.functional.softplus(-model.critic(real)) + nn.functional.softplus(model.critic(fake))).mean()


def generator_loss(model: Gan, batch: tuple[Tensor, Tensor]) -> Tensor:
    return nn.functional.softplus(-model.critic(model.fakes(len(batch[0])))).mean()


COMMON = [
    *(
        "model=custom",
        f"model._target_={__name__}.Dropping",
        "data=custom",
        f"data.train._target_={__name__}.Augmented",
    ),
    *("split.val=0.1", "split.test=0.1", "scheduler=cosine", "optimizer=adamw", "trainer.epochs=6"),
    *("trainer.batch_size=16", "trainer.checkpoint_every_steps=2", "trainer.log_every_steps=5"),
]
_ONE, _TWO = ["strategy=single", "strategy.workers=1"], ["strategy=ddp_cpu", "strategy.workers=2"]
_HOOKS = [f"hooks.after_step={__name__}.Shake", f"hooks.after_validation={__name__}.look", "trainer.ema=0.9"]
_PHASES = [
    *(f"model._target_={__name__}.Gan", "task.phases.generator.every=3"),
    *(f"task.phases.{name}.step={__name__}.{name}_loss" for name in ("critic", "generator")),
    *(f"task.phases.{name}.params={name}" for name in ("critic", "generator")),
]
EXACT = {
    "single": _ONE,
    "ddp_cpu": _TWO,
    "gloo": [*_TWO, "strategy.transport=gloo"],
    "fedavg": ["strategy=fedavg", "strategy.workers=2", "strategy.clients=3"],
    "local_sgd": ["strategy=local_sgd", "strategy.workers=2", "strategy.local_steps=3"],
    "diloco": ["strategy=diloco", "strategy.workers=2", "strategy.local_steps=3"],
    "prefetch": ["strategy=prefetch", "strategy.workers=1"],
    "hooks": [*_TWO, *_HOOKS, f"hooks.before_epoch={__name__}.anneal", "trainer.keep=2"],
    "phases": [*_TWO, *_PHASES],
    "compiled": [*_TWO, f"data.train._target_={__name__}.tensors", "trainer.compile=true"],
    "compiled_hooks": [*_ONE, *_HOOKS, "trainer.compile=true"],
}
RUNS = EXACT | {name: [f"strategy={name}", "strategy.workers=2"] for name in ("hogwild", "pool")}

"""The models of large.py, and the plain loop that it compares with.

python -m benchmarks.large_models MODEL
"""

import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

BATCH_SIZE = 64
WIDTHS = {"large": 5000, "ten-times-large": 15_811}
NETWORKS = {"resnet18": "resnet18", "ten-times-resnet18": "wide_resnet101_2"}


def model(name: str) -> nn.Module:
    if width := WIDTHS.get(name):
        return nn.Sequential(nn.Linear(8, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 3))
    from torchvision.models import get_model

    return get_model(NETWORKS[name], num_classes=3)


def data(name: str) -> TensorDataset:
    side = 224 if name == "resnet18" else 64
    inputs = torch.randn(BATCH_SIZE, *([8] if name in WIDTHS else [3, side, side]))
    return TensorDataset(inputs, torch.arange(BATCH_SIZE) % 3)


def epochs(name: str) -> int:
    """Of one step each. The peak comes at the second, but for gaps in the heap, which `large` gets the time to grow."""
    return 10 if name == "large" else 3


def plain_loop(name: str) -> None:
    network, batches = model(name), DataLoader(data(name), BATCH_SIZE)
    optimizer = torch.optim.Adam(network.parameters())
    for _ in range(epochs(name)):
        for inputs, labels in batches:
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(inputs), labels).backward()
            optimizer.step()
        with Path("state.pt").open("wb") as state, Path("weights.pt").open("wb") as weights:
            torch.save({"model": network.state_dict(), "optimizer": optimizer.state_dict()}, state)
            torch.save(network.state_dict(), weights)


if __name__ == "__main__":
    plain_loop(sys.argv[1])

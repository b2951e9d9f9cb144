"""Models that take one sample at a time, as their users write them, with their data."""

import importlib
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

PROBES = Path(__file__).parents[2] / "shared/speed"


def _trees_probe() -> Any:
    sys.path.append(str(PROBES))
    return importlib.import_module("trees_probe")


def tree_lstm(sparse: bool = False) -> nn.Module:
    """A recursive Tree-LSTM of width 150, with 20,000 words."""
    return _trees_probe().TreeLSTM(sparse=sparse)


def treebank(samples: int) -> Dataset:
    return _trees_probe().Trees(samples)


class Graphs(Dataset):
    """Of the size of small molecules: 5 to 30 nodes, joined as a tree with up to three rings."""

    def __init__(self, samples: int) -> None:
        generator, self.graphs = torch.Generator().manual_seed(0), []
        for nodes in torch.randint(5, 31, (samples,), generator=generator).tolist():
            children = torch.arange(1, nodes)
            tree = torch.stack([children, (torch.rand(nodes - 1, generator=generator) * children).long()])
            rings = torch.randint(nodes, (2, int(torch.randint(4, (), generator=generator))), generator=generator)
            edges, features = torch.cat([tree, rings], 1), torch.randn(nodes, 16, generator=generator)
            self.graphs.append(((features, torch.cat([edges, edges.flip(0)], 1)), features[:, :1].mean(0)))

    def __len__(self) -> int:
        return len(self.graphs)

    def __getitem__(self, row: int) -> tuple[tuple[Tensor, Tensor], Tensor]:
        return self.graphs[row]


class MessagePassing(nn.Module):
    def __init__(self, width: int = 64, rounds: int = 3) -> None:
        super().__init__()
        self.rounds, self.embed, self.update = rounds, nn.Linear(16, width), nn.GRUCell(width, width)
        self.message = nn.Sequential(nn.Linear(2 * width, width), nn.ReLU(), nn.Linear(width, width))
        self.output = nn.Linear(width, 1)

    def forward(self, graph: tuple[Tensor, Tensor]) -> Tensor:
        features, (sources, targets) = graph
        state = self.embed(features).relu()
        for _ in range(self.rounds):
            messages = self.message(torch.cat([state[sources], state[targets]], 1))
            state = self.update(torch.zeros_like(state).index_add(0, targets, messages), state)
        return self.output(state.mean(0))

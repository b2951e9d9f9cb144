"""The models and data that every contender trains, written as a user would write them."""

import gzip
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, TensorDataset

FASHION_MNIST = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
MEAN, DEVIATION = 0.286, 0.353


def mlp() -> nn.Module:
    return nn.Sequential(
        nn.Flatten(),
        *(nn.Linear(784, 256), nn.ReLU()),
        *(nn.Linear(256, 128), nn.ReLU()),
        nn.Linear(128, 10),
    )


class Tiny(nn.Module):
    """For a table of 49 columns."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.second, self.output = nn.Linear(49, 64), nn.Linear(64, 64), nn.Linear(64, 10)

    def forward(self, rows: Tensor) -> Tensor:
        return self.output(self.second(self.first(rows).relu()).relu())


class LeNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.convolutions = nn.ModuleList([nn.Conv2d(1, 6, 5), nn.Conv2d(6, 16, 5)])
        self.first, self.second, self.output = nn.Linear(256, 120), nn.Linear(120, 84), nn.Linear(84, 10)

    def forward(self, images: Tensor) -> Tensor:
        for convolution in self.convolutions:
            images = nn.functional.max_pool2d(convolution(images).relu(), 2)
        return self.output(self.second(self.first(images.flatten(1)).relu()).relu())


class Transformer(nn.Module):
    """Takes an image's rows for tokens."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.position = nn.Linear(28, 32), nn.Parameter(torch.zeros(28, 32))
        self.blocks = nn.Sequential(*(nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True) for _ in range(2)))
        self.output = nn.Linear(32, 10)

    def forward(self, images: Tensor) -> Tensor:
        return self.output(self.blocks(self.embedding(images[:, 0]) + self.position).mean(1))


def cnn() -> nn.Module:
    def block(depth: int, filters: int) -> list[nn.Module]:
        return [nn.Conv2d(depth, filters, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]

    head = nn.Flatten(), nn.Linear(64 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)
    return nn.Sequential(*block(1, 32), *block(32, 64), *head)


class LSTM(nn.Module):
    """Reads an image row by row."""

    def __init__(self) -> None:
        super().__init__()
        self.recurrent, self.output = nn.LSTM(28, 128, batch_first=True), nn.Linear(128, 10)

    def forward(self, images: Tensor) -> Tensor:
        return self.output(self.recurrent(images[:, 0])[0][:, -1])


def conv1d() -> nn.Module:
    """Restores a signal, in fp64."""
    return nn.Sequential(
        *(nn.Conv1d(1, 32, 9, padding=4), nn.ReLU()),
        *(nn.Conv1d(32, 32, 5, padding=2), nn.ReLU()),
        nn.Conv1d(32, 1, 5, padding=2),
    ).double()


def resnet18() -> nn.Module:
    from torchvision.models import resnet18

    model = resnet18(num_classes=10)
    model.conv1 = nn.Conv2d(1, 64, 7, stride=2, padding=3, bias=False)
    return model


def _fashion_mnist(samples: int, part: str = "train") -> tuple[np.ndarray, np.ndarray]:
    images = gzip.decompress((FASHION_MNIST / f"{part}-images-idx3-ubyte.gz").read_bytes())[16 : 16 + samples * 784]
    labels = gzip.decompress((FASHION_MNIST / f"{part}-labels-idx1-ubyte.gz").read_bytes())[8 : 8 + samples]
    return np.array(bytearray(images)).reshape(-1, 28, 28), np.array(bytearray(labels), np.int64)


def preloaded(samples: int) -> TensorDataset:
    images, labels = _fashion_mnist(samples)
    return TensorDataset((torch.from_numpy(images)[:, None] / 255 - MEAN) / DEVIATION, torch.from_numpy(labels))


def pooled(samples: int) -> TensorDataset:
    images, labels = preloaded(samples).tensors
    return TensorDataset(nn.functional.avg_pool2d(images, 4).flatten(1), labels)


class Stock(Dataset):
    """As in the tutorials: each sample goes through PIL and torchvision's transforms."""

    def __init__(self, samples: int, part: str = "train") -> None:
        from PIL import Image
        from torchvision import transforms

        self.images, self.labels = _fashion_mnist(samples, part)
        steps = [Image.fromarray, transforms.ToTensor(), transforms.Normalize(MEAN, DEVIATION)]
        self.transform = transforms.Compose(steps)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, row: int) -> tuple[Tensor, int]:
        return self.transform(self.images[row]), int(self.labels[row])


class Signals(Dataset):
    """Noisy and clean signals of 256 steps, made into tensors one by one."""

    def __init__(self, samples: int) -> None:
        generator = np.random.default_rng(0)
        self.clean = np.sin(generator.uniform(0.02, 0.3, (samples, 1, 1)) * np.arange(256))
        self.noisy = self.clean + generator.normal(0, 0.2, self.clean.shape)

    def __len__(self) -> int:
        return len(self.clean)

    def __getitem__(self, row: int) -> tuple[Tensor, Tensor]:
        return torch.tensor(self.noisy[row]), torch.tensor(self.clean[row])


def preloaded_signals(samples: int) -> TensorDataset:
    signals = Signals(samples)
    return TensorDataset(torch.from_numpy(signals.noisy), torch.from_numpy(signals.clean))


class Sequences(Dataset):
    """Sequences of 2 to 200 steps, so a sample's cost varies a hundredfold."""

    def __init__(self, samples: int) -> None:
        generator = torch.Generator().manual_seed(0)
        lengths = (2 * 100 ** torch.rand(samples, generator=generator)).round().int().tolist()
        self.sequences = [torch.randn(length, 16, generator=generator) for length in lengths]

    def __len__(self) -> int:
        return len(self.sequences)

    def __getitem__(self, row: int) -> tuple[Tensor, Tensor]:
        return self.sequences[row], self.sequences[row][-1, :1]


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cell, self.output = nn.GRUCell(16, 64), nn.Linear(64, 1)

    def forward(self, sequence: Tensor) -> Tensor:
        state = None
        for step in sequence:
            state = self.cell(step, state)
        return self.output(state)


class Costly(Dataset):
    """Computes for `seconds` over each sample, as decoding or augmenting would."""

    def __init__(self, samples: int, seconds: float) -> None:
        self.data, self.seconds = preloaded(samples), seconds

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, row: int) -> tuple[Tensor, ...]:
        done = time.process_time() + self.seconds
        sample = self.data[row]
        while time.process_time() < done:
            pass
        return sample


@dataclass(frozen=True)
class Workload:
    model: Callable[[], nn.Module]
    steps: int
    """What a peer is timed on: two to four seconds' worth."""
    stock: Callable[[int], Dataset] = Stock
    preloaded: Callable[[int], TensorDataset] = preloaded
    loss: Callable[[Tensor, Tensor], Tensor] = nn.functional.cross_entropy


WORKLOADS = {
    "tiny": Workload(Tiny, 4000, pooled, pooled),
    "mlp": Workload(mlp, 900),
    "lenet": Workload(LeNet, 200),
    "transformer": Workload(Transformer, 150),
    "cnn": Workload(cnn, 32),
    "lstm": Workload(LSTM, 80),
    "conv1d": Workload(conv1d, 16, Signals, preloaded_signals, nn.functional.mse_loss),
    "resnet18": Workload(resnet18, 5),
}

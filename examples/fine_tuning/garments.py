"""The first images of a part of Fashion-MNIST, prepared as a network trained on ImageNet expects them."""

import gzip
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms.v2 import functional

MEAN, DEVIATION = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def read(file: Path, header: int, length: int) -> Tensor:
    with gzip.open(file) as stream:
        stream.seek(header)
        return torch.frombuffer(bytearray(stream.read(length)), dtype=torch.uint8)


class Garments(Dataset[tuple[Tensor, Tensor]]):
    def __init__(self, folder: str, part: str, count: int, size: int) -> None:
        self.images = read(Path(folder, f"{part}-images-idx3-ubyte.gz"), 16, count * 28 * 28).view(-1, 1, 28, 28)
        self.labels = read(Path(folder, f"{part}-labels-idx1-ubyte.gz"), 8, count).long()
        self.size = size

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, row: int) -> tuple[Tensor, Tensor]:
        image = functional.resize(self.images[row] / 255, [self.size, self.size])
        return functional.normalize(image.expand(3, -1, -1), MEAN, DEVIATION), self.labels[row]

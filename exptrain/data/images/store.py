"""Image files, decoded once. Those that fit stay in memory, and the others are decoded again on demand."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from exptrain.data.images.files import BRIGHTEST, load


class ImageStore:
    fingerprinted = ("_places",)

    def __init__(
        self, files: list[Path], channels: int, size: tuple[int, int] | None, budget: int, white: int | None = BRIGHTEST
    ) -> None:
        self.files, self.channels, self.size, self._white = files, channels, size, white
        self._mode, self._pixel_bytes = ("I", 4) if white is None else ("L" if channels == 1 else "RGB", channels)
        # One block, because each forked worker would copy the pages of many small objects.
        self._bytes = bytearray()
        places: list[tuple[int, int, int]] = []
        for row, file in enumerate(files):
            image = load(file, channels, size, white)
            if row == len(places) and self.held_bytes + self._pixel_bytes * image.width * image.height <= budget:
                places.append((self.held_bytes, image.width, image.height))
                self._bytes += image.tobytes()
        self._places = np.array(places)
        self.on_demand = len(files) - len(places)

    @property
    def held_bytes(self) -> int:
        return len(self._bytes)

    def name(self, row: int) -> Path | str:
        return self.files[row]

    def image(self, row: int) -> Image.Image:
        if row >= len(self._places):
            return load(self.files[row], self.channels, self.size, self._white)
        start, width, height = self._places[row].tolist()
        content = bytes(memoryview(self._bytes)[start : start + self._pixel_bytes * width * height])
        return Image.frombytes(self._mode, (width, height), content)

    def stacked(self) -> Tensor:
        """All images, without a copy. They must be in memory, and of one `size`."""
        assert self.size and not self.on_demand
        pixels = torch.frombuffer(self._bytes, dtype=torch.uint8 if self._white else torch.int32)
        return pixels.view(-1, *self.size, self.channels).permute(0, 3, 1, 2)

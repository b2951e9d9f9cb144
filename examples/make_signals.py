"""Writes made-up data for `+experiment=signal_superres`: a .pt pair for each sample, and ID_list.txt.

The target is a spectrum of a few peaks. The input is what a coarser instrument sees of it: the mean of every four
points, with a little noise.
"""

import argparse
from pathlib import Path

import numpy as np
import torch

FINE, SCALE, NOISE = 256, 4, 0.01


def sample(random: np.random.Generator) -> tuple[torch.Tensor, torch.Tensor]:
    peaks = random.integers(4, 13)
    centres, widths, heights = (random.uniform(*bounds, (peaks, 1)) for bounds in ((0, FINE), (1.5, 4), (0.5, 3)))
    fine = (heights / (1 + ((np.arange(FINE) - centres) / widths) ** 2)).sum(0)
    coarse = fine.reshape(-1, SCALE).mean(1) + random.normal(0, NOISE, FINE // SCALE)
    return torch.from_numpy(coarse), torch.from_numpy(fine)


def write(folder: Path, count: int, seed: int = 0) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    random, names = np.random.default_rng(seed), [f"id-{number}" for number in range(count)]
    for name in names:
        torch.save(sample(random), folder / f"{name}.pt")
    (folder / "ID_list.txt").write_text("".join(f"{name}\n" for name in names))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("data/signals"))
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if (options.folder / "ID_list.txt").exists():
        parser.error(f"{options.folder} already has an ID_list.txt. Name another folder.")
    write(options.folder, options.count, options.seed)
    print(f"Wrote {options.count:,} samples to {options.folder}")

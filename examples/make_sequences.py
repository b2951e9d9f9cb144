"""Writes made-up data for `+experiment=sequences`: an HDF5 file with X, of 256 × 25 values a row, and Y.

Each row is noise in 25 channels, with an oscillation in five of them. Y is 1 where that is fast and 0 where it is
slow. Its phase is random and its strength the same, so no single step tells the label. 160,000 rows take 4.1 GB.
"""

import argparse
from pathlib import Path

import h5py
import numpy as np

STEPS, CHANNELS, CARRIERS = 256, 25, 5
CHUNK_ROWS, ROWS_AT_ONCE = 32, 1024


def samples(random: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
    labels = random.integers(0, 2, (count, 1))
    periods = np.where(labels, random.uniform(6, 12, (count, 1)), random.uniform(20, 40, (count, 1)))
    waves = np.sin(2 * np.pi * (np.arange(STEPS) / periods + random.random((count, 1))))
    values = random.standard_normal((count, STEPS, CHANNELS), dtype=np.float32)
    values[:, :, :CARRIERS] += waves[:, :, None]
    return values.reshape(count, -1), labels


def write(path: Path, rows: int, seed: int = 0) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    random, width = np.random.default_rng(seed), STEPS * CHANNELS
    with h5py.File(path, "w-") as file:
        inputs = file.create_dataset("X", (rows, width), "float32", chunks=(min(CHUNK_ROWS, rows), width))
        targets = file.create_dataset("Y", (rows, 1), "float32")
        for start in range(0, rows, ROWS_AT_ONCE):
            stop = min(start + ROWS_AT_ONCE, rows)
            inputs[start:stop], targets[start:stop] = samples(random, stop - start)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", type=Path, default=Path("data/sequences.h5"))
    parser.add_argument("--rows", type=int, default=16_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.path.exists():
        parser.error(f"{options.path} already exists. Name another file.")
    write(options.path, options.rows, options.seed)
    print(f"Wrote {options.rows:,} rows to {options.path}")

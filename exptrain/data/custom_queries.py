"""Predicting with a run that trained on the user's own data set."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import torch

from exptrain.data.arrays import predictions, reading
from exptrain.data.base import Fitted
from exptrain.data.paths import existing
from exptrain.data.prediction_table import check_output
from exptrain.data.queries import Queries
from exptrain.errors import ConfigError


def read_queries(source: str, output: Path, fitted: Fitted, *, collate: bool = True) -> Queries:
    """`source` holds the inputs as the data set would return them, one a row."""
    check_output(output, predictions.OUTPUT_SUFFIXES)
    path = existing(source, "INPUT")
    if path.suffix.lower() not in (".pt", ".pth", ".npy", ".npz"):
        raise ConfigError(f"INPUT {source} must be a .pt, .npy or .npz file that holds the inputs, one a row.")
    with reading.named(path):
        content = reading.load(path)
        if isinstance(content, Mapping):
            usual = [
                name for name in content if len(content) == 1 or str(name).lower() in reading.USUAL_NAMES["inputs"]
            ]
            if len(usual) != 1:
                raise ConfigError("it must hold one array, or have the inputs under the name `inputs`.")
            content = content[usual[0]]
        elif isinstance(content, tuple) and len(content) == 2:  # Inputs and targets, as in a TensorDataset.
            content = content[0]
        is_list = isinstance(content, list) and bool(content)
        # Unbatched samples may differ in shape.
        pieces = [[sample] for sample in content] if is_list and not collate else [content]
        stacks = [np.atleast_1d(reading.as_array(piece, "array of inputs")) for piece in pieces]
        for stack in stacks:
            reading.check_fits(stack.shape[1:], fitted.preprocessing.get("input_shape"))

    def batches() -> Iterator[np.ndarray]:
        done = 0
        for stack in stacks:
            for start in range(0, len(stack), predictions.BATCH_SIZE):
                batch = stack[start : start + predictions.BATCH_SIZE]
                with reading.named(path):
                    batch = reading.as_numbers(batch, torch.float64, "input", range(done, done + len(batch)))
                done += len(batch)
                yield batch

    return predictions.queries(batches(), output, fitted, collate=collate)

"""What the predictions of tables and of time series have in common."""

import base64
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from exptrain.data import parts
from exptrain.data.prediction_table import write_table
from exptrain.data.tabular.cells import Table
from exptrain.errors import ConfigError

PARTS = (*parts.PARTS, "")
UNUSED = PARTS.index("")
_VALUES_A_BATCH = 1 << 20


def remember_parts(table: Table, rows_of_parts: Iterable[np.ndarray]) -> dict[str, str]:
    """Each row's part, packed, so that predictions on the same files can say which rows were held out."""
    of_row = np.full(len(table), UNUSED, np.uint8)
    for part, rows in enumerate(rows_of_parts):
        of_row[rows] = part
    return {"files": table.fingerprint(), "rows": base64.b64encode(zlib.compress(of_row.tobytes(), 3)).decode()}


def recall_parts(table: Table, saved: dict[str, str]) -> np.ndarray | None:
    if table.fingerprint() != saved["files"]:
        return None
    return np.frombuffer(zlib.decompress(base64.b64decode(saved["rows"])), np.uint8)


def labelled(codes: np.ndarray, labels: Iterable[str]) -> Any:
    import pandas as pd

    return pd.Series(np.array(list(labels), object)).astype("category").array.take(codes)


def in_batches(take: Callable[[Tensor], Tensor], count: int, values_each: int, *, collate: bool) -> Iterator[Tensor]:
    for rows in torch.arange(count).split(min(max(_VALUES_A_BATCH // values_each, 1), 1024)):
        yield from [take(rows)] if collate else take(rows)


def gathered(predicted: Iterable[Tensor], count: int, *shape: int) -> np.ndarray:
    values = torch.cat([prediction.reshape(-1) for prediction in predicted]).numpy()
    if values.size != count * np.prod(shape):
        raise ConfigError(f"The model gave {values.size / count:g} values a sample; the targets need {np.prod(shape)}.")
    return values.reshape(count, *shape)


def write_predictions(about: dict[str, Any], predicted: dict[str, Any], output: Path) -> int:
    """`about` holds the columns that identify each row. One that is named like a target gets a trailing `_`."""
    columns = {}
    for name, values in about.items():
        while name in predicted or name in columns:
            name = f"{name}_"
        columns[name] = values
    return write_table(columns | predicted, output)

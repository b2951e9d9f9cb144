"""Writing predictions as a table, in which a spreadsheet will not take the user's text for a formula."""

import io
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from exptrain.errors import ConfigError
from exptrain.system.files import as_text, write_atomically

SUFFIXES = (".csv", ".tsv", ".parquet", ".xlsx")
_XLSX_ROWS = 1_048_575


def check_output(output: Path, suffixes: Sequence[str] = SUFFIXES) -> None:
    if output.suffix.lower() not in suffixes:
        raise ConfigError(f"--output {output}: the name must end in one of {', '.join(suffixes)}.")


def write_table(columns: dict[str, Any], output: Path) -> int:
    import pandas as pd  # The import is slow, and training does not need it.

    table = pd.DataFrame(columns, copy=False)
    content, suffix = io.BytesIO(), output.suffix.lower()
    if suffix == ".parquet":
        table.to_parquet(content, index=False)
    elif suffix == ".xlsx":
        if len(table) > _XLSX_ROWS:
            raise ConfigError(f"--output: {len(table):,} rows do not fit an xlsx sheet. Write .csv or .parquet.")
        with pd.ExcelWriter(content, engine="openpyxl") as writer:
            table.to_excel(writer, index=False)
            for cell in itertools.chain.from_iterable(writer.book.active.iter_rows()):  # type: ignore[union-attr]
                if cell.data_type == "f":
                    cell.data_type = "s"
    else:
        safe = table.apply(lambda column: column if column.dtype.kind in "biufmM" else column.map(as_text))
        safe.rename(columns=as_text).to_csv(content, sep="\t" if suffix == ".tsv" else ",", index=False)
    write_atomically(output, content.getvalue())
    return len(table)


def prediction_columns(predicted: np.ndarray, task: str, classes: Sequence[Any] | None, name: str) -> dict[str, Any]:
    """Columns for predictions of shape (samples, …): the label and each class's probability, or the values."""
    if task == "classification" and predicted.ndim == 2:
        labels = list(classes or range(predicted.shape[1]))
        chosen = {name: [labels[index] for index in predicted.argmax(1)]}
        return chosen | {f"p({label})": predicted[:, index] for index, label in enumerate(labels)}
    values = (predicted.argmax(1) if task == "classification" else predicted).reshape(len(predicted), -1)
    names = [name] if values.shape[1] == 1 else [f"{name}_{index}" for index in range(values.shape[1])]
    if task != "binary":
        return dict(zip(names, values.T, strict=True))
    no, yes = classes or (0, 1)
    columns: dict[str, Any] = {}
    for column, probabilities in zip(names, values.T, strict=True):
        columns[column] = [yes if p > 0.5 else no for p in probabilities]
        columns[f"p({yes if classes and len(names) == 1 else column})"] = probabilities
    return columns

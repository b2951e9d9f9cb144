"""Writing a table of results, in which the user's text stays text."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from exptrain.errors import ConfigError
from exptrain.system.files import as_text, write_atomically

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd

SUFFIXES = (".csv", ".tsv", ".parquet", ".xlsx")
_XLSX_ROWS = 1_048_575


def check_table_name(output: Path) -> None:
    if output.suffix.lower() not in SUFFIXES:
        raise ConfigError(f"--output {output}: the name must end in one of {', '.join(SUFFIXES)}.")


def write_table(table: "pd.DataFrame", output: Path) -> int:
    check_table_name(output)
    content, suffix = io.BytesIO(), output.suffix.lower()
    if suffix == ".parquet":
        table.to_parquet(content, index=False)
    elif suffix == ".xlsx":
        _to_xlsx(table, content)
    else:
        safe = table.apply(lambda column: column if column.dtype.kind in "biufmM" else column.map(as_text))
        safe.rename(columns=as_text).to_csv(content, sep="\t" if suffix == ".tsv" else ",", index=False)
    write_atomically(output, content.getvalue())
    return len(table)


def answer_columns(answers: "np.ndarray", task: str, classes: Sequence[Any] | None, name: str) -> dict[str, Any]:
    """Columns for answers of shape (samples, …): the label and each class's probability, or the values."""
    if task == "classification" and answers.ndim == 2:
        labels = list(classes or range(answers.shape[1]))
        chosen = {name: [labels[index] for index in answers.argmax(1)]}
        return chosen | {f"p({label})": answers[:, index] for index, label in enumerate(labels)}
    values = (answers.argmax(1) if task == "classification" else answers).reshape(len(answers), -1)
    names = [name] if values.shape[1] == 1 else [f"{name}_{index}" for index in range(values.shape[1])]
    if task != "binary":
        return dict(zip(names, values.T, strict=True))
    no, yes = classes or (0, 1)
    columns: dict[str, Any] = {}
    for column, chances in zip(names, values.T, strict=True):
        columns[column] = [yes if chance > 0.5 else no for chance in chances]
        columns[f"p({yes if classes and len(names) == 1 else column})"] = chances
    return columns


def _to_xlsx(table: "pd.DataFrame", content: io.BytesIO) -> None:
    import pandas as pd

    if len(table) > _XLSX_ROWS:
        raise ConfigError(f"--output: {len(table):,} rows do not fit an xlsx sheet. Write .csv or .parquet.")
    with pd.ExcelWriter(content, engine="openpyxl") as writer:
        table.to_excel(writer, index=False)
        for row in writer.book.active.iter_rows():  # type: ignore[union-attr]
            for cell in row:
                if cell.data_type == "f":
                    cell.data_type = "s"

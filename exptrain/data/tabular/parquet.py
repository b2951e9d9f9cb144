"""Tables in Parquet files, and the folders of a partitioned data set."""

import itertools
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from exptrain.data.tabular.options import tidy
from exptrain.data.tabular.sheet import NoRows, Sheet


def read_parquet(path: Path, *, legacy: bool) -> Sheet:
    import pyarrow.parquet as pq

    with pq.ParquetFile(path, pre_buffer=False) as file:
        table = file.read(use_threads=False)
    if not len(table):
        raise NoRows(f"{path} has no rows.")
    sheet = Sheet(str(path), [], [], np.arange(1, len(table) + 1), marks={"."} if legacy else None)
    of_pandas = (table.schema.pandas_metadata or {}).get("columns", [])
    categorical = {column.get("field_name") for column in of_pandas if column.get("pandas_type") == "categorical"}
    for name, column in zip(table.column_names, table.columns, strict=True):
        try:
            sheet.columns.append(pc.fill_null(column.cast(pa.large_string()), ""))
        except pa.ArrowException:
            sheet.notes.append(f"{path}: column {name} holds {column.type}, and is left out.")
            continue
        if any(is_a(column.type) for is_a in (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)):
            sheet.stored[len(sheet.names)] = np.broadcast_to(True, len(table))
        if name in categorical or pa.types.is_dictionary(column.type):
            sheet.categorical.add(tidy(name))
        sheet.names.append(tidy(name))
    return sheet


def is_partition(folder_name: str) -> bool:
    return "=" in folder_name[1:]


def partition_values(path: Path) -> dict[str, str]:
    """What folders such as `site=north/year=2020`, right above a file, say of all its rows."""
    folders = list(itertools.takewhile(is_partition, reversed(path.absolute().parent.parts)))
    if not folders:
        return {}
    import pyarrow.dataset as ds

    schema = pa.schema({folder.partition("=")[0]: pa.string() for folder in folders})
    found = ds.get_partition_keys(ds.HivePartitioning(schema).parse("/".join([*folders, path.name])))
    return {tidy(name): value or "" for name, value in found.items()}

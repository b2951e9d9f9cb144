"""Tables in JSON: an object on each line, or a list of objects."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from exptrain.data.tabular.options import tidy
from exptrain.data.tabular.sheet import MOST_COLUMNS, NoRows, Sheet, StoredNumber, fill
from exptrain.errors import ConfigError

SUFFIXES = (".jsonl", ".ndjson", ".json")
_START = re.compile(r'\ufeff?\s*(?P<list>\[)?\s*\{\s*"')
_DECODER = json.JSONDecoder(parse_float=StoredNumber, parse_int=StoredNumber, parse_constant=StoredNumber)


def holds_records(path: Path, file: IO[str]) -> bool:
    start = file.read(1000)
    file.seek(0)
    return bool(_START.match(start)) or path.name.lower().removesuffix(".gz").endswith(SUFFIXES)


def read_records(path: Path, file: IO[str]) -> Sheet:
    """A key that an object lacks is a missing value. The file is read twice, so that its objects need not be held."""
    names: dict[str, None] = {}
    nested: dict[str, None] = {}
    for _, record in _records(path, file):
        names |= dict.fromkeys(record)
        nested |= {name: None for name, value in record.items() if type(value) in (list, dict)}
        if len(names) > MOST_COLUMNS:
            raise ConfigError(f"{path} has over {MOST_COLUMNS:,} different keys, which is the limit for columns.")
    if not names:
        raise NoRows(f"{path} has no rows.")
    if not (plain := [name for name in names if name not in nested]):
        raise ConfigError(
            f"{path} holds only lists or objects under its keys. A table is one object for each row, as pandas writes "
            "with to_json(orient='records')."
        )
    sheet = Sheet(str(path), list(map(tidy, plain)), [], np.empty(0))
    sheet.notes += [f"{path}: column {name} holds lists or objects, and is left out." for name in nested]
    fill(sheet, ((number, [_as_text(record.get(name)) for name in plain]) for number, record in _records(path, file)))
    return sheet


def _records(path: Path, file: IO[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each with its line, or with its place in the list."""
    file.seek(0)
    is_list = file.read(1000).lstrip("\ufeff \t\n").startswith("[")
    file.seek(0)
    records: Iterator[tuple[int, Any]]
    if is_list:
        records = enumerate(_decoded(path, file.read(), 1), 1)
    else:
        records = ((number, _decoded(path, line, number)) for number, line in enumerate(file, 1) if line.strip())
    for number, record in records:
        if not isinstance(record, dict):
            raise ConfigError(f'{path}, row {number} is no JSON object. Write each row like {{"x": 1.5, "y": "cat"}}.')
        yield number, record


def _decoded(path: Path, text: str, line: int) -> Any:
    try:
        return _DECODER.decode(text.strip("\ufeff\n"))
    except json.JSONDecodeError as error:
        raise ConfigError(
            f"{path}, line {line + error.lineno - 1} is not JSON ({error.msg}). A table is a list of objects, or one "
            "whole object on each line."
        ) from None
    except RecursionError:
        raise ConfigError(f"{path}, line {line} nests lists or objects too deeply for a table.") from None


def _as_text(value: str | bool | None) -> str:
    return value if isinstance(value, str) else "" if value is None else str(value).lower()

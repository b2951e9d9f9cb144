"""The inputs of `exptrain predict` that come as text: one a line."""

import json
from pathlib import Path
from typing import Any

from exptrain.errors import ConfigError
from exptrain.system.text import open_text


def read_lines(path: Path, encoding: str | None, notes: list[str]) -> dict[str, Any]:
    """Each line by its place, without its end. Those of a `.jsonl` file are parsed, and blank ones skipped."""
    if not path.is_file():
        raise ConfigError(f"INPUT {path} must be a file with one input a line.")
    with path.open("rb") as file:
        lines = {
            f"line {n}": line.removesuffix("\n") for n, line in enumerate(open_text(file, path, encoding, notes), 1)
        }
    if path.suffix.lower() != ".jsonl":
        return lines
    values = {}
    for place, line in lines.items():
        try:
            if line.strip():
                values[place] = json.loads(line)
        except json.JSONDecodeError as error:
            raise ConfigError(f"{path}, {place} is not JSON ({error.msg}). Write one value a line.") from None
    return values

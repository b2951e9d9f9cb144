"""Atomic file writes, strict JSON, and text that is safe in a spreadsheet's cell."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which then takes the place of `path`. A crash leaves the old content or the new, not a part."""
    temporary = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as temporary, temporary.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def link_or_copy(source: Path, target: Path) -> None:
    """Atomically, and without taking room where the file system has hard links."""
    with replacing(target) as temporary:
        temporary.unlink(missing_ok=True)  # One that a crash left may be a link, and must not be written through.
        try:
            temporary.hardlink_to(source)
        except OSError:
            with source.open("rb") as original, temporary.open("xb") as file:
                shutil.copyfileobj(original, file)
                file.flush()
                os.fsync(file.fileno())


def as_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON, in which NaN and the infinities become null."""
    finite = json.loads(json.dumps(value), parse_constant=lambda _: None)
    return json.dumps(finite, indent=indent)


def as_text(value: Any) -> Any:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    if not isinstance(value, str) or len(value) < 2 or not value.lstrip(" ").startswith(tuple("=+-@\t\r")):
        return value
    try:
        float(value)
    except ValueError:
        return f"'{value}"
    return value

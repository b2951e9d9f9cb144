"""Turning the bytes of a user's file into text."""

import io
from pathlib import Path
from typing import IO

import chardet

from exptrain.errors import ConfigError

_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")


def open_text(file: IO[bytes], path: Path, encoding: str | None, notes: list[str], errors: str = "strict") -> IO[str]:
    """`file` as text with any line ends, in `encoding` or else in the one that chardet detects."""
    content = file.read()
    if encoding is None:
        # All bytes count, since the only accent may be in the last row. Control characters give no name at all.
        found = chardet.detect(content, include_encodings=_ENCODINGS, max_bytes=len(content) + 1)
        encoding = found["encoding"] or "utf-8"
        if encoding == "Windows-1252" and not content.isascii():
            notes.append(f"{path} is not UTF-8, and is read as Windows-1252. data.encoding names another encoding.")
    try:
        content.decode(encoding, errors)
    except LookupError:
        raise ConfigError(f"data.encoding={encoding} is no known encoding. Try utf-8 or cp1252.") from None
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line} is not {encoding}. Set data.encoding, such as cp1251 or gbk.") from None
    file.seek(0)
    return io.TextIOWrapper(file, encoding, errors)

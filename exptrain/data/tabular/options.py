"""The config keys that both table readers take, and how column names are compared."""

import inspect
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BeforeValidator, Field


def as_list(value: Any) -> Any:
    items = [] if value is None else value if isinstance(value, list) else [value]
    return [str(item) if isinstance(item, bool) else item for item in items]


Names = Annotated[list[str] | None, BeforeValidator(as_list)]
Reader = TypeVar("Reader", bound=Callable[..., Any])
MostCategories = Annotated[int, Field(ge=1, le=10_000)]

NO_TEXT = ("", "na", "n/a", "nan", "null", "#n/a", "<na>", "?", "\\n")
NO_NUMBER = (*NO_TEXT, "none", "nil", "nat", "missing", "n.a.", "#na", "#nv", "-nan", "-", "--", "---", "–", "—", ".")
"""Lower-case spellings of a missing value. Where texts are expected, `none` and `-` may be texts."""


@dataclass(frozen=True)
class FileOptions:
    """How the files are read. What is None is found from each file's content."""

    missing: Names = None
    separator: Annotated[str, Field(pattern=r'^([^"\r\n]|tab|spaces?|\\t)$')] | None = None
    decimal: Literal["point", "comma"] | None = None
    date_order: Literal["dmy", "mdy", "ymd"] | None = None
    encoding: str | None = None
    header: Annotated[int, Field(ge=0, le=10_000)] | None = None
    sheet: str | None = None


def takes_file_options(reader: Reader) -> Reader:
    """Spells out `**file_options` as the fields of `FileOptions`, since config keys are checked against a signature."""
    own = [one for one in inspect.signature(reader).parameters.values() if one.kind is not one.VAR_KEYWORD]
    shared = [one.replace(kind=one.KEYWORD_ONLY) for one in inspect.signature(FileOptions).parameters.values()]
    reader.__signature__ = inspect.Signature(own + shared)  # type: ignore[attr-defined]
    reader.__annotations__ |= FileOptions.__annotations__
    return reader


def tidy(text: str) -> str:
    """Without the differences that nobody sees: spaces, and the ways to encode one letter."""
    return " ".join(unicodedata.normalize("NFKC", text).replace("\ufeff", "").replace("\u200b", "").split())


def name_key(name: str) -> str:
    key = tidy(name).casefold()
    return key[1:-1] if len(key) > 2 and key[0] == key[-1] == "'" else key

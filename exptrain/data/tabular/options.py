"""The keys that say how files are read, and the ranges of those that name columns."""

import unicodedata
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field


def as_list(value: Any) -> Any:
    items = [] if value is None else value if isinstance(value, list) else [value]
    return [str(item) if isinstance(item, bool) else item for item in items]


Names = Annotated[list[str] | None, BeforeValidator(as_list)]
Separator = Annotated[str, Field(pattern=r'^([^"\r\n]|tab|space|\\t)$')] | None
Decimal = Literal["point", "comma"] | None
DateOrder = Literal["dmy", "mdy", "ymd"] | None
Header = Annotated[int, Field(ge=0, le=10_000)] | None
MostCategories = Annotated[int, Field(ge=1, le=10_000)]


@dataclass(frozen=True)
class FileOptions:
    """None leaves a choice to the file's content."""

    missing: list[str] | None = field(default_factory=list)
    separator: str | None = None
    decimal: str | None = None
    date_order: str | None = None
    encoding: str | None = None
    header: int | None = None
    sheet: str | None = None


def tidy(text: str) -> str:
    """Without the differences that nobody sees: spaces, and the ways to encode one letter."""
    return " ".join(unicodedata.normalize("NFKC", text).replace("\ufeff", "").replace("\u200b", "").split())


def name_key(name: str) -> str:
    return tidy(name).casefold()


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"

"""Rewrites what users type into what Hydra's grammar demands."""

import re
from dataclasses import dataclass

from exptrain.config.groups import GROUPS
from exptrain.config.limits import check_override
from exptrain.config.secrets import password_spans, without_login
from exptrain.errors import ConfigError

# Values made only of these need no quotes in Hydra's grammar.
_PLAIN = re.compile(r"[\w/\-+.$%*@?|: \t]*", re.ASCII)
_SWEEP_FUNCTION = re.compile(r"(range|choice|interval|glob|sort|shuffle|tag|int|float|str|bool)\(.*\)")
_ADDRESS = re.compile(r"[\w+]+://")
_LOG_RANGE = re.compile(r"log\(([-+.\de ]+,[-+.\de ]+)\)")


@dataclass(frozen=True)
class Override:
    key: str
    value: str | None
    """None deletes the key."""
    only_if: str | None = None
    """The value that a key must have to be deleted."""
    is_own_group: bool = False

    @classmethod
    def parse(cls, word: str) -> "Override":
        key, equals, value = word.partition("=")
        if key.startswith("~"):
            return cls(key[1:], None, value if equals else None)
        if not equals or not key.lstrip("+") or "://" in key:
            raise ConfigError(f"{without_login(word)!r} is not an override. Write KEY=VALUE, such as trainer.epochs=3.")
        check_override(key, value)
        return cls(key.lstrip("+"), value)

    def __str__(self) -> str:
        if self.value is None:
            return f"~{self.key}" + ("" if self.only_if is None else f"={self.only_if}")
        return f"{self.key}={self.value}"

    @property
    def picks_option(self) -> bool:
        is_group = self.key in GROUPS or "/" in self.key or "@" in self.key or self.is_own_group
        return is_group and not (self.value or "").startswith("{")

    @property
    def is_hydras(self) -> bool:
        return self.key.startswith(("hydra.", "hydra/"))

    def for_hydra(self) -> str:
        """Adds `++`, so that Hydra accepts any key. We check the keys after composing, with better errors."""
        if self.value is None or self.picks_option:
            return str(self)
        if self.key == "hydra.searchpath":  # Hydra would overlook it behind a `++`.
            return f"{self.key}={_quoted(self.value)}"
        if self.key.startswith("search.space.") and not self.value.startswith(("'", '"')):
            return f"++{self.key}='{self.value}'"  # It is read as a sweep later.
        if bounds := _LOG_RANGE.fullmatch(self.value):
            return f"++{self.key}=tag(log,interval({bounds[1]}))"
        return f"++{self.key}={_quoted(self.value)}"


def _quoted(value: str) -> str:
    """Quotes names such as `CO(GT)` or `Température`, alone, in lists and in sweeps."""
    items = _split_at_commas(value)
    if len(items) > 1:
        return ",".join(_quoted(item.strip()) for item in items)
    is_hydras_own = value.startswith(("'", '"', "{")) or "${" in value or _SWEEP_FUNCTION.fullmatch(value)
    if is_hydras_own or _PLAIN.fullmatch(value):
        return value
    if value.startswith("[") and value.endswith("]"):
        return f"[{_quoted(value[1:-1].strip())}]"
    # In a quoted value, backslashes escape only where they precede a quote.
    escaped = re.sub(r"(\\*)('|$)", lambda found: found[1] * 2 + ("\\'" if found[2] else ""), value)
    return f"'{escaped}'"


def _split_at_commas(value: str) -> list[str]:
    items, depth, quote = [""], 0, ""
    secrets = password_spans(value.removesuffix(",null")) if _ADDRESS.match(value) and "${" not in value else []
    for index, character in enumerate(value):
        if any(start <= index < end for start, end in secrets):
            pass  # A password's comma or bracket is not Hydra's.
        elif quote:
            quote = "" if character == quote else quote
        elif character in "'\"" and items[-1].rstrip()[-1:] in ("", *"[{(,:"):
            quote = character
        elif character == "," and depth == 0:
            items.append("")
            continue
        else:
            depth += (character in "([{") - (character in ")]}")
        items[-1] += character
    return items

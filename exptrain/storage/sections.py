"""Reads many configs quickly. Most of their top-level sections are alike, so each is parsed only once."""

import functools
import re
from typing import Any

import yaml

from exptrain.config.limits import DEEPEST

LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def by_sections(text: bytes) -> dict[str, Any] | None:
    """None unless the text is plainly within `config/limits.py`. The sections are shared, and must not be changed."""
    sections = [_parsed(section) for section in re.split(rb"(?m)^(?=\w)", text) if section]
    if not sections or None in sections:
        return None
    return {name: value for section in sections for name, value in (section or {}).items()}


@functools.lru_cache(256)
def _parsed(section: bytes) -> dict[str, Any] | None:
    # An alias needs an anchor, and each level of nesting one of these marks.
    if b"&" in section or len(re.findall(rb"[:\[{?]|-\s", section)) >= DEEPEST:
        return None
    try:
        values = yaml.load(section, LOADER)
    except (yaml.YAMLError, ValueError):
        return None
    return values if isinstance(values, dict) else None

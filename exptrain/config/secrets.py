"""Keeps credentials out of everything that a run writes."""

import json
import re
from collections.abc import Mapping
from urllib.parse import unquote

HIDDEN = "***"

# A password may hold a slash; `host:5000/path@x` is no login. A database's user name alone is no secret.
_LOGIN = re.compile(r"(?<=://)(?:[^/\s:@]*:(?!\d+/)\S*|(?:(?<=http://)|(?<=https://))[^/\s]+)@")
_IN_QUERY = re.compile(r"([?&][\w-]*(?:password|pwd|token|secret|key|sig)[\w-]*=)([^&\s]+)", re.IGNORECASE)
_SHORTEST_SECRET, _SHORTEST_LINE = 4, 8


def without_login(text: str) -> str:
    """`text` with the credentials of any URI in it hidden."""
    return _IN_QUERY.sub(rf"\1{HIDDEN}", _LOGIN.sub(f"{HIDDEN}@", text))


def usable_without_login(uri: str) -> str:
    """Drops the `***` from a stored URI, so that a login from the environment, such as PGPASSWORD, applies."""
    return re.sub(r"(?<=[?&])[\w-]+=\*{3}&?", "", uri.replace(f"{HIDDEN}@", "")).rstrip("?&")


def may_be_secret(value: str) -> bool:
    """A short number, such as a seed from a job array, is not."""
    return len(value) >= _SHORTEST_SECRET and not re.fullmatch(r"-?\d{1,5}|-?\d*\.\d+|[\d.]+e-?\d+", value)


def _forms(secret: str) -> set[str]:
    """How it may be printed: as it is, escaped, or, if it is a key of many lines, in pieces."""
    pieces = [secret, *(line.strip() for line in secret.splitlines() if len(line.strip()) >= _SHORTEST_LINE)]
    forms = ((piece, repr(piece)[1:-1], json.dumps(piece)[1:-1], " ".join(piece.split())) for piece in pieces)
    return set().union(*forms) - {""}


class Redactor:
    def __init__(self, from_environment: Mapping[str, str], uri: str | None = None) -> None:
        secrets = {name: value for name, value in from_environment.items() if may_be_secret(value)}
        self._replacements = {form: f"${name}" for name, value in secrets.items() for form in _forms(value)}
        if uri and (login := _LOGIN.search(uri)):
            password = login[0][:-1].split(":", 1)[-1]
            self._replacements |= {text: HIDDEN for text in (password, unquote(password)) if may_be_secret(text)}

    def __call__(self, text: str) -> str:
        for secret in sorted(self._replacements, key=len, reverse=True):
            text = text.replace(secret, self._replacements[secret])
        return without_login(text) if "://" in text else text

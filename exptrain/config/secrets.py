"""Keeps credentials out of all that a run writes."""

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
    """A URI whose credentials were hidden, for when the environment has them: PGPASSWORD, MLFLOW_TRACKING_TOKEN."""
    return re.sub(r"(?<=[?&])[\w-]+=\*{3}&?", "", uri.replace(f"{HIDDEN}@", "")).rstrip("?&")


def may_be_secret(value: str) -> bool:
    """A short number, such as a seed from a job array, is not."""
    return len(value) >= _SHORTEST_SECRET and not re.fullmatch(r"-?\d{1,5}|-?\d*\.\d+|[\d.]+e-?\d+", value)


def _forms(secret: str) -> set[str]:
    """How it may be printed: as it is, escaped, or, if it is a key of many lines, in pieces."""
    pieces = [secret, *(line.strip() for line in secret.splitlines() if len(line.strip()) >= _SHORTEST_LINE)]
    return {
        form
        for piece in pieces
        for form in (piece, repr(piece)[1:-1], json.dumps(piece)[1:-1], " ".join(piece.split()))
        if form
    }


class Redactor:
    def __init__(self, from_environment: Mapping[str, str], uri: str | None = None) -> None:
        self._replacements = {
            form: f"${name}"
            for name, value in from_environment.items()
            if may_be_secret(value)
            for form in _forms(value)
        }
        if uri and (login := _LOGIN.search(uri)):
            password = login[0][:-1].split(":", 1)[-1]
            self._replacements |= {text: HIDDEN for text in (password, unquote(password)) if may_be_secret(text)}

    def __call__(self, text: str) -> str:
        for secret in sorted(self._replacements, key=len, reverse=True):
            text = text.replace(secret, self._replacements[secret])
        return without_login(text) if "://" in text else text

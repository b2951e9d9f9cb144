"""Keeps credentials out of everything that a run writes.

People paste a password into an address as it is, with its `/`, `@` or spaces, and each library then cuts the address
at another place. So all that is a secret under any likely reading is hidden.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote, unquote_plus

from exptrain.config.texts import map_texts

HIDDEN = "***"

Span = tuple[int, int]

# What may stand before an address that fills the rest of its line: a key, as it is typed or as YAML has it.
_BEFORE_VALUE = re.compile(r" *(?:- )?(?:[\w.]+: )?\S*")
_NEXT_ADDRESS = re.compile(r"""[,\s'"][a-z][\w+]{0,30}://|\n|\Z""")
_UNFINISHED_LOGIN = re.compile(r"[^/?:\[]*:(?!\d+(?:/|\Z))[^@]*")
_QUOTE_BEFORE = re.compile(r"""(['"])[^\s'"]+\Z""")
_UP_TO_QUOTE = {quote: re.compile(rf"(?:\\.|[^{quote}\\])*") for quote in "'\""}
_WORD = re.compile(r"\S*")
# `bob:2024/pw@host` cannot be told from `host:2024/path@x`, unless the first word can only be a host.
_PLAIN_HOST = r"(?:localhost|\d+\.\d+\.\d+\.\d+):\d+[/?]"
_WITH_PASSWORD = re.compile(rf"(?!{_PLAIN_HOST})([^/?:\[]*:.*)@")
_USER_ALONE = re.compile(r"([^/?]+)@")
# `host:5432/db?user=bob@corp`, where no port or path follows the `@`.
_AT_IN_QUERY = re.compile(r"[\w.-]+:\d{1,5}/[^?@]*\?[\w-]+=(?!.*@[^&]*[/:])")
_PASSWORD_KEY = r"password|passwd|pwd"
_CREDENTIAL_KEY = rf"{_PASSWORD_KEY}|token|secret"
_SUSPECT_KEY = rf"{_CREDENTIAL_KEY}|key|sig"  # Also `split_key` and `signal`, so these are hidden only in place.
_NOT_A_VARIABLE = r"(?! ?\$\{oc\.env:\w+\})"
_IN_QUERY = {
    keys: re.compile(
        rf"[?&](?:odbc_connect=(?=.*(?:{_PASSWORD_KEY})(?:%20|[+ ])?(?:%3D|={_NOT_A_VARIABLE}))(.+)"
        rf"|[\w-]*(?:{keys})[\w-]*=((?:(?!&[\w.-]+=).)+))",
        re.IGNORECASE,
    )
    for keys in (_PASSWORD_KEY, _CREDENTIAL_KEY, _SUSPECT_KEY)
}
# As ODBC, JDBC and libpq write it. Each quotes in its own way, so the rest of the line is hidden.
# Without a `;` before or after it, `pwd` is the shell's.
_IN_CONNECTION_STRING = re.compile(
    rf"(?:;\s*pwd|(?:^|[;\s='\"])(?:password|passwd|pwd(?=.*;))) ?={_NOT_A_VARIABLE} ?(.+)", re.IGNORECASE
)
_WHERE_PARSERS_CUT = re.compile(r"""[@/:?#&;,=$'"\\\s\[\]{}]""")
_SHORTEST_SECRET, _SHORTEST_LINE = 4, 8


def without_login(text: str) -> str:
    """`text` with the credentials of any URI or connection string in it hidden."""
    kept, position = [], 0
    for start, end in sorted(_readings(text, _SUSPECT_KEY)):
        if start > position:  # Or else it overlaps the one before.
            kept += [text[position:start], HIDDEN]
        position = max(position, end)
    return "".join(kept) + text[position:]


def without_logins(value: Any) -> Any:
    """`without_login` for each text in a config's value."""
    return map_texts(value, without_login)


def password_spans(text: str) -> list[Span]:
    """Where `text` holds a login, a password or an ODBC string."""
    return list(_readings(text, _PASSWORD_KEY))


def split_login(uri: str) -> tuple[str, str, str]:
    """The scheme, the `user:password` or else an empty text, and all from the host on."""
    scheme, _, rest = uri.partition("://")
    login = _WITH_PASSWORD.match(rest)
    return (scheme, login[1], rest[login.end() :]) if login else (scheme, "", rest)


def usable_without_login(uri: str) -> str:
    """Drops the `***` from a stored URI, so that a login from the environment, such as PGPASSWORD, applies."""
    return re.sub(r"(?<=[?&])[\w-]+=\*{3}&?", "", uri.replace(f"{HIDDEN}@", "")).rstrip("?&")


def may_be_secret(value: str) -> bool:
    """A short number, such as a seed from a job array, is not."""
    return len(value) >= _SHORTEST_SECRET and not re.fullmatch(r"-?\d{1,5}|-?\d*\.\d+|[\d.]+e-?\d+", value)


def _readings(text: str, keys: str) -> Iterator[Span]:
    """What is a secret under one reading or another. Of a query, the parameters whose names hold one of the `keys`."""
    yield from (found.span(1) for found in _IN_CONNECTION_STRING.finditer(text))
    for start, end in _addresses(text) if "://" in text else [(0, len(text))]:
        yield from (found.span(found.lastindex or 0) for found in _IN_QUERY[keys].finditer(text, start, end))
        is_web = text.endswith(("http://", "https://"), 0, start)
        if not start or _AT_IN_QUERY.match(text, start, end):
            continue
        # A database's user name alone is no secret, but a web server's is usually a token.
        if login := _WITH_PASSWORD.match(text, start, end) or (is_web and _USER_ALONE.match(text, start, end)):
            yield login.span(1)


def _addresses(text: str) -> Iterator[Span]:
    """From each `://` to the end of that address. In a sentence a space ends it, unless it stands in quotes."""
    fills_its_line = "\n" not in text and _BEFORE_VALUE.fullmatch(text.partition("://")[0])
    for scheme in re.finditer("://", text):
        start = scheme.end()
        end = next(
            found.start()
            for found in _NEXT_ADDRESS.finditer(text, start)
            if found[0] in ("\n", "") or not _UNFINISHED_LOGIN.fullmatch(text, start, found.start())
        )
        if not fills_its_line:
            quote = _QUOTE_BEFORE.search(text, max(0, start - 50), scheme.start())
            readings = [_WORD, _UP_TO_QUOTE[quote[1]]] if quote else [_WORD]
            end = max(next(reading.finditer(text, start, end)).end() for reading in readings)
        yield start, end


def _passwords_in(text: str) -> Iterator[str]:
    """Whole and in pieces, as they were written and decoded. An error may quote a piece as a host or a port."""
    for start, end in _readings(text, _CREDENTIAL_KEY):
        is_login, is_odbc = text.endswith("://", 0, start), text.endswith("odbc_connect=", 0, start)
        *user, secret = text[start:end].split(":", 1) if is_login else [text[start:end]]
        # A default such as `mlflow:mlflow` or `postgres://bob:postgres` is also a word that messages need.
        if is_login and (secret in user or re.search(rf"\b{re.escape(secret)}(\+\w+)?://\Z", text[:start])):
            continue
        for form in {secret, unquote(secret), unquote_plus(secret)} - {HIDDEN}:
            password = found[1] if is_odbc and (found := _IN_CONNECTION_STRING.search(form)) else form
            if not is_login:  # What follows it, such as `;Encrypt=true`, should stay in the logs.
                password = re.sub(r"[; ]\w+=[^}']*$", "", password)
            yield from filter(may_be_secret, (form, password, *_WHERE_PARSERS_CUT.split(password)))


def _forms(secret: str) -> set[str]:
    """How it may be printed: as it is, escaped, or, if it is a key of many lines, in pieces."""
    pieces = [secret, *(line.strip() for line in secret.splitlines() if len(line.strip()) >= _SHORTEST_LINE)]
    forms = ((piece, repr(piece)[1:-1], json.dumps(piece)[1:-1], " ".join(piece.split())) for piece in pieces)
    return set().union(*forms) - {""}


def _pattern(password: str) -> str:
    """One that could be part of a harmless word matches only as a word of its own, or after `%3A` or `\\n`."""
    if not password.isalpha():
        return re.escape(password)
    return rf"(?:(?<![^\W\d_])|(?<=%\w\w)|(?<=\\\w)){password}(?![^\W\d_])"


class Redactor:
    """Hides the values `from_environment`, the passwords in `uri` and `texts`, and the login of any address."""

    def __init__(self, from_environment: Mapping[str, str], uri: str | None = None, texts: Iterable[str] = ()) -> None:
        secrets = {name: value for name, value in from_environment.items() if may_be_secret(value)}
        passwords = (each for text in (uri or "", *texts, *secrets.values()) for each in _passwords_in(text))
        replacements = {form: HIDDEN for password in passwords for form in _forms(password)}
        replacements |= {form: f"${name}" for name, value in secrets.items() for form in _forms(value)}
        self._replacements = sorted(replacements.items(), key=lambda pair: -len(pair[0]))

    def __call__(self, text: str) -> str:
        for secret, replacement in self._replacements:
            if secret in text:
                is_password = replacement == HIDDEN
                text = re.sub(_pattern(secret), HIDDEN, text) if is_password else text.replace(secret, replacement)
        return without_login(text) if "://" in text else text

"""Waits when a server asks us to come back later, and keeps a server's reason for an error.

MLflow has one number of retries for every kind of failure, and we set it to 0 (see `store.py`). urllib3 then drops the
answer, with its `Retry-After` and its body. It does so in `Retry.increment`, which MLflow has no setting to replace.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from http import HTTPStatus
from typing import Any
from weakref import WeakKeyDictionary

from urllib3 import Retry
from urllib3.exceptions import InvalidHeader, MaxRetryError

_SHORTEST_PAUSE, _LONGEST_OWN_PAUSE = 0.5, 10
_LONGEST_BODY = 2000


class ServerError(Exception):
    """An answer's status and body."""


@contextlib.contextmanager
def patient_requests(seconds: float, on_pause: Callable[[float], None] | None = None) -> Iterator[None]:
    """A request that is turned away as one too many is sent again, until it has waited `seconds`.

    Only that request is repeated, so a limit of a few at a time lets the work advance. `on_pause` gets each pause's
    length as it begins.
    """
    plain_increment = Retry.increment
    waited = WeakKeyDictionary[Retry, float]()  # urllib3 carries one `Retry` from each try of a request to the next.

    def increment(retry: Retry, method: str | None = None, url: str | None = None, **details: Any) -> Retry:
        if (response := details.get("response")) is None:
            return plain_increment(retry, method, url, **details)
        so_far = waited.get(retry, 0)
        if (pause := _pause_after(response, so_far)) is None:
            try:
                return plain_increment(retry, method, url, **details)
            except MaxRetryError:
                if response.status < HTTPStatus.BAD_REQUEST or not retry.raise_on_status:
                    raise
                raise ServerError(_described(response)) from None
        if so_far + pause > seconds:
            raise ServerError(f"{_described(response)} (it asks to wait {pause:.0f} s more)")
        if on_pause:
            on_pause(pause)
        time.sleep(pause)
        response.headers.discard("Retry-After")  # Or urllib3 would wait too.
        waited[again := retry.new()] = so_far + pause
        return again

    Retry.increment = increment  # type: ignore[method-assign,assignment]
    try:
        yield
    finally:
        Retry.increment = plain_increment  # type: ignore[method-assign]


def _pause_after(response: Any, so_far: float) -> float | None:
    """None if the answer does not ask for one. Where it names no time, each pause doubles the wait."""
    if response.status in (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE):
        with contextlib.suppress(InvalidHeader):
            if (asked := Retry().get_retry_after(response)) is not None:
                return max(asked, _SHORTEST_PAUSE)
    if response.status == HTTPStatus.TOO_MANY_REQUESTS:
        return min(max(so_far, _SHORTEST_PAUSE), _LONGEST_OWN_PAUSE)
    return None


def _described(response: Any) -> str:
    with contextlib.closing(response):
        body = response.read(_LONGEST_BODY, decode_content=True).decode(errors="replace")
    return f"{response.status} {response.reason}: {body}".removesuffix(": ")

"""Sends a run's files so that one which the store does not take holds back nothing else."""

import contextlib
from collections.abc import Callable, Iterator
from http import HTTPStatus
from pathlib import Path
from typing import Any

from mlflow import MlflowClient

from exptrain.tracking.large_files import log_or_link

_MAY_PASS = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)


class Artifacts:
    def __init__(self, client: MlflowClient, run_id: str) -> None:
        self._client, self._run_id = client, run_id
        self._answered: set[tuple[str, object]] = set()
        self._errors: list[Exception] = []
        self.refused: dict[str, str] = {}
        """The store's reason, by file. Only a later `exptrain sync` offers them again."""

    def send(self, name: str, upload: Callable[[], object], version: object = None) -> bool:
        """Calls `upload`, unless the store has taken or refused this `version` of the file. Says whether it now has."""
        if (name, version) in self._answered:
            return True
        errors_before = len(self._errors)
        try:
            upload()
            self.refused.pop(name, None)
        except Exception as error:
            if reason := _refusal(error):
                self.refused[name] = reason
            else:
                self._errors.append(error)
        if is_answered := len(self._errors) == errors_before:  # `upload` may itself have sent files.
            self._answered.add((name, version))
        return is_answered

    def send_file(self, path: Path, folder: str | None = None) -> bool:
        name, stat = f"{folder}/{path.name}" if folder else path.name, path.stat()
        version = stat.st_mtime_ns, stat.st_size
        return self.send(name, lambda: log_or_link(self._client, self._run_id, path, folder), version)

    @contextlib.contextmanager
    def errors_put_off(self) -> Iterator[None]:
        """An error ends only this block. `take_error` returns it, as it does one of `send` that may pass."""
        try:
            yield
        except Exception as error:
            self._errors.append(error)

    @property
    def has_error(self) -> bool:
        return bool(self._errors)

    def take_error(self) -> Exception | None:
        errors, self._errors = self._errors, []
        return errors[0] if errors else None


def _refusal(error: Exception) -> str | None:
    """Why the store will not take the file, if asking again would not help."""
    if isinstance(error, PermissionError):
        return error.strerror
    # boto3 raises an error of its own while it handles the one that holds the response.
    response: Any = getattr(error, "response", getattr(error.__context__, "response", None))
    if isinstance(response, dict):
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        reason = response.get("Error", {}).get("Code", "")
    else:
        status, reason = getattr(response, "status_code", 0), getattr(response, "reason", "")
    return f"{status} {reason}".strip() if 400 <= status < 500 and status not in _MAY_PASS else None

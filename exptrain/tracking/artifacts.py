"""Sends a run's files so that one which the store does not take holds back nothing else."""

import contextlib
from collections.abc import Callable, Iterator
from http import HTTPStatus
from pathlib import Path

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

    def send(self, name: str, upload: Callable[[], object], version: object = None) -> None:
        """Calls `upload`, unless the store has taken or refused this `version` of the file."""
        if (name, version) in self._answered:
            return
        try:
            upload()
            self.refused.pop(name, None)
        except Exception as error:
            if not (reason := _refusal(error)):
                raise
            self.refused[name] = reason
        self._answered.add((name, version))

    def send_file(self, path: Path, folder: str | None = None) -> None:
        name, stat = f"{folder}/{path.name}" if folder else path.name, path.stat()
        version = stat.st_mtime_ns, stat.st_size
        self.send(name, lambda: log_or_link(self._client, self._run_id, path, folder), version)

    @contextlib.contextmanager
    def errors_put_off(self) -> Iterator[None]:
        """An error that may pass, such as a lost connection, ends only this block. `take_error` returns it."""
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
    response = getattr(error, "response", None)
    status = getattr(response, "status_code", 0)
    if response is None or not 400 <= status < 500 or status in _MAY_PASS:
        return None
    return f"{status} {response.reason}".strip()

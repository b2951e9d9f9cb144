"""The folders that are still to be uploaded to MLflow, each with its uploader."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mlflow import MlflowClient

from exptrain.config.secrets import without_login
from exptrain.errors import ConfigError
from exptrain.storage.folder import Folder, SweepFolder
from exptrain.storage.lock import held_lock
from exptrain.tracking.store import open_store
from exptrain.tracking.uploader import RunUploader, SweepUploader

_MOST_NAMED = 4


class UploadQueue:
    def __init__(self, uri: str) -> None:
        self._uri = uri
        self._client: MlflowClient | None = None
        self._watched: dict[Path, tuple[Folder, bool]] = {}
        self._uploaders: dict[Path, RunUploader | SweepUploader] = {}
        self._refused: dict[Path, dict[str, str]] = {}
        self.run_ids: dict[Path, str] = {}
        self.pages: dict[Path, str] = {}
        self.note: str | None = None

    def watch(self, folder: Folder, is_over: bool) -> None:
        self._watched[folder.path] = folder, is_over

    def upload(self) -> Exception | None:
        """Goes through the folders once, and returns the first error.

        A folder that fails goes to the back and ends the round, unless only its artifacts failed.
        """
        errors = list(self._round())
        return errors[0] if errors else None

    def refusals(self) -> str | None:
        """Which artifacts the store refused, and why."""
        names = list(dict.fromkeys(name for refused in self._refused.values() for name in refused))
        reasons = sorted({reason for refused in self._refused.values() for reason in refused.values()})
        more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
        return f"refused {', '.join(names[:_MOST_NAMED])}{more} ({'; '.join(reasons)})" if names else None

    def _round(self) -> Iterator[Exception]:
        for folder, is_over in list(self._watched.values()):
            try:
                error = self._upload(folder, is_over)
            except Exception as failure:
                self._watched[folder.path] = self._watched.pop(folder.path)
                yield failure
                return
            if error:
                yield error
            elif is_over:
                del self._watched[folder.path]
                self._uploaders.pop(folder.path, None)

    def _upload(self, folder: Folder, is_over: bool) -> Exception | None:
        """Returns what kept an artifact back."""
        # A run appears in MLflow once its workers have started, or it has ended.
        if not folder.is_taken or not (is_over or folder.summary().get("workers", True)):
            return None
        self._client = self._client or open_store(self._uri)
        if folder.path not in self._uploaders:
            kind: Any = SweepUploader if isinstance(folder, SweepFolder) else RunUploader
            self._uploaders[folder.path] = kind(folder, self._client, self._uri)
        uploader = self._uploaders[folder.path]
        self.run_ids[folder.path], self.note = uploader.run_id, uploader.note
        self._refused[folder.path] = uploader.artifacts.refused
        try:
            uploader.upload()
        finally:
            error = uploader.artifacts.take_error()
        self.pages[folder.path] = uploader.page
        address = {"tracking_uri": without_login(self._uri), "run_id": uploader.run_id}
        if is_over and folder.summary()["mlflow"] != address:
            with contextlib.suppress(ConfigError), held_lock(folder.path, 0):  # Else the lock's owner writes it.
                folder.write(folder.summary_name, folder.summary() | {"mlflow": address})
        return error

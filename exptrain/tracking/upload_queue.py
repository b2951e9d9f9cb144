"""The folders that are still to be uploaded to MLflow, each with its uploader."""

import contextlib
from pathlib import Path
from typing import Any

from mlflow import MlflowClient

from exptrain.config.secrets import without_login
from exptrain.errors import ConfigError
from exptrain.storage.folder import Folder, SweepFolder
from exptrain.storage.lock import held_lock
from exptrain.tracking.store import open_store
from exptrain.tracking.uploader import RunUploader, SweepUploader


class UploadQueue:
    def __init__(self, uri: str) -> None:
        self._uri = uri
        self._client: MlflowClient | None = None
        self._watched: dict[Path, tuple[Folder, bool]] = {}
        self._uploaders: dict[Path, RunUploader | SweepUploader] = {}
        self.run_ids: dict[Path, str] = {}

    def watch(self, folder: Folder, is_over: bool) -> None:
        self._watched[folder.path] = folder, is_over

    def upload(self) -> Exception | None:
        """Goes through the folders once. The first that fails goes to the back, and its error is returned."""
        for folder, is_over in list(self._watched.values()):
            try:
                self._upload(folder, is_over)
            except Exception as error:
                self._watched[folder.path] = self._watched.pop(folder.path)
                return error
            if is_over:
                del self._watched[folder.path]
                self._uploaders.pop(folder.path, None)
        return None

    def _upload(self, folder: Folder, is_over: bool) -> None:
        # A run appears in MLflow once its workers have started, or it has ended.
        if not folder.is_taken or not (is_over or folder.summary().get("workers", True)):
            return
        self._client = self._client or open_store(self._uri)
        if folder.path not in self._uploaders:
            kind: Any = SweepUploader if isinstance(folder, SweepFolder) else RunUploader
            self._uploaders[folder.path] = kind(folder, self._client, self._uri)
        uploader = self._uploaders[folder.path]
        self.run_ids[folder.path] = uploader.run_id
        uploader.upload()
        address = {"tracking_uri": without_login(self._uri), "run_id": uploader.run_id}
        if is_over and folder.summary()["mlflow"] != address:
            with contextlib.suppress(ConfigError), held_lock(folder.path, 0):  # Else the lock's owner writes it.
                folder.write(folder.summary_name, folder.summary() | {"mlflow": address})

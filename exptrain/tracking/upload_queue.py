"""Keeps a courier for each folder that is still to be delivered."""

import contextlib
import traceback
from pathlib import Path

from mlflow import MlflowClient

from exptrain.config.secrets import without_login
from exptrain.errors import ConfigError
from exptrain.storage.folder import Folder, RunFolder, SweepFolder, held_lock
from exptrain.tracking.store import open_store
from exptrain.tracking.uploader import Courier, SweepCourier


class Dispatch:
    def __init__(self, uri: str, *, log_errors: bool = True) -> None:
        self._uri, self._log_errors = uri, log_errors
        self._client: MlflowClient | None = None
        self._watched: dict[Path, tuple[Folder, bool]] = {}
        self._couriers: dict[Path, Courier | SweepCourier] = {}
        self._complaints: set[type] = set()
        self.run_ids: dict[Path, str] = {}

    def watch(self, folder: Folder, is_over: bool) -> None:
        self._watched[folder.path] = folder, is_over

    def deliver(self) -> Exception | None:
        """Goes through the folders once. The first that fails goes to the back, and its error is returned."""
        for folder, is_over in list(self._watched.values()):
            try:
                self._deliver(folder, is_over)
            except Exception as error:
                self._watched[folder.path] = self._watched.pop(folder.path)
                if self._log_errors and type(error) not in self._complaints:
                    self._complaints.add(type(error))
                    traceback.print_exc()
                return error
            if is_over:
                del self._watched[folder.path]
                self._couriers.pop(folder.path, None)
        return None

    def _deliver(self, folder: Folder, is_over: bool) -> None:
        # A run appears when it has passed its checks, or has ended.
        if not folder.is_taken or not (is_over or folder.summary().get("workers", True)):
            return
        self._client = self._client or open_store(self._uri)
        if folder.path not in self._couriers:
            assert isinstance(folder, RunFolder | SweepFolder)
            self._couriers[folder.path] = (
                Courier(folder, self._client, self._uri)
                if isinstance(folder, RunFolder)
                else SweepCourier(folder, self._client, self._uri)
            )
        courier = self._couriers[folder.path]
        self.run_ids[folder.path] = courier.run_id
        courier.deliver()
        whereabouts = {"tracking_uri": without_login(self._uri), "run_id": courier.run_id}
        if is_over and folder.summary()["mlflow"] != whereabouts:
            with contextlib.suppress(ConfigError), held_lock(folder.path, 0):  # Else its holder writes the summary.
                folder.write(folder.summary_name, folder.summary() | {"mlflow": whereabouts})

"""The process that feeds MLflow while a run trains. It may lag, or fail, without touching the run."""

import contextlib
import os
import shlex
import time
import traceback
from collections.abc import Callable
from typing import Self

from exptrain.config.secrets import Redactor, without_login
from exptrain.failure import Failure
from exptrain.flags import StopFlag
from exptrain.folder import RunFolder
from exptrain.process import Channel, Child, Done, redirect_output
from exptrain.tracking.address import resolve_uri, sqlite_path

_ROUND_SECONDS = 3
_LAST_TRIES = 3
_HURRIED_SECONDS = 3
# A run that fails at its first step may be quicker than importing MLflow and making a store.
_START_UP_SECONDS = 20


class Tracker:
    def __init__(self, folder: RunFolder, uri: str | None, stop: StopFlag, redact: Redactor) -> None:
        self._folder, self._uri, self._stop, self._redact = folder, uri, stop, redact
        self._child = Child("tracking", self._work, sign_errors=False) if uri else None
        self._started_at = time.monotonic()
        self._has_begun = False
        self._run_id: str | None = None
        self._outcome: Done | Failure | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._child:
            self._child.kill()

    def begin(self) -> None:
        """The run passed its checks and may appear in MLflow."""
        if self._child and not self._has_begun:
            self._has_begun = True
            self._child.send("begin")

    def run_id(self) -> str | None:
        self._listen(0)
        return self._run_id

    def finish(self, seconds: float, *, hurry: bool, give_up: Callable[[], bool]) -> str | None:
        """Waits a bounded time for the last delivery, and says where the run is or why it is not."""
        if not self._child or not self._uri:
            return None
        self._child.send("finish")
        if hurry:
            starting = 0 if self._stop.signal else self._started_at + _START_UP_SECONDS - time.monotonic()
            seconds = min(seconds, max(_HURRIED_SECONDS, starting if sqlite_path(self._uri) else 0))
        deadline = time.monotonic() + seconds
        while self._outcome is None and time.monotonic() < deadline and not give_up():
            self._listen(0.05)
        if isinstance(self._outcome, Done):
            return f"run {self._run_id}; see it {_how_to_look(self._uri)}"
        reason = self._redact(self._outcome.cause)[:200] if self._outcome else f"no answer in {seconds:.0f} s"
        later = shlex.join(["exptrain", "sync", str(self._folder.path)])
        return f"not all delivered to {without_login(self._uri)} ({reason}). Deliver the rest with: {later}"

    def _listen(self, seconds: float) -> None:
        while self._child and self._outcome is None and self._child.channel.connection.poll(seconds):
            message = self._child.receive()
            if isinstance(message, str):
                self._run_id = message
            else:
                self._outcome = message

    def _work(self, runner: Channel) -> None:
        assert self._uri
        self._stop.catch_signals()
        redirect_output(self._folder.logs / "tracking.log", self._redact)
        from exptrain.tracking.store import import_mlflow, open_store

        import_mlflow()
        from exptrain.tracking.courier import Courier

        courier, last_complaint = None, ""
        if sqlite_path(self._uri):
            # Making a store and the first query take seconds of a core, which is free until the workers start.
            with contextlib.suppress(Exception):
                open_store(self._uri).search_runs(["0"], max_results=1)
        tries_left = _LAST_TRIES if runner.receive() == "finish" else None
        while True:
            try:
                if courier is None:
                    courier = Courier(self._folder, open_store(self._uri), self._uri)
                    runner.send(courier.run_id)
                courier.deliver()
                if tries_left is not None:
                    return
            except Exception as error:
                if type(error).__name__ != last_complaint:
                    last_complaint = type(error).__name__
                    print(traceback.format_exc())
                if tries_left is not None and (tries_left := tries_left - 1) == 0:
                    raise
            if tries_left is not None:
                time.sleep(0.5)
            elif runner.connection.poll(_ROUND_SECONDS) and runner.receive() == "finish":
                tries_left = _LAST_TRIES


def _how_to_look(uri: str) -> str:
    if uri.startswith("http"):
        return f"at {without_login(uri)}"
    is_usual = not os.environ.get("MLFLOW_TRACKING_URI") and uri == resolve_uri(None)
    return "with: exptrain ui" + ("" if is_usual else f" --uri {shlex.quote(without_login(uri))}")

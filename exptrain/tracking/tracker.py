"""The process that uploads to MLflow while a run trains. It may lag or fail without harming the run."""

import contextlib
import math
import queue
import shlex
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

from exptrain.config.secrets import Redactor, without_login
from exptrain.storage.folder import Folder
from exptrain.system.failure import Failure
from exptrain.system.flags import StopFlag
from exptrain.system.mounts import network_file_system
from exptrain.system.process import Channel, Child, Done, redirect_output
from exptrain.system.slurm import own_job
from exptrain.tracking.address import how_to_look, promise_of, sqlite_path

_ROUND_SECONDS = 3
_LAST_TRIES = 3
_HURRIED_SECONDS = 3
# A run that fails at its first step may be quicker than importing MLflow and making a store.
_START_UP_SECONDS = 20


class _News(NamedTuple):
    """What the tracker's process tells the runner."""

    run_id: str | None = None
    note: str | None = None
    refusals: str | None = None
    page: str = ""


class _Pause(NamedTuple):
    until: float
    """By `time.monotonic`, the time before which the server wants no request."""


class Tracker:
    """One for a run, or one for a whole sweep, so that an SQLite store has a single writer."""

    def __init__(self, folder: Folder, uri: str | None, stop: StopFlag, redact: Redactor) -> None:
        self._folder, self._uri, self._stop, self._redact = folder, uri, stop, redact
        store = self._store = sqlite_path(uri or "")
        folder.logs.mkdir(exist_ok=True)
        # Other jobs may write to it from other hosts, and SQLite's locks are not safe across them.
        self._shared_over = network_file_system(store) if store and own_job() else None
        self._child = Child("tracking", self._work, sign_errors=False) if uri and not self._shared_over else None
        self._started_at = time.monotonic()
        self._news, self._paused_until = _News(), -math.inf
        self._outcome: Done | Failure | None = None

    def close(self) -> None:
        if self._child:
            self._child.kill()

    def watch(self, folder: Folder, *, is_over: bool = False) -> None:
        """From now on the folder is uploaded every few seconds, or, when it `is_over`, one last time."""
        if self._child:
            self._child.send((folder, is_over))
        elif self._shared_over and self._store and not self._store.exists():
            with contextlib.suppress(OSError):
                self._store.parent.mkdir(parents=True, exist_ok=True)
                promise_of(self._store).touch()

    def run_id(self) -> str | None:
        self._receive(0)
        return self._news.run_id

    def finish(self, seconds: float, *, hurry: bool, give_up: Callable[[], bool]) -> str | None:
        """Waits a bounded time for the last upload, and says where the run is or why it is not."""
        later = shlex.join(["exptrain", "sync", str(self._folder.path)])
        if self._shared_over:
            return (
                f"not written to {self._uri}: SQLite on {self._shared_over} is not safe from a Slurm job. "
                f"Set tracking.uri to a server, or deliver from the login node with: {later}"
            )
        if not self._child or not self._uri:
            return None
        self._child.send("finish")
        if hurry:
            starting = 0 if self._stop.signal else self._started_at + _START_UP_SECONDS - time.monotonic()
            seconds = min(seconds, max(_HURRIED_SECONDS, starting if self._store else 0))
        deadline = time.monotonic() + seconds
        while self._outcome is None and max(time.monotonic(), self._paused_until) < deadline and not give_up():
            self._receive(0.05)
        news = self._news
        if not isinstance(self._outcome, Done):
            reason = self._why_unfinished(seconds)
            return f"not all delivered to {without_login(self._uri)} ({reason}). Deliver the rest with: {later}"
        refused = news.refusals and f"The store {news.refusals}. Once it allows more, deliver the rest with: {later}"
        where = f"run {news.run_id}; see it {how_to_look(self._uri, self._folder, news.page)}"
        return "\n".join(filter(None, (where, news.note, refused)))

    def _why_unfinished(self, seconds: float) -> str:
        if isinstance(self._outcome, Failure):
            return self._redact(self._outcome.cause)[:400]
        if self._paused_until > time.monotonic() - _ROUND_SECONDS:
            return f"the server is too busy, and asks to wait longer than {seconds:.0f} s"
        return f"no answer in {seconds:.0f} s"

    def _receive(self, seconds: float) -> None:
        while self._child and self._outcome is None and self._child.channel.connection.poll(seconds):
            message = self._child.receive()
            if isinstance(message, _News):
                self._news = message
            elif isinstance(message, _Pause):
                self._paused_until = message.until
            else:
                self._outcome = message

    def _work(self, runner: Channel) -> None:
        assert self._uri
        self._stop.catch_signals()
        redirect_output(self._folder.logs / "tracking.log", self._redact)
        from exptrain.tracking.store import import_mlflow, open_store

        import_mlflow()
        from exptrain.tracking.patience import patient_requests
        from exptrain.tracking.upload_queue import UploadQueue

        if self._store:
            # Making a store and the first query take seconds of a core, which is free until the workers start.
            with contextlib.suppress(Exception):
                open_store(self._uri).search_runs(["0"], max_results=1)
        uploads, told, logged = UploadQueue(self._uri), _News(), set[type]()
        # A thread takes the messages, so that a server that does not answer never holds up the sender.
        inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=_forward, args=(runner, inbox), daemon=True).start()
        tries_left: int | None = None
        while tries_left != 0:
            with contextlib.suppress(queue.Empty):
                message = inbox.get(timeout=_ROUND_SECONDS if tries_left is None else 0.5)
                while message != "finish":
                    uploads.watch(*message)
                    message = inbox.get_nowait()
                tries_left = _LAST_TRIES
            # The runner decides when to stop waiting.
            with patient_requests(math.inf, lambda pause: runner.send(_Pause(time.monotonic() + pause))):
                error = uploads.upload()
            if error and type(error) not in logged:
                logged.add(type(error))
                traceback.print_exception(error)
            path = self._folder.path
            news = _News(uploads.run_ids.get(path), uploads.note, uploads.refusals(), uploads.pages.get(path, ""))
            if news != told:
                runner.send(told := news)
            if tries_left is not None:
                tries_left = tries_left - 1 if error else 0
        if error:
            raise error


def _forward(runner: Channel, inbox: "queue.SimpleQueue[Any]") -> None:
    for message in iter(runner.receive, "finish"):
        inbox.put(message)
    inbox.put("finish")

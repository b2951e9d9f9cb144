"""Packs runs onto the granted cores: each gets as many as it has workers, and the next starts when they are free."""

import contextlib
import os
import signal
from collections.abc import Callable
from dataclasses import dataclass

from exptrain.config.settings import Settings
from exptrain.errors import Interrupted
from exptrain.system.cores import granted_cores, limit_cores
from exptrain.system.failure import Failure
from exptrain.system.process import Child, with_messages


def cores_wanted(settings: Settings) -> int | None:
    workers, loaders = settings.strategy.workers, settings.loader.workers
    if workers is None:
        return None
    workers_are_cores = settings.choices["strategy"] in ("single", "prefetch", "auto")
    return workers + loaders if workers_are_cores else workers * ((settings.strategy.threads or 1) + loaders)


@dataclass(frozen=True)
class _Launched:
    child: Child
    cores: int


class CoreLauncher:
    """It only counts cores. Each run claims the very ones that it pins its workers to, as a run alone does."""

    def __init__(self, cores: int | None = None) -> None:
        self.cores = cores or granted_cores()
        self._running: dict[int, _Launched] = {}

    @property
    def running(self) -> list[int]:
        return list(self._running)

    @property
    def free(self) -> int:
        return self.cores - sum(launched.cores for launched in self._running.values())

    def cores_for(self, settings: Settings) -> int:
        """A run that names no number of workers takes all the cores, as it would alone."""
        return min(cores_wanted(settings) or self.cores, self.cores)

    def launch(self, number: int, cores: int, work: Callable[[], None]) -> None:
        def within_our_cores(_: object) -> None:
            limit_cores(self.cores)
            with contextlib.suppress(Interrupted):  # Its folder says so.
                work()

        self._running[number] = _Launched(Child(f"run {number}", within_our_cores, sign_errors=False), cores)

    def ended(self, seconds: float) -> dict[int, Failure | None]:
        """Waits up to `seconds` for runs to end."""
        ready = with_messages([launched.child for launched in self._running.values()], seconds)
        outcomes = {}
        for number in [number for number, launched in self._running.items() if launched.child in ready]:
            child = self._running.pop(number).child
            outcomes[number] = last if isinstance(last := child.receive(), Failure) else None
            child.kill()
        return outcomes

    def ask_to_stop(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._running[number].child.pid, signal.SIGTERM)

    def kill_all(self) -> None:
        while self._running:
            self._running.popitem()[1].child.kill()

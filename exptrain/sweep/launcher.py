"""Packs runs onto the granted cores: each gets as many as it has workers, and the next starts when they are free."""

import contextlib
import os
import signal
from collections.abc import Callable

from exptrain.config.settings import Settings
from exptrain.config.targets import strategy_declares
from exptrain.errors import Interrupted
from exptrain.system.cores import granted_cores, limit_cores
from exptrain.system.failure import Failure
from exptrain.system.process import Child, with_messages


def cores_wanted(settings: Settings) -> int | None:
    workers, loaders = settings.strategy.workers, settings.loader.workers
    if workers is None:
        return None
    workers_are_cores = strategy_declares(settings, "one_process") or strategy_declares(settings, "measures_layout")
    return workers + loaders if workers_are_cores else workers * ((settings.strategy.threads or 1) + loaders)


class CoreLauncher:
    """Only counts the cores. Each run chooses and locks the ones that it uses, as it does outside a sweep."""

    def __init__(self, cores: int | None = None) -> None:
        self.cores = cores or granted_cores()
        self.running: dict[int, Child] = {}
        self._cores_of: dict[int, int] = {}

    @property
    def free(self) -> int:
        return self.cores - sum(self._cores_of[number] for number in self.running)

    def launch(self, number: int, cores: int, work: Callable[[], None]) -> None:
        def within_our_cores(_: object) -> None:
            limit_cores(self.cores)
            with contextlib.suppress(Interrupted):  # The run's summary records it.
                work()

        self._cores_of[number] = cores
        # A run has its own handler only while it trains. With ours, a late request to prune it would stop the sweep.
        self.running[number] = Child(f"run {number}", within_our_cores, sign_errors=False, on_sigterm=lambda *_: None)

    def ended(self, seconds: float) -> dict[int, Failure | None]:
        """Waits up to `seconds` for runs to end."""
        ready = with_messages(list(self.running.values()), seconds)
        outcomes = {}
        for number in [number for number, child in self.running.items() if child in ready]:
            child = self.running.pop(number)
            outcomes[number] = last if isinstance(last := child.receive(), Failure) else None
            child.kill()
        return outcomes

    def ask_to_stop(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.running[number].pid, signal.SIGTERM)

    def kill_all(self) -> None:
        while self.running:
            self.running.popitem()[1].kill()

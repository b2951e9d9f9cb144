"""Finds the rank that has stopped making progress, and where."""

import contextlib
import faulthandler
import os
import re
import signal
import time
from pathlib import Path

import psutil

from exptrain.system import debugger
from exptrain.system.failure import Failure, users_line
from exptrain.system.flags import Pulse
from exptrain.system.process import Child, descendants

_DUMP_SIGNAL = signal.SIGUSR1
_DUMP_SECONDS = 0.3
_LONGEST_ROUND_SECONDS = 24 * 3600
_BEFORE_THE_FORK = re.compile(r"^.* in _run_child\n(?: .*\n)*", re.MULTILINE)
_FRAME = re.compile(r'File "(.+)", line (\d+) in (\S+)')


def dump_stack_on_request() -> None:
    """Into this process's log. Loaders inherit it."""
    faulthandler.enable(2)
    faulthandler.register(_DUMP_SIGNAL, 2, all_threads=False)


class Watchdog:
    def __init__(self, pulses: list[Pulse], timeout: float, *, sees_all: bool = True) -> None:
        """Unless it `sees_all` ranks, ours may be waiting for a host that makes progress, as its watchdog knows."""
        self._pulses, self._timeout, self._deadlock = pulses, timeout, timeout if sees_all else _LONGEST_ROUND_SECONDS
        self._beats = [pulse.beats for pulse in pulses]
        self._still = [0.0] * len(pulses)
        self._looked_at = time.monotonic()

    def stuck_rank(self, ranks: list[Child], working: list[int]) -> int | None:
        now = time.monotonic()
        # A long gap means that we were suspended ourselves, as by Ctrl-Z. The ranks are not to blame for it.
        elapsed, self._looked_at = min(now - self._looked_at, 1.0), now
        for rank, pulse in enumerate(self._pulses):
            is_still = pulse.beats == self._beats[rank] and not debugger.is_prompting()
            self._still[rank] = self._still[rank] + elapsed if is_still else 0.0
            self._beats[rank] = pulse.beats
        still = [rank for rank in working if self._still[rank] > self._timeout]
        culprits = [rank for rank in still if not self._pulses[rank].waiting or _is_suspended(ranks[rank])]
        if not culprits and still and all(self._still[rank] > self._deadlock for rank in working):
            culprits = sorted(still, key=lambda rank: -self._still[rank])
        return culprits[0] if culprits else None

    def failure(self, child: Child, log: Path) -> Failure:
        start = log.stat().st_size
        for pid in (*(process.pid for process in descendants(child.pid)), child.pid):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, _DUMP_SIGNAL)
                time.sleep(_DUMP_SECONDS / 10)
        time.sleep(_DUMP_SECONDS)
        with log.open("rb") as file:
            file.seek(start)
            stacks = _BEFORE_THE_FORK.sub("", file.read().decode(errors="replace"))
        place = users_line((file, int(line), function) for file, line, function in _FRAME.findall(stacks))
        return Failure(
            f"{child.name} made no progress for {self._timeout:g} s, which is trainer.timeout{place}",
            stacks,
            death=True,
        )


def _is_suspended(child: Child) -> bool:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(child.pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    return False

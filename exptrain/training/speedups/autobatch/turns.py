"""Runs samples side by side in one thread. Each goes on until it needs a value, with random numbers of its own."""

import contextlib
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from greenlet import getcurrent, greenlet


class Turns:
    def __init__(self) -> None:
        self._samples: list[greenlet] = []
        """A greenlet is true from its start until it ends."""
        self._waiting_for_earlier: set[greenlet] = set()

    def start(self, work: Callable[[], Any]) -> None:
        """Returns when `work` has ended or waits."""
        self._samples.append(sample := greenlet(work))
        sample.switch()

    def finish(self, make_calls: Callable[[], None]) -> None:
        while True:
            make_calls()
            self._samples = [sample for sample in self._samples if not sample.dead]
            if not self._samples:
                return
            for number, sample in enumerate(self._samples):
                if sample not in self._waiting_for_earlier or not any(self._samples[:number]):
                    sample.switch()

    def abandon(self) -> None:
        with torch.set_grad_enabled(torch.is_grad_enabled()):  # A sample may be unwound out of `no_grad`.
            for sample in filter(None, self._samples):
                with contextlib.suppress(Exception):
                    sample.throw()

    def wait(self) -> None:
        """Called by a sample. It goes on when all the calls that are recorded have been made."""
        with keeping_random_state():
            getcurrent().parent.switch()  # type: ignore[union-attr]

    def wait_for_earlier(self) -> None:
        """Called by a sample. It goes on when the samples before it have ended."""
        if next(filter(None, self._samples)) is not (sample := getcurrent()):
            self._waiting_for_earlier.add(sample)
            self.wait()


@contextlib.contextmanager
def keeping_random_state() -> Iterator[None]:
    states = torch.get_rng_state(), np.random.get_state(legacy=False), random.getstate()
    of_gpu = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None  # type: ignore[no-untyped-call]
    yield
    torch.set_rng_state(states[0])
    np.random.set_state(states[1])
    random.setstate(states[2])
    if of_gpu is not None:
        torch.cuda.set_rng_state(of_gpu)

"""An `IterableDataset`, read once into a file, from which any worker can then take any sample.

A stream has no position to resume from, and cannot be shared out unless each worker reads all of it.
"""

import itertools
import os
import pickle
import shutil
import tempfile
import time
from array import array
from typing import Any

from torch.utils.data import Dataset, IterableDataset

from exptrain import seeds
from exptrain.data.loading.generators import generators_of
from exptrain.data.loading.pickling import ArrayPickler
from exptrain.errors import ConfigError
from exptrain.system import debugger
from exptrain.system.process import Channel, Child, isolated_timeout

MOST_SAMPLES = 5_000_000
"""Of a stream that does not say how long it is."""

_SHARE_OF_THE_DISK, _REPORT_SECONDS = 0.8, 0.5


class Spool(Dataset[Any]):
    def __init__(self, stream: IterableDataset[Any], key: str, most: int | None, seed: int, notes: list[str]) -> None:
        self._file = tempfile.TemporaryFile(prefix="exptrain-")  # noqa: SIM115  It has no name, and goes with the run.
        self._starts = array("q", [0])
        seconds = isolated_timeout.get() or 600
        child = Child(f"reading {key}", lambda parent: self._fill(stream, key, most, seed, parent), sign_errors=False)
        try:
            while True:
                if not child.poll(seconds):
                    raise ConfigError(f"{key} gave no sample for {seconds:g} s, which is trainer.timeout.")
                if not isinstance(message := child.expect(), array):
                    break
                self._starts += message
        finally:
            child.kill()
        random = " It draws random numbers, but every epoch gets this one reading." * message
        notes.append(f"{key} is a stream: its {len(self):,} samples were read into a temporary file.{random}")

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, row: int) -> Any:
        start, end = self._starts[row], self._starts[row + 1]
        return pickle.loads(os.pread(self._file.fileno(), end - start, start))

    def _fill(self, stream: IterableDataset[Any], key: str, most: int | None, seed: int, parent: Channel) -> None:
        """Sends where the samples end, and last whether they were random."""
        debugger.take_over_from_parent()
        seeds.seed_everything(seeds.derive("stream", seed, key))
        generators = generators_of(stream).values()
        before = [generator.state() for generator in generators]
        room = _SHARE_OF_THE_DISK * shutil.disk_usage(tempfile.gettempdir()).free
        ends, written, sent_at = array("q"), 0, time.monotonic()
        for count, sample in enumerate(itertools.islice(stream, most)):
            if count == MOST_SAMPLES and not most and not hasattr(stream, "__len__"):
                raise ConfigError(f"{key} has not ended after {count:,} samples. Set data.max_samples.")
            ends.append(written := written + self._file.write(ArrayPickler.dumps(sample)))
            if written > room:
                raise ConfigError(
                    f"{count:,} samples of {key} nearly fill {tempfile.gettempdir()}. "
                    "Set data.max_samples, or TMPDIR to a larger disk."
                )
            if time.monotonic() - sent_at > _REPORT_SECONDS:
                parent.send(ends)
                ends, sent_at = array("q"), time.monotonic()
        self._file.flush()
        parent.send(ends)
        parent.send([generator.state() for generator in generators] != before)

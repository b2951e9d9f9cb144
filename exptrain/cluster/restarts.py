"""Lets a job that torchrun restarts, or Slurm requeues, find its folder again, although the name holds a time."""

import contextlib
import hashlib
import itertools
import os
from pathlib import Path
from typing import Any

from exptrain.cluster.launcher_environment import LauncherEnvironment
from exptrain.config.changes import common_to_hosts
from exptrain.storage.folder import Folder, RunFolder
from exptrain.system.files import write_atomically

_BOOKMARKS = Path("outputs/.jobs")
_runs_of_this_process = itertools.count()


class Bookmark:
    """A file that is named after the job, and holds the path of the job's folder."""

    def __init__(self, env: LauncherEnvironment, config: dict[str, Any], fixed_path: Path | None) -> None:
        run = next(_runs_of_this_process), fixed_path or common_to_hosts(config)
        of_agent = [_file(env.agent, run)] if env.agent else []
        of_job = [_file(env.slurm_job, run)] if env.slurm_job and not fixed_path else []
        # torchrun does not count the restarts that it makes when a host comes or goes.
        self._files, self._trusted = of_agent + of_job, of_agent + of_job * env.is_restart
        self._fixed = [fixed_path] if fixed_path and env.is_restart else []

    def folder(self, kind: type[Folder] = RunFolder) -> Path | None:
        noted = (Path(os.fsdecode(file.read_bytes())) for file in self._trusted if file.exists())
        return next((path for path in itertools.chain(self._fixed, noted) if kind(path).is_taken), None)

    def keep(self, folder: Path) -> None:
        with contextlib.suppress(OSError):  # A read-only working directory must not stop the run.
            for file in self._files:
                _BOOKMARKS.mkdir(parents=True, exist_ok=True)
                write_atomically(file, bytes(folder))

    def discard(self) -> None:
        for file in self._files:
            with contextlib.suppress(OSError):
                file.unlink()
                _BOOKMARKS.rmdir()


def _file(*identity: Any) -> Path:
    return _BOOKMARKS / hashlib.sha256(repr(identity).encode()).hexdigest()[:24]

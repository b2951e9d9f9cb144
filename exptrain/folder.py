"""A run's folder: the truth about the run, of which MLflow holds a copy."""

import contextlib
import errno
import fcntl
import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf

from exptrain.errors import ConfigError
from exptrain.files import as_json, write_atomically

FORMAT = 1
CHECKPOINTS_KEPT = 2

Summary = dict[str, Any]

_OURS = (
    *("summary.json", "config.yaml", "metrics.jsonl", "best.pt", "last.pt", "checkpoints", "curves.png"),
    *("environment.json", "preprocessing.json", "tracking.json"),
)


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()
        self.logs = self.path / "logs"
        self.metrics_file = self.path / "metrics.jsonl"
        self._made: list[Path] = []

    @classmethod
    def create(cls, path: Path, *, renumber: bool) -> "RunFolder":
        """With `renumber`, a name that is taken gets a number, as when two runs start in the same second."""
        for number in itertools.count(1):
            folder = cls(path if number == 1 else path.with_name(f"{path.name}-{number}"))
            folder._made = [step for step in (folder.path, *folder.path.parents) if not step.exists()]
            try:
                folder.path.mkdir(parents=True, exist_ok=not renumber)
                break
            except OSError as error:
                if not (renumber and folder.path.is_dir()):
                    raise ConfigError(f"hydra.run.dir: cannot make the folder {path}: {error.strerror}.") from None
        return folder

    @classmethod
    def open(cls, path: str | Path) -> "RunFolder":
        folder = cls(path)
        if not (folder.path / "summary.json").is_file():
            raise ConfigError(f"{path} is not a run's folder: it has no summary.json.")
        if (found := folder.summary().get("format")) != FORMAT:
            raise ConfigError(f"{path} has format {found}, and this exptrain reads format {FORMAT}. Upgrade it.")
        return folder

    def refuse_if_used(self) -> None:
        if (self.path / "summary.json").exists():
            raise ConfigError(f"{self.path} already holds a run. Choose another hydra.run.dir.")
        if taken := [name for name in _OURS if (self.path / name).exists()]:
            raise ConfigError(f"A run would overwrite {self.path / taken[0]}. Choose another hydra.run.dir.")

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The lock is the sign of life: the system frees it when the last of the run's processes has ended."""
        try:
            lock = (self.path / ".lock").open("a")
        except OSError as error:
            raise ConfigError(f"Cannot write to {self.path}: {error.strerror}.") from None
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in (errno.EAGAIN, errno.EACCES):  # Else the file system has no locks.
                    raise ConfigError(f"The run in {self.path} is still alive.") from None
            yield

    def discard(self) -> None:
        """Removes what a run that was refused had written, and nothing else."""
        for name in (
            "summary.json",
            "config.yaml",
            "environment.json",
            "logs/setup.log",
            "logs/tracking.log",
            ".lock",
        ):
            (self.path / name).unlink(missing_ok=True)
        for folder in (self.logs, *self._made):
            with contextlib.suppress(OSError):
                folder.rmdir()

    def summary(self) -> Summary:
        return self.read("summary.json")  # type: ignore[no-any-return]

    def home(self) -> Path:
        """Where the config's modules and relative paths are: where the run was started, or else here."""
        started_in = Path(self.summary()["directory"])
        return started_in if started_in.is_dir() else Path.cwd()

    def config(self) -> dict[str, Any]:
        try:
            return dict(OmegaConf.to_container(OmegaConf.load(self.path / "config.yaml")))  # type: ignore[arg-type]
        except (OSError, ValueError, yaml.YAMLError) as error:
            raise ConfigError(f"Cannot read {self.path / 'config.yaml'}: {error}") from None

    def read(self, name: str) -> Any:
        try:
            return json.loads((self.path / name).read_bytes())
        except (OSError, ValueError) as error:
            raise ConfigError(f"Cannot read {self.path / name}: {error}") from None

    def write(self, name: str, value: Any) -> None:
        write_atomically(self.path / name, f"{as_json(value, indent=2)}\n".encode())

    def write_config(self, config: dict[str, Any]) -> None:
        write_atomically(self.path / "config.yaml", OmegaConf.to_yaml(config).encode())

    def write_file(self, name: str, content: bytes) -> None:
        (self.path / name).parent.mkdir(exist_ok=True)
        write_atomically(self.path / name, content)

    def append_metrics(self, row: dict[str, Any]) -> None:
        with self.metrics_file.open("a") as file:
            file.write(as_json(row) + "\n")

    def metrics(self, offset: int = 0) -> Iterator[tuple[dict[str, Any], int]]:
        """The whole rows from a byte offset on, each with the offset of the next."""
        with contextlib.suppress(FileNotFoundError), self.metrics_file.open("rb") as file:
            file.seek(offset)
            for line in file:
                if not line.endswith(b"\n"):
                    return
                offset += len(line)
                with contextlib.suppress(ValueError):
                    yield json.loads(line), offset

    def checkpoints(self) -> list[Path]:
        """Newest first."""
        return sorted((self.path / "checkpoints").glob("step-*.pt"), reverse=True)

    def write_checkpoint(self, step: int, content: bytes) -> None:
        with self.metrics_file.open("a") as file:
            os.fsync(file.fileno())  # No checkpoint may get ahead of the record.
        name = f"step-{step:012}.pt"
        self.write_file(f"checkpoints/{name}", content)
        keep = [path for path in self.checkpoints() if path.name <= name][:CHECKPOINTS_KEPT]
        for path in set(self.checkpoints()) - set(keep):
            path.unlink()

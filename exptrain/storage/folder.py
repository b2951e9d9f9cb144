"""The folder of a run or a sweep. It is the primary record, and MLflow is filled from it."""

import contextlib
import itertools
import json
import os
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar, Self

import yaml
from omegaconf import OmegaConf

from exptrain.config.limits import check_yaml
from exptrain.errors import ConfigError
from exptrain.storage.drafts import Draft, remove_drafts
from exptrain.storage.lock import held_lock, owned_lock
from exptrain.storage.sections import LOADER, by_sections
from exptrain.system.files import as_json, write_atomically

FORMAT = 1
CHECKPOINTS_KEPT = 2
_LOCK_TIMEOUT_SECONDS = 2  # The workers of a runner that was just killed take a moment to end.
_UNWRITTEN = "unwritten_plans"

Summary = dict[str, Any]

_RUN_FILES = (
    *("summary.json", "config.yaml", "metrics.jsonl", "best.pt", "last.pt", "checkpoints", "curves.png"),
    *("environment.json", "preprocessing.json", "tracking.json", "fingerprint.json", "sweep.json", "columns.json"),
)


class Folder:
    """What the folders of runs and of sweeps have in common."""

    kind: ClassVar[str]
    summary_name: ClassVar[str]

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()
        self.logs = self.path / "logs"
        self._made: list[Path] = []

    @classmethod
    def create(cls, path: Path, *, renumber: bool) -> Self:
        """With `renumber`, a name that is taken gets a number, as when two runs start in the same second."""
        for number in itertools.count(1):
            folder = cls(path if number == 1 else path.with_name(f"{path.name}-{number}"))
            folder._made = [step for step in (folder.path, *folder.path.parents) if not step.exists()]
            try:
                folder.path.mkdir(parents=True, exist_ok=not renumber)
                break
            except OSError as error:
                if not (renumber and folder.path.is_dir()):
                    raise ConfigError(f"hydra.{cls.kind}.dir: cannot create {path}: {error.strerror}.") from None
        return folder

    @classmethod
    def open(cls, path: str | Path) -> Self:
        folder = cls(path)
        if not folder.is_ours:
            raise ConfigError(f"{path} is not a {cls.kind}'s folder: it has no {cls.summary_name} of exptrain's.")
        if (found := folder.summary().get("format")) != FORMAT:
            raise ConfigError(f"{path} has format {found}, and this exptrain reads format {FORMAT}. Upgrade it.")
        folder.mark_if_dead()
        return folder

    @property
    def is_taken(self) -> bool:
        return (self.path / self.summary_name).exists()

    @property
    def is_ours(self) -> bool:
        """Whether exptrain wrote the summary. Other programs write files of that name too."""
        summary = self.summary() if self.is_taken else None
        return isinstance(summary, dict) and {"format", "status"} <= summary.keys()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        with owned_lock(self.path, _LOCK_TIMEOUT_SECONDS):
            try:
                yield
            finally:
                remove_drafts(self.path)

    def mark_if_dead(self) -> None:
        """If the status is `running` but nobody holds the lock, the run was killed: marks it `interrupted`."""
        if self.summary()["status"] == "running":
            with contextlib.suppress(ConfigError, OSError), held_lock(self.path, 0.3) as is_exclusive:
                if is_exclusive and (summary := self.summary())["status"] == "running":
                    self.write(self.summary_name, summary | {"status": "interrupted"})

    def discard(self, *written: str) -> None:
        """After a config error, removes the files and folders that we made, and none of the user's."""
        for name in (*written, "logs/tracking.log", ".lock"):
            (self.path / name).unlink(missing_ok=True)
        for folder in (self.logs, *self._made):
            with contextlib.suppress(OSError):
                folder.rmdir()

    def summary(self) -> Summary:
        return self.read(self.summary_name)  # type: ignore[no-any-return]

    def home(self) -> Path:
        """Where the config's modules and relative paths are: where the run was started, or else here."""
        started_in = Path(self.summary()["directory"])
        return started_in if started_in.is_dir() else Path.cwd()

    def places(self) -> dict[str, str]:
        """The paths that Hydra would tell a job, by their keys."""
        home, is_member = (self.home(), self.summary().get("sweep")) if self.is_taken else (Path.cwd(), False)
        parents = map(SweepFolder, self.path.parents if is_member else ())
        sweep = next((parent.path for parent in parents if parent.is_taken), self.path)
        run_dir, sweep_dir = (
            path.relative_to(home) if path.is_relative_to(home) else path for path in (self.path, sweep)
        )
        places = {"runtime.cwd": home, "runtime.output_dir": self.path, "run.dir": run_dir, "sweep.dir": sweep_dir}
        return {key: str(path) for key, path in places.items()}

    def read(self, name: str) -> Any:
        try:
            return json.loads((self.path / name).read_bytes())
        except (OSError, ValueError) as error:
            raise ConfigError(f"Cannot read {self.path / name}: {error}") from None

    def write(self, name: str, value: Any) -> None:
        self.write_file(name, f"{as_json(value, indent=2)}\n".encode())

    def write_file(self, name: str, content: bytes | Draft) -> None:
        (self.path / name).parent.mkdir(exist_ok=True)
        if isinstance(content, Draft):
            content.move_to(self.path / name, twins=(self.path / "best.pt", self.path / "last.pt"))
        else:
            write_atomically(self.path / name, content)


class RunFolder(Folder):
    kind, summary_name = "run", "summary.json"

    @property
    def metrics_file(self) -> Path:
        return self.path / "metrics.jsonl"

    def refuse_if_used(self) -> None:
        if self.is_taken:
            resume = shlex.join(["exptrain", "resume", str(self.path)])
            raise ConfigError(f"{self.path} already holds a run. Choose another hydra.run.dir, or go on with: {resume}")
        # A lock without a summary is from a run that was killed as it began, and so is the config beside it.
        left_by_us = ("config.yaml",) if (self.path / ".lock").exists() else ()
        if taken := [name for name in _RUN_FILES if name not in left_by_us and (self.path / name).exists()]:
            raise ConfigError(f"A run would overwrite {self.path / taken[0]}. Choose another hydra.run.dir.")

    def tidy(self) -> None:
        """Removes what a crash left half written."""
        for pattern in (".*.tmp", "*/.*.tmp"):
            for path in self.path.glob(pattern):
                path.unlink()
        with self.metrics_file.open("ab") as file:
            file.truncate(max((end for _, end in self.metrics()), default=0))

    def config(self) -> dict[str, Any]:
        return self._config(lambda file: OmegaConf.to_container(OmegaConf.load(file)), yaml.SafeLoader)

    def config_to_compare(self) -> dict[str, Any]:
        """Far quicker than `config`, but a number that was edited to read `1e-3` stays text. Only for reading."""
        with contextlib.suppress(OSError):
            if config := by_sections((self.path / "config.yaml").read_bytes()):
                return config
        return self._config(lambda file: yaml.load(file.read_bytes(), LOADER), LOADER)

    def _config(self, load: Callable[[Path], Any], loader: Any) -> dict[str, Any]:
        try:
            check_yaml(self.path / "config.yaml", loader)
            return dict(load(self.path / "config.yaml"))
        except (OSError, ValueError, yaml.YAMLError) as error:
            raise ConfigError(f"Cannot read {self.path / 'config.yaml'}: {error}") from None

    def write_config(self, config: dict[str, Any]) -> None:
        self.write_file("config.yaml", OmegaConf.to_yaml(config).encode())

    def append_metrics(self, row: dict[str, Any]) -> None:
        with self.metrics_file.open("a") as file:
            file.write(as_json(row) + "\n")

    def metrics(self, offset: int = 0, *, having: str | None = None) -> Iterator[tuple[dict[str, Any], int]]:
        """The complete rows from a byte offset on, each with the offset of the next.

        Rows that do not mention the name `having` are skipped, which is far quicker than parsing them.
        """
        wanted = b"" if having is None else json.dumps(having).encode()
        with contextlib.suppress(FileNotFoundError), self.metrics_file.open("rb") as file:
            file.seek(offset)
            for line in file:
                if not line.endswith(b"\n"):
                    return
                offset += len(line)
                if wanted in line:
                    with contextlib.suppress(ValueError):
                        yield json.loads(line), offset

    def preprocessing(self) -> dict[str, Any] | None:
        """None until the run has begun."""
        return self.read("preprocessing.json") if (self.path / "preprocessing.json").exists() else None

    def checkpoints(self) -> list[Path]:
        """Newest first."""
        return sorted((self.path / "checkpoints").glob("step-*.pt"), reverse=True)

    def keep_weights(self, names: list[str]) -> None:
        for path in self.path.glob("weights/step-*.pt"):
            if path.name not in names:
                path.unlink()

    def write_checkpoint(self, step: int, content: bytes | Draft) -> None:
        with self.metrics_file.open("a") as file:
            os.fsync(file.fileno())  # After a crash, the metrics must reach as far as the checkpoint.
        name = f"step-{step:012}.pt"
        self.write_file(f"checkpoints/{name}", content)
        keep = [path for path in self.checkpoints() if path.name <= name][:CHECKPOINTS_KEPT]
        for path in set(self.checkpoints()) - set(keep):
            path.unlink()


class SweepFolder(Folder):
    """Beside the runs' folders it holds a plan for each run, written before the run starts."""

    kind, summary_name = "sweep", "sweep.json"

    def command(self) -> list[str]:
        """What followed `exptrain`, with the overrides of each `resume` since."""
        summary = self.summary()
        rerun = ["rerun", summary["rerun_of"]] if summary.get("rerun_of") else []
        config_dir = ["--config-dir", summary["config_dir"]] if summary["config_dir"] else []
        return [*rerun, "-m", *config_dir, *summary["command"]]

    def plans(self) -> Iterator[dict[str, Any]]:
        if self.is_taken and (unwritten := self.summary().get(_UNWRITTEN)):
            return iter(unwritten)
        return (self.read(f"plans/{path.name}") for path in sorted(self.path.glob("plans/*.json")))

    def plan(self, number: int) -> dict[str, Any]:
        return self.read(f"plans/{number:05}.json")  # type: ignore[no-any-return]

    def write_plan(self, plan: dict[str, Any]) -> None:
        self.write(f"plans/{plan['number']:05}.json", plan)

    def write_summary_and_plans(self, summary: Summary, plans: list[dict[str, Any]]) -> None:
        """All or nothing: the summary holds the plans until each has its file. It finishes what a crash cut short."""
        if plans := plans or summary.get(_UNWRITTEN, []):
            self.write(self.summary_name, summary | {_UNWRITTEN: plans})
        for plan in plans:
            self.write_plan(plan)
        self.write(self.summary_name, {key: value for key, value in summary.items() if key != _UNWRITTEN})

    def runs(self) -> list[RunFolder]:
        """The runs that have started."""
        folders = (RunFolder(self.path / plan["dir"]) for plan in self.plans())
        return [RunFolder.open(folder.path) for folder in folders if folder.is_taken]


def open_any(path: str | Path) -> RunFolder | SweepFolder:
    return SweepFolder.open(path) if SweepFolder(path).is_taken else RunFolder.open(path)


def is_file_checksum(key: str) -> bool:
    """Whether a key of fingerprint.json stands for a file. Format 1 spells those as `a.csv in data.path`."""
    return " in data." in key

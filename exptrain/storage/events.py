"""The messages that the supervisor and the workers send to the runner, which writes the folder and the terminal."""

import re
from dataclasses import dataclass, field
from typing import Any, Literal

from exptrain.storage.drafts import Draft


@dataclass(frozen=True)
class Prepared:
    """The config and data passed their checks, and the workers are about to start with these settings."""

    samples: dict[str, int]
    task: str
    split: str
    parameters: int
    workers: int
    threads: int
    cores: int
    transport: str
    steps_per_epoch: int
    first_step: int
    fingerprint: dict[str, Any]
    preprocessing: dict[str, Any]
    baselines: dict[str, dict[str, float]]
    notes: list[str]
    steps: int = 0
    """Of the whole run."""
    hosts: int = 1
    device: str = "cpu"
    precision: str = "fp32"
    compiled: Literal["step", "model", False] = False
    loaders: int = 0
    layouts: list[dict[str, Any]] = field(default_factory=list)
    """What `strategy=auto` measured, the chosen one first."""
    probe_s: float = 0.0
    cache_would_help: bool = False
    columns: list[dict[str, Any]] = field(default_factory=list)


@dataclass(frozen=True)
class Tick:
    step: int


@dataclass(frozen=True)
class Note:
    text: str


@dataclass(frozen=True)
class Metrics:
    step: int
    epoch: int
    values: dict[str, float]


@dataclass(frozen=True)
class Standing:
    """New values for some keys of summary.json."""

    values: dict[str, Any]


@dataclass(frozen=True)
class Predictions:
    """The numbers for the picture of the best model's predictions."""

    sketch: dict[str, Any]


@dataclass(frozen=True)
class File:
    name: str
    content: bytes | Draft


@dataclass(frozen=True)
class KeptWeights:
    """The files under weights/ that stay."""

    names: list[str]


@dataclass(frozen=True)
class Printed:
    """New output of a rank on another host, to be appended to its log."""

    log: str
    text: bytes


@dataclass(frozen=True)
class LogGrew:
    """The size of rank 0's log before its next event, which keeps its prints in order with the run's own lines."""

    size: int


@dataclass(frozen=True)
class Checkpoint:
    step: int
    content: bytes | Draft


@dataclass(frozen=True)
class Ended:
    """The training loop has returned. `finished` is False if a signal stopped it at a checkpoint."""

    finished: bool


def safe_name(name: str) -> str:
    """`name` as one piece of a metric's or a file's name, in the characters that MLflow allows."""
    return re.sub(r"[^\w. -]", "_", name).strip(". ")[:100] or "_"

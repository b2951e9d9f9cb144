"""What workers tell the runner, which alone writes the folder and the terminal."""

import re
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Prepared:
    """The config and data passed their checks. What was chosen, as the workers are about to start."""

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
    hosts: int = 1
    device: str = "cpu"
    precision: str = "fp32"
    loaders: int = 0
    layouts: list[dict[str, Any]] = field(default_factory=list)
    """What `strategy=auto` measured, the chosen one first."""
    probe_s: float = 0.0
    cache_would_help: bool = False


@dataclass(frozen=True)
class Tick:
    step: int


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
class File:
    name: str
    content: bytes


@dataclass(frozen=True)
class Printed:
    """More of the log of a rank on another host."""

    log: str
    text: bytes


@dataclass(frozen=True)
class Checkpoint:
    step: int
    content: bytes


@dataclass(frozen=True)
class Ended:
    """The loop is over: trained and tested, or else stopped by a signal at a checkpoint."""

    finished: bool


def safe_name(name: str) -> str:
    """`name` as one piece of a metric's or a file's name, in the characters that MLflow allows."""
    return re.sub(r"[^\w. -]", "_", name).strip(". ")[:100] or "_"

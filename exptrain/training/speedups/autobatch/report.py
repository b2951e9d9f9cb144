"""How many calls were joined, and what stood in the way of the others."""

import enum
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any


class Cost(enum.IntEnum):
    """What an obstacle holds up."""

    ITS_CALL = enum.auto()
    ITS_SAMPLE = enum.auto()
    LATER_SAMPLES = enum.auto()
    ALL_SAMPLES = enum.auto()


@dataclass
class Report:
    calls: int = 0
    """Of modules, and of torch's functions on their outputs."""
    joined: int = 0
    groups: int = 0
    """The calls that the joined ones became."""
    obstacles: Counter[tuple[Cost, str]] = field(default_factory=Counter)

    def add(self, other: "Report") -> None:
        self.calls, self.joined = self.calls + other.calls, self.joined + other.joined
        self.groups += other.groups
        self.obstacles.update(other.obstacles)

    def add_group(self, size: int, module: str | None) -> None:
        self.calls += size
        if size > 1:
            self.joined, self.groups = self.joined + size, self.groups + 1
        elif module is not None:
            self.obstacles[Cost.ITS_CALL, f"{named(module)} finds no like call, as when shapes are unlike"] += 1

    def add_obstacle(self, cost: Cost, text: str) -> None:
        self.calls += 1
        self.obstacles[cost, text] += 1


def named(module: str) -> str:
    return f"the module {module}" if module else "the model's own code"


def as_summary(of_ranks: Sequence[Report]) -> dict[str, Any]:
    total = Report()
    for report in of_ranks:
        total.add(report)
    worst = max(total.obstacles, key=lambda key: (key[0], total.obstacles[key]), default=None)
    if worst and worst[0] is Cost.ITS_CALL and total.joined > 0.9 * total.calls:
        worst = None  # The longest sample's last calls are always alone.
    counts = {"calls": total.calls, "joined": total.joined, "groups": total.groups}
    return counts | {"obstacle": worst and worst[1], "obstacle_count": total.obstacles[worst] if worst else 0}

"""What one rank has trained on, and where its time went."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

Sums = dict[str, tuple[float, float]]
"""By name, a total and the weight that it was taken over."""


def summed(several: list[Sums]) -> Sums:
    totals: Sums = {}
    for name, (total, weight) in (item for sums in several for item in sums.items()):
        before = totals.get(name, (0.0, 0.0))
        totals[name] = before[0] + total, before[1] + weight
    return totals


@dataclass
class Meter:
    samples: int = 0
    load_s: float = 0.0
    wait_s: float = 0.0
    train_s: float = 0.0
    """All the time spent in rounds: loading, computing and waiting."""
    loss: float = 0.0
    """The sum since the losses were last logged."""
    weight: float = 0.0
    further: Sums = field(default_factory=dict)
    """Likewise, of the other values that `task.step` returned."""

    def add(self, samples: int, loss: float, weight: float, further: Mapping[str, float], phase: str = "") -> None:
        """`loss` is a sum, and the `further` values are means. Those of a phase are all kept under its name."""
        self.samples += samples
        if not phase:
            self.loss, self.weight = self.loss + loss, self.weight + weight
        if (further or phase) and weight:
            sums = {name: (value * weight, weight) for name, value in further.items()}
            sums = (
                {f"{phase}/{name}": one for name, one in ({"loss": (loss, weight)} | sums).items()} if phase else sums
            )
            self.further = summed([self.further, sums])

    def loss_of(self, phase: str) -> tuple[float, float]:
        """The sum, and its weight."""
        return self.further.get(f"{phase}/loss", (0.0, 0.0)) if phase else (self.loss, self.weight)

    def clear_losses(self) -> None:
        self.loss, self.weight, self.further = 0.0, 0.0, {}

    def add_losses(self, other: "Meter", sign: int = 1) -> None:
        self.loss, self.weight = self.loss + sign * other.loss, self.weight + sign * other.weight
        self.further = summed([self.further, {name: (sign * a, sign * b) for name, (a, b) in other.further.items()}])

    def restore(self, saved: list[dict[str, Any]]) -> None:
        """Restores this rank's meter, the first in `saved`. The others are those of ranks that no longer exist."""
        if saved:
            self.load_s, self.wait_s, self.train_s = (saved[0][name] for name in ("load_s", "wait_s", "train_s"))
        self.samples, self.loss, self.weight = (sum(m[name] for m in saved) for name in ("samples", "loss", "weight"))
        self.further = summed([meter.get("further", {}) for meter in saved])

    def forget_samples_since(self, earlier: "Meter") -> None:
        """For work that is thrown away. Its time still counts."""
        self.samples, self.loss, self.weight = earlier.samples, earlier.loss, earlier.weight
        self.further = earlier.further

    def as_summary(self, rank: int) -> dict[str, float]:
        compute_s = max(self.train_s - self.load_s - self.wait_s, 0.0)
        seconds = {"load_s": self.load_s, "compute_s": compute_s, "wait_s": self.wait_s}
        return {"rank": rank, "samples": self.samples} | {name: round(value, 4) for name, value in seconds.items()}

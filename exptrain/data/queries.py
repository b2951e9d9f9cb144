"""What a reader returns for `exptrain predict`.

A reader that can predict has, beside `read`, a function

    def read_queries(source: str, output: Path, fitted: Fitted, **its_config_keys) -> Queries

which prepares `source` as the training data was prepared, and refuses at once an `output` that it cannot write.
Its further arguments are filled from the run's `data.*` keys of the same names.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor


class WholeBatch(NamedTuple):
    """A batch as training had it, perhaps with targets. `predict` picks from it what the model takes."""

    batch: Any


@dataclass(frozen=True)
class Queries:
    """The inputs to predict from, and how to write the predictions."""

    inputs: Iterable[Any]
    """What the model is called with, in turn: batches, or single samples under `loader.collate=false`."""
    write: Callable[[Iterable[Tensor]], int]
    """Writes the model's predictions, one for each input, in the user's own terms, and returns how many.

    They are probabilities for `classification` (in dimension 1) and `binary`, and else the model's own outputs.
    """
    notes: list[str] = field(default_factory=list)

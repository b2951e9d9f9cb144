"""The hosts of a run. With one, which is the usual case, nothing here does anything."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from exptrain.errors import ExptrainError

if TYPE_CHECKING:
    from torch.distributed import Store

T = TypeVar("T")


@dataclass(frozen=True)
class End:
    exit_status: int = 0
    cause: str = ""
    details: str = ""


class Hosts:
    """Numbered from the leader, which holds the folder. All must call `gather` and `from_leader` in the same order."""

    def __init__(self, workers: int | None = None) -> None:
        self.index, self.names = 0, ["this host"]
        self.workers = workers
        """How many the launcher asks of this host."""
        self.interface = ""
        """The network interface that leads to the others."""

    @property
    def count(self) -> int:
        return len(self.names)

    @property
    def leads(self) -> bool:
        return self.index == 0

    def gather(self, value: T) -> list[T]:
        """Every host's value, which must be JSON."""
        return [value]

    def from_leader(self, make: Callable[[], T]) -> T:
        """What `make` returns on the leader: tensors and plain values."""
        return make()

    def store(self) -> "Store":
        """Where gloo's processes find each other."""
        raise NotImplementedError

    def tell_end(self, error: ExptrainError | None) -> None:
        """How the run ended here. The first host to tell is the one that the others hear."""

    def heard_end(self, *, suspicious: bool = False) -> End | None:
        """The end that a host has told, or the loss of one. `suspicious` waits a moment, and judges sooner."""
        return None

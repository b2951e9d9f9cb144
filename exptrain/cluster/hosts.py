"""Communication between the hosts of a run. This base class is the usual case, one host, and does nothing."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from exptrain.errors import ExptrainError

if TYPE_CHECKING:
    from torch.distributed import Store

T = TypeVar("T")


@dataclass(frozen=True)
class End:
    """How the run ended on some host."""

    exit_status: int = 0
    cause: str = ""
    details: str = ""


class Hosts:
    """Host 0 is the leader and has the run's folder. All must call `gather` and `from_leader` in the same order."""

    def __init__(self, workers: int | None = None) -> None:
        self.index, self.names = 0, ["this host"]
        self.workers = workers
        """The number of workers that the launcher asks for on this host."""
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
        """Tells the other hosts how the run ended here. If several hosts do, the first counts."""

    def heard_end(self, *, suspicious: bool = False) -> End | None:
        """Whether some host has ended the run or is lost. `suspicious` waits, and counts a short silence as a loss."""
        return None

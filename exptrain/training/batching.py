"""The arithmetic of cutting an epoch into batches, and a batch into shares."""

from dataclasses import dataclass

from torch import Tensor

from exptrain.world.base import share


@dataclass(frozen=True)
class Batching:
    size: int
    least_batch: int = 1
    """A last batch with fewer samples than this joins the batch before it."""
    least_share: int = 1
    """No share, and no micro-batch, is cut smaller than this."""

    def count(self, samples: int) -> int:
        full, rest = divmod(samples, self.size)
        return max(full + (rest >= self.least_batch), 1)

    def span(self, samples: int, index: int) -> range:
        """The positions of a batch in an epoch's order. The last batch takes all that remain."""
        return range(index * self.size, samples if index == self.count(samples) - 1 else (index + 1) * self.size)

    def rows(self, order: Tensor, index: int, rank: int = 0, ranks: int = 1) -> Tensor:
        """The rows of a batch, or of one rank's share of it, which may be empty."""
        span = self.span(order.shape[0], index)
        busy = self.parts(len(span), ranks)
        ours = span[share(len(span), rank, busy)] if rank < busy else span[:0]
        return order[ours.start : ours.stop]

    def sizes(self, samples: int, most: int) -> set[int]:
        """The sizes of the parts that so many samples are cut into."""
        parts = self.parts(samples, most)
        return {samples // parts, -(-samples // parts)}

    def parts(self, samples: int, most: int) -> int:
        """Into how many parts so many samples are cut."""
        return max(min(most, samples // self.least_share), 1)

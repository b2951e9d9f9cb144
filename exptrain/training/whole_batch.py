"""`task.whole_batch`: the loss gets the outputs and targets of the whole batch, though each rank computes only some."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from exptrain.errors import TrainingError
from exptrain.tasks.base import Loss
from exptrain.training.feed import Batch
from exptrain.training.step import Gradients
from exptrain.world.base import World


@dataclass
class WholeBatchGradients(Gradients):
    """Every rank computes the same loss, and goes backward through its own outputs. The merge adds up the rest."""

    world: World = field(default_factory=World)
    before_gathering: Callable[[], None] = lambda: None

    def backward(self, batch: Batch, *, whole: int, step: int, stream: int = 0) -> float:
        pairs = []
        for content, _ in self.micro_batches(batch, step, stream):
            with self.autocast():
                pairs.append(self.task.predict(self.model, content))
            self.pulse.beat()
        self.before_gathering()
        pairs = self._of_all_ranks(pairs)
        if not batch.rows.numel():
            return 0.0
        if len({(prediction.shape[1:], target.shape[1:]) for prediction, target in pairs}) > 1:
            raise TrainingError(
                "task.whole_batch joins the outputs of a batch's shares, but their shapes differ. "
                "Pad all batches to one length, or use strategy=single"
            )
        predictions, targets = (torch.cat(side) for side in zip(*pairs, strict=True))
        with self.autocast():
            loss = Loss(*self.task.compare(predictions, targets, whole))
        if loss.weight and loss.value.requires_grad:
            loss.value.backward()  # type: ignore[no-untyped-call]
        self.record(loss, batch.rows.numel(), step, part=batch.rows.numel() / whole)
        return batch.rows.numel()

    def _of_all_ranks(self, pairs: list[Any]) -> list[Any]:
        if self.world.size == 1:
            return pairs
        sent = [[tensor.detach().cpu().numpy() for tensor in pair] for pair in pairs]
        device = pairs[0][0].device if pairs else None

        def received(arrays: Any) -> list[Tensor]:
            return [torch.as_tensor(array, device=device) for array in arrays]

        ranks = enumerate(self.world.all_gather(sent))
        return [pair for rank, some in ranks for pair in (pairs if rank == self.world.rank else map(received, some))]

"""Yes or no, for one label or for several."""

from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor, nn

from exptrain.tasks.base import Tally, Task, checked, matched, ratio


class Binary(Task):
    modes: ClassVar = {"loss": "min", "accuracy": "max", "f1": "max"}

    def default_loss(self) -> Callable[..., Tensor]:
        return nn.BCELoss() if self.probabilities else nn.BCEWithLogitsLoss()

    def align(self, prediction: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        prediction, target = matched(prediction, target, batched=self.batched)
        lowest, highest = target.aminmax()

        def complaint() -> str:
            return f"task=binary needs targets from 0 to 1, but they reach from {lowest:g} to {highest:g}."

        return checked(prediction, (lowest < 0) | (highest > 1), complaint), target

    def for_user_metrics(self, prediction: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """torchmetrics would take a batch of small logits for probabilities."""
        return prediction if self.probabilities else prediction.sigmoid(), (target > 0.5).long()

    def tally(self, prediction: Tensor, target: Tensor) -> Tally:
        said, true = prediction > (0.5 if self.probabilities else 0.0), target > 0.5
        return {"hits": int((said & true).sum()), "wrong": int((said != true).sum()), "labels": target.numel()}

    def summarize(self, tally: Tally) -> dict[str, float]:
        """Over all labels of all samples: F1 is scikit-learn's micro average."""
        hits, wrong = tally["hits"], tally["wrong"]
        return {"accuracy": 1 - ratio(wrong, tally["labels"]), "f1": 2 * hits / max(2 * hits + wrong, 1)}

    def compare(self, prediction: Tensor, target: Tensor, count: int) -> tuple[Tensor, float]:
        if not prediction.is_cuda:
            return super().compare(prediction, target, count)
        with torch.autocast("cuda", enabled=False):  # It refuses BCELoss, even on fp32 values.
            return super().compare(prediction, target, count)

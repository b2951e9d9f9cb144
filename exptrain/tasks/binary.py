"""Yes or no, for one label or for several."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from exptrain.tasks.base import PAIRS, Baselines, Pairs, Tally, Task, checked, matched, ratio


@dataclass(frozen=True)
class Ones:
    """How often each label is 1. Targets that differ in length count as one label."""

    of_label: np.ndarray

    def __add__(self, other: "Ones") -> "Ones":
        ours, theirs = self.of_label, other.of_label
        return Ones(ours + theirs if len(ours) == len(theirs) else ours.sum(keepdims=True) + theirs.sum())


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
        of_label = true if true.ndim == 2 and self.batched else true.reshape(-1, 1)
        counts = {"hits": int((said & true).sum()), "wrong": int((said != true).sum()), "labels": target.numel()}
        is_one_label = true.ndim == 1 or true.shape[-1] == 1 or (true.ndim > 3 and true.shape[1] == 1)
        pairs = {None: Pairs(true.cpu().numpy(), said.cpu().numpy(), outputs=2)} if is_one_label else {}
        return counts | {"ones": Ones(of_label.sum(0).cpu().numpy()), PAIRS: pairs}

    def of_constant(self, tally: Tally) -> Baselines:
        ones, training = tally["ones"].of_label, self.data.train.held_targets()
        each = tally["labels"] // len(ones)
        says_yes = 2 * ones > each
        if training is not None and training[:1].numel() == len(ones):
            says_yes = (training > 0.5).reshape(-1, len(ones)).double().mean(0).numpy() > 0.5
        wrong = int(np.where(says_yes, each - ones, ones).sum())
        return {"majority_class": self.summarize(tally | {"hits": int(ones[says_yes].sum()), "wrong": wrong})}

    def summarize(self, tally: Tally) -> dict[str, float]:
        """Over all labels of all samples: F1 is scikit-learn's micro average."""
        hits, wrong = tally["hits"], tally["wrong"]
        return {"accuracy": 1 - ratio(wrong, tally["labels"]), "f1": 2 * hits / max(2 * hits + wrong, 1)}

    def compare(self, prediction: Tensor, target: Tensor, count: int) -> tuple[Tensor, float]:
        if not prediction.is_cuda:
            return super().compare(prediction, target, count)
        with torch.autocast("cuda", enabled=False):  # It refuses BCELoss, even on fp32 values.
            return super().compare(prediction, target, count)

"""The `task.step` of `data=trees`: it learns from every labelled node, and is scored at the root."""

from torch import Tensor, nn
from torch.nn import functional

from exptrain.data.trees import UNLABELLED
from exptrain.tasks.base import mismatch


def step(model: nn.Module, batch: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
    """A tree's loss is the mean over its nodes, so all trees weigh the same, in the loss as in the accuracy."""
    nodes, labels = batch
    scores = model(nodes)
    if scores.shape[:1] + scores.shape[2:] != labels.shape:
        raise mismatch(scores, labels, "data=trees needs each node's scores in dimension 1. Try model=tree_lstm.")
    losses = functional.cross_entropy(scores, labels, ignore_index=UNLABELLED, reduction="none")
    return {
        "loss": (losses.sum(-1) / (labels != UNLABELLED).sum(-1)).mean(),
        "accuracy": (scores.argmax(1) == labels)[..., 0].double().mean(),
    }

"""One class for each sample, or for each pixel or position in it."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from exptrain.data.base import Data
from exptrain.errors import ConfigError
from exptrain.tasks.base import PAIRS, Baselines, Pairs, Tally, Task, as_number, checked, mismatch, ratio

IGNORED_LABEL = -100
_FASTER_AS_LIST = 256
_NO_CLASSES = "task=classification needs whole numbers as targets. Try task=regression."
_NO_SHARES = (
    "task=classification needs one class for each sample, or shares that sum to 1. "
    "For several labels use task=binary, and for numbers task=regression."
)


class ProbabilityLoss(nn.CrossEntropyLoss):
    """Cross-entropy for a model that ends in a softmax."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        logarithms = input.clamp(min=torch.finfo(input.dtype).tiny).log()
        if target.is_floating_point():
            return -(target * logarithms).sum(1).mean()
        return functional.nll_loss(logarithms, target)


class ClassCounts(dict[int, int]):
    """`Counter` would take a Python step for each class in the total, for each batch of a language model."""

    def __add__(self, other: "ClassCounts") -> "ClassCounts":
        total = ClassCounts(self)
        total.update({label: self.get(label, 0) + count for label, count in other.items()})
        return total


def loss_option(criterion: Any, name: str, default: Any) -> Any:
    """An argument of a loss, be it a module or a function with its arguments bound."""
    if isinstance(criterion, functools.partial):
        return criterion.keywords.get(name, default)
    return getattr(criterion, name, default)


class Classification(Task):
    modes: ClassVar = {"loss": "min", "accuracy": "max"}

    def __init__(self, data: Data, loss: Callable[..., Tensor] | None, *, probabilities: bool, batched: bool) -> None:
        super().__init__(data, loss, probabilities=probabilities, batched=batched)
        self._ignored: int = loss_option(self.criterion, "ignore_index", IGNORED_LABEL)
        is_module = isinstance(self.criterion, nn.CrossEntropyLoss | nn.NLLLoss)
        function = getattr(self.criterion, "func", None)
        self._skips_and_weighs = is_module or function in (functional.cross_entropy, functional.nll_loss)

    def default_loss(self) -> Callable[..., Tensor]:
        return ProbabilityLoss() if self.probabilities else nn.CrossEntropyLoss()

    def align(self, prediction: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        if not self.batched:
            prediction, target = _one_sample(prediction, target)
        if prediction.ndim < 2 or prediction.shape[1] < 2:
            raise mismatch(
                prediction,
                target,
                "task=classification needs a score for each class, in dimension 1. For one score use task=binary.",
            )
        if target.shape == prediction.shape:
            are_no_shares = (target.min() < 0) | ~target.sum(1).sub(1).abs().le(1e-2).all()
            return checked(prediction, are_no_shares, lambda: _NO_SHARES), target.to(prediction.dtype)
        wanted = prediction.shape[:1] + prediction.shape[2:]
        if target.shape != wanted:
            if target.shape not in ((*wanted, 1), (wanted[0], 1, *wanted[1:])):
                raise mismatch(prediction, target, "task=classification needs the classes in dimension 1.")
            target = target.reshape(wanted)
        if target.is_floating_point():
            prediction = checked(prediction, target.frac().ne(0).any(), lambda: _NO_CLASSES)
        return prediction, target.long()

    def weight(self, target: Tensor, count: int) -> float:
        """What torch's own losses divide by. Any other loss is taken to be a mean over the samples."""
        if not self._skips_and_weighs or target.is_floating_point():
            return count
        if (class_weights := loss_option(self.criterion, "weight", None)) is not None:
            counted = target != self._ignored
            return as_number((class_weights[target * counted] * counted).sum())
        if target.ndim == 1 and target.shape[0] <= _FASTER_AS_LIST and not torch.compiler.is_compiling():
            return target.shape[0] - target.tolist().count(self._ignored)
        return as_number((target != self._ignored).count_nonzero())

    def tally(self, prediction: Tensor, target: Tensor) -> Tally:
        labels = target.argmax(1) if target.is_floating_point() else target
        return self.tally_labels(prediction.argmax(1), labels, prediction.shape[1])

    def tally_labels(self, said: Tensor, labels: Tensor, outputs: int | None = None) -> Tally:
        counted = labels != self._ignored
        said, labels = said[counted], labels[counted]
        classes, counts = (values.tolist() for values in labels.unique(return_counts=True))
        of_class = ClassCounts(zip(classes, counts, strict=True))
        tally = {"correct": int(said.eq(labels).sum()), "labels": sum(counts), "of_class": of_class}
        return tally | {PAIRS: {None: Pairs(labels.long().cpu().numpy(), said.cpu().numpy(), outputs=outputs)}}

    def of_constant(self, tally: Tally) -> Baselines:
        if not (counts := tally["of_class"]):
            return {}
        commonest, training = max(counts, key=counts.get), self.data.train.held_targets()
        if training is not None and training.numel() == len(training) and (training != self._ignored).any():
            classes, in_training = training[training != self._ignored].unique(return_counts=True)
            # The training labels may not be those of the tally, if a collate function changes them.
            commonest = classes[in_training.argmax()].item() if counts.keys() & classes.tolist() else commonest
        return {"majority_class": {"accuracy": counts.get(commonest, 0) / tally["labels"]}}

    def summarize(self, tally: Tally) -> dict[str, float]:
        return {"accuracy": ratio(tally["correct"], tally["labels"])}

    def compare(self, prediction: Tensor, target: Tensor, count: int) -> tuple[Tensor, float]:
        try:
            if not target.is_cpu and self._skips_and_weighs and not target.is_floating_point():
                self._check_labels(target, prediction.shape[1])
            return super().compare(prediction, target, count)
        except IndexError as error:
            raise ConfigError(
                f"{error} The model has {prediction.shape[1]} outputs. If the labels do not count from 0, "
                "set data.classes=scan to map them to outputs."
            ) from error

    def _check_labels(self, target: Tensor, classes: int) -> None:
        """A GPU would only say that an assertion failed, and some calls later."""
        wrong = ((target < 0) | (target >= classes)) & (target != self._ignored)
        if wrong.any():
            raise IndexError(f"Target {int(target[wrong][0])} is out of bounds.")


def _one_sample(prediction: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Scores for each of a sample's nodes are a batch already; any others become a batch of one."""
    if prediction.ndim == 2 and len(prediction) == target.numel():
        return prediction, target.reshape(-1)
    has_batch_dimension = len(prediction) == 1 and prediction.ndim == target.ndim + 2
    return prediction if has_batch_dimension else prediction[None], target[None]

"""What all tasks share."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from exptrain.data.base import Data
from exptrain.data.samples import is_graph, target_of
from exptrain.errors import ConfigError
from exptrain.tasks.calling import prediction_of

Tally = dict[str, Any]
"""Sums over some samples. Tallies add up key by key, so metrics are exact however the samples are shared out."""
Baselines = dict[str, dict[str, float]]
FITTING = "usual metrics"
"""The key in a tally of what usual_metrics.py adds up."""
PAIRS = "predictions and targets"
"""The key in a batch's tally of its `Pairs`, by the reading of usual_metrics.py or under None. They do not add up."""
Observer = Callable[[Tensor, Tensor], None]
"""Is called with the predictions and the targets of each batch that is evaluated."""


class Position(NamedTuple):
    """Where a run is, for a `task.step` that asks."""

    step: int = 0
    """The steps taken so far."""
    epoch: int = 1
    index: int = 0  # type: ignore[assignment]
    """The batch's place in its pass."""


class Pairs(NamedTuple):
    """What a picture of the predictions is made from: classes, or numbers with the target's columns last."""

    truth: np.ndarray
    prediction: np.ndarray
    are_numbers: bool = False
    outputs: int | None = None
    """The number of classes, if the predictions tell it."""


class Loss(NamedTuple):
    value: Tensor
    weight: float
    """What the mean was taken over: samples, tokens, or the sum of their class weights."""
    further: Mapping[str, float] = {}
    """Other means to log, with the same weight."""


def add_tallies(total: Tally, more: Tally) -> Tally:
    added = {name: total[name] + value if name in total else value for name, value in more.items() if name != PAIRS}
    return total | added


class Task:
    """`loss(model(input), target)`."""

    modes: ClassVar[dict[str, str]] = {"loss": "min"}
    """The metrics, and whether the best of each is its minimum or its maximum."""

    position = Position()
    prediction_key: str | None = None
    for_dicts: "Task | None" = None
    """Takes the batches that are dicts. A collate function decides that, so only a batch tells."""

    def __init__(self, data: Data, loss: Callable[..., Tensor] | None, *, probabilities: bool, batched: bool) -> None:
        self.data, self.probabilities, self.batched = data, probabilities, batched
        self.criterion = self.default_loss() if loss is None else loss
        keywords = getattr(self.criterion, "keywords", {})
        self.sums = getattr(self.criterion, "reduction", keywords.get("reduction")) == "sum"
        """Whether the loss is a sum over the samples, not a mean."""

    @property
    def uses_position(self) -> bool:
        return False

    def move_to(self, device: torch.device) -> None:
        """Moves what the loss holds, such as class weights."""
        if isinstance(self.criterion, nn.Module):
            self.criterion.to(device)
        elif isinstance(self.criterion, functools.partial):
            bound = self.criterion.keywords
            bound.update(
                {name: value.to(device) for name, value in bound.items() if isinstance(value, Tensor | nn.Module)}
            )

    def loss(self, model: nn.Module, batch: Any, count: int) -> Loss:
        """The loss on a batch of `count` samples."""
        if self.for_dicts and isinstance(batch, Mapping):
            return self.for_dicts.loss(model, batch, count)
        prediction, target = self.predict(model, batch)
        return Loss(*self.compare(prediction, target, self._items(batch, target, count)))

    def measure(self, model: nn.Module, batch: Any, count: int, observer: Observer | None = None) -> Tally:
        if self.for_dicts and isinstance(batch, Mapping):
            return self.for_dicts.measure(model, batch, count, observer)
        prediction, target = self.predict(model, batch)
        return self.score(prediction, target, self._items(batch, target, count), observer)

    def score(self, prediction: Tensor, target: Tensor, count: int, observer: Observer | None) -> Tally:
        if observer:
            observer(*self.for_user_metrics(prediction.cpu(), target.cpu()))
        loss, weight = self.compare(prediction, target, count)
        return {"loss": self.total(loss.item(), weight), "weight": weight, **self.tally(prediction, target)}

    def metrics(self, tally: Tally) -> dict[str, float]:
        task = self.for_dicts if self.for_dicts and FITTING in tally else self
        return {"loss": ratio(tally["loss"], tally["weight"]), **task.summarize(tally)}

    def baselines(self, tally: Tally) -> Baselines:
        """What a model that ignores its inputs would score on the samples of `tally`."""
        return self.for_dicts.baselines(tally) if self.for_dicts and FITTING in tally else self.of_constant(tally)

    def of_constant(self, tally: Tally) -> Baselines:
        """The constant comes from the training targets if they are held, and else from those in `tally`."""
        return {}

    def total(self, loss: float, weight: float) -> float:
        """A loss as a sum. A mean over no weight is NaN, and adds nothing."""
        return 0.0 if not weight else loss if self.sums else loss * weight

    def default_loss(self) -> Callable[..., Tensor]:
        raise NotImplementedError

    def align(self, prediction: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Both in the shapes and types that the loss takes. Never by broadcasting."""
        raise NotImplementedError

    def weight(self, target: Tensor, count: int) -> float:
        return count

    def for_user_metrics(self, prediction: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """As the user's metrics expect them."""
        return prediction, target

    def tally(self, prediction: Tensor, target: Tensor) -> Tally:
        return {}

    def summarize(self, tally: Tally) -> dict[str, float]:
        return {}

    def predict(self, model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
        if not isinstance(batch, tuple | list) or len(batch) != 2:
            if self.for_dicts and isinstance(batch, Mapping):
                return self.for_dicts.predict(model, batch)
            batch = _graph_and_target(batch)
        prediction = model(batch[0])
        if self.prediction_key or not isinstance(prediction, Tensor):
            prediction = prediction_of(prediction, self.prediction_key)
        if prediction.dtype == torch.bfloat16:
            prediction = prediction.float()
        target = batch[1]
        if not isinstance(target, Tensor):
            target = as_tensor(target, self.batched).to(prediction.device)
        return self.align(prediction, target)

    def compare(self, prediction: Tensor, target: Tensor, count: int) -> tuple[Tensor, float]:
        loss = self.criterion(prediction, target)
        if loss.numel() != 1:
            raise ConfigError(f"task.loss gave {loss.numel()} values, not one. Use reduction=mean or sum.")
        return loss, count if self.sums else self.weight(target, count)

    def _items(self, batch: Any, target: Tensor, count: int) -> int:
        """What a mean loss is over. Graphs may have a target for each node."""
        return len(target) if not isinstance(batch, tuple | list) and self.batched and not self.sums else count


def _graph_and_target(batch: Any) -> tuple[Any, Any]:
    if not is_graph(batch) or target_of(batch) is None:
        raise ConfigError(
            "Each sample must be a pair (input, target), a dict, or a graph with `y`. For other samples, set task.step."
        )
    if "train_mask" in batch:
        raise ConfigError("The graph has masks. Set task.step to a function that takes the loss of the masked nodes.")
    return batch, batch.y


def as_number(value: Any) -> float:
    """While a step is being compiled a tensor stays one, since its value is not known yet."""
    if isinstance(value, Tensor) and torch.compiler.is_compiling():
        return value  # type: ignore[return-value]
    return value.item() if hasattr(value, "item") else value  # type: ignore[no-any-return]


def checked(prediction: Tensor, is_wrong: Tensor, complaint: Callable[[], str]) -> Tensor:
    """A compiled step cannot raise. Its loss becomes NaN, and the step is taken again by eager code, which does."""
    if torch.compiler.is_compiling():
        return prediction + torch.where(is_wrong, torch.nan, 0.0)
    if is_wrong:
        raise ConfigError(complaint())
    return prediction


def ratio(total: float, weight: float) -> float:
    return float(total / weight) if weight else float("nan")


def mismatch(prediction: Tensor, target: Tensor, expected: str) -> ConfigError:
    return ConfigError(
        f"The model's output has the shape {list(prediction.shape)} and the target {list(target.shape)}. {expected}"
    )


def matched(prediction: Tensor, target: Tensor, *, batched: bool) -> tuple[Tensor, Tensor]:
    """Two tensors that are compared element by element. A trailing dimension of 1 is matched to the target."""
    if prediction.shape != target.shape:
        longer, shorter = sorted((prediction.shape, target.shape), key=len, reverse=True)
        is_batch_of_one = not batched and longer in ((1, *shorter), (1, *shorter, 1))
        if longer != (*shorter, 1) and not is_batch_of_one:
            raise mismatch(prediction, target, "They must be equal, but for a trailing dimension of 1.")
        prediction = prediction.reshape(target.shape)
    if not batched:
        prediction, target = prediction[None], target[None]
    return prediction, target.to(prediction.dtype)


def as_tensor(target: Any, batched: bool) -> Tensor:
    # Collating samples whose target is a list gives a tensor for each place in the list.
    if batched and isinstance(target, list | tuple) and all(isinstance(item, Tensor | list) for item in target):
        return torch.stack([item if isinstance(item, Tensor) else as_tensor(item, True) for item in target], 1)
    try:
        return torch.from_numpy(np.asarray(target))
    except (TypeError, ValueError):
        raise ConfigError(f"The target {target!r:.60} is not numeric. Check `task`, or set task.step.") from None

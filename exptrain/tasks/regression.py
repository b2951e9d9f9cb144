"""Numbers as targets."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from torch import Tensor, nn

from exptrain.tasks.base import PAIRS, Baselines, Pairs, Tally, Task, matched


@dataclass(frozen=True)
class Moments:
    """Each column's mean, and its squared distances from it. Sums of squares would cancel far from zero."""

    count: int
    mean: np.ndarray
    squares: np.ndarray

    def __add__(self, other: "Moments") -> "Moments":
        count, gap = self.count + other.count, other.mean - self.mean
        squares = self.squares + other.squares + gap**2 * (self.count * other.count / count)
        return Moments(count, self.mean + gap * (other.count / count), squares)


class Regression(Task):
    modes: ClassVar = {"loss": "min", "mse": "min", "mse_scaled": "min", "mae": "min", "r2": "max"}

    def default_loss(self) -> Callable[..., Tensor]:
        return nn.MSELoss()

    def align(self, prediction: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        return matched(prediction, target, batched=self.batched)

    def for_user_metrics(self, prediction: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        if not (scale := self.data.target_scale):
            return prediction, target
        mean, deviation = target.double().new_tensor([scale.mean, scale.deviation])
        return prediction * deviation + mean, target * deviation + mean

    def tally(self, prediction: Tensor, target: Tensor) -> Tally:
        # Unbatched samples may differ in length, so their values count as one column.
        columns = target.shape[-1] if target.ndim > 1 and (self.batched or self.data.target_scale) else 1
        truth = target.cpu().double().reshape(-1, columns).numpy()
        said = prediction.cpu().double().reshape(-1, columns).numpy()
        errors, mean = said - truth, truth.mean(0)
        moments = Moments(len(truth), mean, np.square(truth - mean).sum(0))
        shape = target.shape if target.shape[-1:] == (columns,) and target.ndim > 1 else truth.shape
        tally = {"squared": np.square(errors).sum(0), "absolute": np.abs(errors).sum(0), "moments": moments}
        return tally | {PAIRS: {None: Pairs(truth.reshape(shape), said.reshape(shape), are_numbers=True)}}

    def of_constant(self, tally: Tally) -> Baselines:
        """The tally does not tell the absolute errors of another prediction, so there is no `mae`."""
        moments, training = tally["moments"], self.data.train.held_targets()
        mean, columns = moments.mean, len(moments.mean)
        if training is not None and columns == (training.shape[-1] if training.ndim > 1 else 1) and len(training):
            mean = training.reshape(-1, columns).numpy().mean(0, np.float64)
        metrics = Regression.summarize(
            self, tally | {"squared": moments.squares + moments.count * (moments.mean - mean) ** 2}
        )
        return {"mean": {name: value for name, value in metrics.items() if name != "mae"}}

    def summarize(self, tally: Tally) -> dict[str, float]:
        """As scikit-learn gives them: the plain average over the target's columns, in the data's own units."""
        squared, moments = tally["squared"], tally["moments"]
        varies = moments.squares > 0
        unexplained = np.where(varies, squared / np.where(varies, moments.squares, 1), squared != 0)
        scale = self.data.target_scale
        units = np.array(scale.deviation if scale else 1.0)
        return {
            "mse": float((squared * units**2).mean() / moments.count),
            "mae": float((tally["absolute"] * units).mean() / moments.count),
            "r2": float(1 - unexplained.mean()),
        } | ({"mse_scaled": float(squared.mean() / moments.count)} if scale else {})

"""What interpolation alone makes of a coarse signal: the baseline for super-resolution."""

import numpy as np
from scipy.interpolate import make_interp_spline
from torch import Tensor

from exptrain.data.base import Batched
from exptrain.errors import ConfigError

_DEGREES = {"linear interpolation": 1, "cubic interpolation": 3}
_TRIED_ON = 64


def interpolation_baselines(dataset: Batched, train: Tensor, test: Tensor) -> dict[str, dict[str, float]]:
    """Files do not say how the coarse grid lies on the fine one, so the way that suits the training part is taken."""
    baselines = {}
    for name, degree in _DEGREES.items() if len(test) else ():
        tried_on = (train if len(train) else test)[:_TRIED_ON]
        grid = min(range(3), key=lambda grid: _errors(dataset, tried_on, degree, grid)["mse"])
        baselines[name] = _errors(dataset, test, degree, grid)
    return baselines


def _errors(dataset: Batched, rows: Tensor, degree: int, grid: int) -> dict[str, float]:
    squared = absolute = count = 0.0
    for row in rows.tolist():
        coarse, fine = (np.atleast_1d(tensor.double().squeeze().numpy()) for tensor in dataset[row])
        if coarse.shape[:-1] != fine.shape[:-1] or not degree < coarse.shape[-1] <= fine.shape[-1]:
            raise ConfigError(
                f"data.baseline=interpolation needs targets that are the inputs with a longer last dimension, but "
                f"their shapes are {list(coarse.shape)} and {list(fine.shape)}. Set data.baseline=null."
            )
        steps = coarse.shape[-1]
        spline = make_interp_spline(np.arange(steps), coarse, degree, axis=-1)
        errors = spline(_places(steps, fine.shape[-1])[grid].clip(0, steps - 1)) - fine
        squared, absolute, count = squared + np.square(errors).sum(), absolute + np.abs(errors).sum(), count + fine.size
    return {"mse": float(squared / count), "mae": float(absolute / count)}


def _places(coarse: int, fine: int) -> list[np.ndarray]:
    """The fine points on the coarse axis, if that holds every nth point, means of blocks, or the same two ends."""
    points = np.arange(fine)
    return [points * coarse / fine, (points + 0.5) * coarse / fine - 0.5, np.linspace(0, coarse - 1, fine)]

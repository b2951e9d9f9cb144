"""Images or signals as targets."""

from typing import ClassVar

from torch import Tensor

from exptrain.tasks.base import Tally
from exptrain.tasks.regression import Regression

_BEST_PSNR = 100.0


class Restoration(Regression):
    modes: ClassVar = Regression.modes | {"psnr": "max"}

    def tally(self, prediction: Tensor, target: Tensor) -> Tally:
        # Images differ in size, so all their values count as one column.
        tally = super().tally(prediction.reshape(-1), target.reshape(-1))
        return tally | {"psnr": float(psnr(prediction, target).sum()), "images": len(target)}

    def summarize(self, tally: Tally) -> dict[str, float]:
        return super().summarize(tally) | {"psnr": tally["psnr"] / tally["images"]}


def psnr(prediction: Tensor, target: Tensor) -> Tensor:
    """Of each sample in a batch, in dB, for a peak value of 1."""
    errors = (prediction.double() - target.double()).square().reshape(len(target), -1).mean(1)
    return (-10 * errors.log10()).clamp(max=_BEST_PSNR)

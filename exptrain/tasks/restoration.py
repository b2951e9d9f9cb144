"""Images or signals as targets."""

from typing import ClassVar

from torch import Tensor

from exptrain.data.images.quality import as_scored, psnr
from exptrain.tasks.base import PAIRS, Tally
from exptrain.tasks.regression import Regression


class Restoration(Regression):
    modes: ClassVar = Regression.modes | {"psnr": "max"}

    def tally(self, prediction: Tensor, target: Tensor) -> Tally:
        if (shave := self.data.preprocessing.get("shave")) is not None:
            prediction, target = as_scored(prediction, shave), as_scored(target, shave)
        # Images differ in size, so all their values count as one column.
        tally = super().tally(prediction.reshape(-1), target.reshape(-1))
        return tally | {"psnr": float(psnr(prediction, target).sum()), "images": len(target), PAIRS: {}}

    def summarize(self, tally: Tally) -> dict[str, float]:
        return super().summarize(tally) | {"psnr": tally["psnr"] / tally["images"]}

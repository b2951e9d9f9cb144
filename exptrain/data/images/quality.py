"""How near an image or signal is to its original. A model and its baseline are scored alike."""

from torch import Tensor

_BEST_PSNR = 100.0


def psnr(prediction: Tensor, target: Tensor) -> Tensor:
    """Of each sample in a batch, in dB, for a peak value of 1."""
    errors = (prediction.double() - target.double()).square().reshape(len(target), -1).mean(1)
    return (-10 * errors.log10()).clamp(max=_BEST_PSNR)


def as_scored(images: Tensor, shave: int) -> Tensor:
    """As papers on super-resolution score them: rounded to 8 bits, and without a border of `shave` pixels."""
    inner = images[..., shave:-shave, shave:-shave] if shave else images
    return (inner.double().clamp(0, 1) * 255).round() / 255

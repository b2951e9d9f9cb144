"""A DCGAN for images of 28 × 28 grey pixels from -1 to 1. Its two losses are the two phases of a step."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


class DCGAN(nn.Module):
    def __init__(self, latent: int, width: int) -> None:
        super().__init__()
        self.latent = latent
        self.generator = nn.Sequential(
            nn.Linear(latent, 2 * width * 7 * 7, bias=False),
            nn.Unflatten(1, (2 * width, 7, 7)),
            nn.BatchNorm2d(2 * width),
            nn.ReLU(),
            nn.ConvTranspose2d(2 * width, width, 4, stride=2, padding=1, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(),
            nn.ConvTranspose2d(width, 1, 4, stride=2, padding=1),
            nn.Tanh(),
        )
        self.discriminator = nn.Sequential(
            nn.Conv2d(1, width, 4, stride=2, padding=1),
            nn.LeakyReLU(0.2),
            nn.Conv2d(width, 2 * width, 4, stride=2, padding=1, bias=False),
            nn.BatchNorm2d(2 * width),
            nn.LeakyReLU(0.2),
            nn.Flatten(),
            nn.Linear(2 * width * 7 * 7, 1),
        )

    def forward(self, noise: Tensor) -> Tensor:
        return self.generator(noise)

    def fakes_like(self, images: Tensor) -> Tensor:
        return self(images.new_empty(len(images), self.latent).normal_())


def discriminator_loss(model: DCGAN, batch: tuple[Tensor, Tensor]) -> Tensor:
    images, _ = batch
    with torch.no_grad():
        fakes = model.fakes_like(images)
    real_scores, fake_scores = model.discriminator(images), model.discriminator(fakes)
    return functional.softplus(-real_scores).mean() + functional.softplus(fake_scores).mean()


def generator_loss(model: DCGAN, batch: tuple[Tensor, Tensor]) -> Tensor:
    images, _ = batch
    return functional.softplus(-model.discriminator(model.fakes_like(images))).mean()


def save_samples(run: Any) -> None:
    """The noise is always the same, so that the grids show how each image develops."""
    noise = torch.randn(64, run.model.latent, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        images = run.model(noise.to(next(run.model.parameters())))
    run.save("samples", (images + 1) / 2)

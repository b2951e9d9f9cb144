"""A variational autoencoder on scikit-learn's digits. Its samples have no targets, and its loss has two parts."""

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import Dataset

PIXELS = 64


class Digits(Dataset[Tensor]):
    def __init__(self) -> None:
        self.images = torch.tensor(load_digits().data / 16, dtype=torch.float32)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, row: int) -> Tensor:
        return self.images[row]


class VAE(nn.Module):
    def __init__(self, width: int, latent: int) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(PIXELS, width), nn.ReLU(), nn.Linear(width, 2 * latent))
        self.decoder = nn.Sequential(nn.Linear(latent, width), nn.ReLU(), nn.Linear(width, PIXELS))

    def forward(self, images: Tensor) -> Tensor:
        """The reconstruction from the most likely code, for `predict` and `export`."""
        mean, _ = self.encoder(images).chunk(2, dim=1)
        return self.decoder(mean).sigmoid()


def step(model: VAE, images: Tensor, beta: float) -> dict[str, Tensor]:
    """Both parts are in nats per image. With `beta=1` their sum is the negative evidence lower bound."""
    mean, log_variance = model.encoder(images).chunk(2, dim=1)
    logits = model.decoder(mean + torch.randn_like(mean) * (log_variance / 2).exp())
    reconstruction = functional.binary_cross_entropy_with_logits(logits, images, reduction="none").sum(1).mean()
    kl = (mean.square() + log_variance.exp() - log_variance - 1).sum(1).mean() / 2
    return {"loss": reconstruction + beta * kl, "reconstruction": reconstruction, "kl": kl}

"""A transformer that predicts each next character."""

from sentences import PADDING
from torch import Tensor, nn
from torch.nn import functional

CHARACTERS = 128


class Transformer(nn.Module):
    def __init__(self, width: int, heads: int, layers: int, longest: int) -> None:
        super().__init__()
        self.characters, self.positions = nn.Embedding(CHARACTERS, width), nn.Embedding(longest, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, heads, 4 * width, dropout=0, batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, CHARACTERS))
        for embedding in (self.characters, self.positions):
            nn.init.normal_(embedding.weight, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        length = tokens.shape[1]
        hidden = self.characters(tokens) + self.positions.weight[:length]
        # Padding comes last, so the mask that hides the future hides it too.
        future = nn.Transformer.generate_square_subsequent_mask(length, hidden.device, hidden.dtype)
        for layer in self.layers:
            hidden = layer(hidden, future, is_causal=True)
        return self.head(hidden)


def step(model: Transformer, batch: dict[str, Tensor]) -> dict[str, Tensor]:
    """The loss is a mean over characters, so `weight` counts them. Workers with longer sentences then count more."""
    scores, target = model(batch["tokens"]), batch["next"]
    loss = functional.cross_entropy(scores.flatten(0, 1), target.flatten(), ignore_index=PADDING)
    return {"loss": loss, "weight": (target != PADDING).sum(), "prediction": scores, "target": target}

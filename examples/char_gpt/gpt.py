"""A GPT that writes film reviews one character at a time, and the treebank's sentences that it learns from."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import Dataset

BYTES = 256


class Passages(Dataset[tuple[Tensor, Tensor]]):
    """The sentences, one a line, as UTF-8, cut into pieces of `context` bytes. Each target is the next byte."""

    def __init__(self, folder: str, part: str, context: int) -> None:
        trees = Path(folder, f"{part}.txt").read_text(encoding="utf-8").splitlines()
        text = "".join("\n" + " ".join(re.findall(r"\(\d ([^()]+)\)", tree)) for tree in trees)
        self.pieces = torch.tensor(list(text.encode())).unfold(0, context + 1, context)

    def __len__(self) -> int:
        return len(self.pieces)

    def __getitem__(self, row: int) -> tuple[Tensor, Tensor]:
        return self.pieces[row, :-1], self.pieces[row, 1:]


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query_key_value = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.projection = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, hidden: Tensor) -> Tensor:
        query, key, value = self.query_key_value(hidden).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.projection(attended.transpose(1, 2).flatten(2))
        return hidden + self.mlp(hidden)


class GPT(nn.Module):
    def __init__(self, context: int, width: int, heads: int, layers: int) -> None:
        super().__init__()
        self.context = context
        self.characters, self.positions = nn.Embedding(BYTES, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, BYTES))
        for embedding in (self.characters, self.positions):
            nn.init.normal_(embedding.weight, std=0.02)

    def forward(self, codes: Tensor) -> Tensor:
        return self.head(self.blocks(self.characters(codes) + self.positions.weight[: codes.shape[1]]))

    @torch.no_grad()
    def write(self, length: int, temperature: float = 0.7) -> str:
        codes = torch.tensor([[ord("\n")]], device=self.positions.weight.device)
        for _ in range(length):
            scores = self(codes[:, -self.context :])[:, -1]
            codes = torch.cat([codes, (scores / temperature).softmax(1).multinomial(1)], dim=1)
        return bytes(codes[0, 1:].tolist()).decode(errors="replace")


def step(model: GPT, batch: tuple[Tensor, Tensor]) -> Tensor:
    codes, following = batch
    return functional.cross_entropy(model(codes).flatten(0, 1), following.flatten())


def print_sample(run: Any) -> None:
    sample = run.model.write(100)
    print(f"step {run.step} writes {sample!r}")
    run.save("sample", sample)

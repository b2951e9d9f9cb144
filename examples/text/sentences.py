"""The sentences of Python's language reference, which the standard library holds for `help()`, as ASCII codes."""

import re
from pydoc_data.topics import topics

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

PADDING = 0


class Sentences(Dataset[dict[str, Tensor]]):
    def __init__(self, longest: int) -> None:
        paragraphs = (" ".join(lines.split()) for topic in topics.values() for lines in topic.split("\n\n"))
        # A set, because topics repeat each other, and a test sentence must not be trained on.
        found = {sentence for paragraph in paragraphs for sentence in re.split(r"(?<=\.) ", paragraph)}
        self.sentences = sorted(s for s in found if re.fullmatch(r"[A-Z][ -~]+\.", s) and len(s) <= longest)

    def __len__(self) -> int:
        return len(self.sentences)

    def __getitem__(self, row: int) -> dict[str, Tensor]:
        codes = torch.tensor(list(f"\n{self.sentences[row]}".encode()))
        return {"tokens": codes[:-1], "next": codes[1:]}


def pad(samples: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {
        key: pad_sequence([sample[key] for sample in samples], batch_first=True, padding_value=PADDING)
        for key in samples[0]
    }

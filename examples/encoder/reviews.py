"""The treebank's sentences, tokenised for a Hugging Face encoder that tells praise from blame."""

import random
import re
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset
from transformers import AutoTokenizer

LABELS = {"0": "negative", "1": "negative", "3": "positive", "4": "positive"}
ESCAPES = {"-LRB-": "(", "-RRB-": ")", "\\/": "/", "\\*": "*"}


class Tokenize:
    """From raw text to a sample without its label. Training and `predict` share it."""

    def __init__(self, encoder: str) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(encoder)

    def __call__(self, text: str) -> dict[str, Any]:
        return dict(self.tokenizer(text, truncation=True))


def sentence_of(tree: str) -> str:
    sentence = " ".join(re.findall(r"\(\d ([^()]+)\)", tree))
    for escape, character in ESCAPES.items():
        sentence = sentence.replace(escape, character)
    return sentence


class Reviews(Dataset[dict[str, Any]]):
    """`count` sentences that are not neutral, or all of them. A tree starts with its grade, from 0 to 4."""

    def __init__(self, folder: str, part: str, encoder: str, count: int | None = None) -> None:
        trees = Path(folder, f"{part}.txt").read_text(encoding="utf-8").splitlines()
        labelled = [(tree, LABELS[tree[1]]) for tree in trees if tree[1] in LABELS]
        # The files hold mostly praise first and mostly blame last, so a subset is taken from all over.
        random.Random(0).shuffle(labelled)
        tokenize = Tokenize(encoder)
        self.samples = [tokenize(sentence_of(tree)) | {"labels": label} for tree, label in labelled[:count]]

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, row: int) -> dict[str, Any]:
        return self.samples[row]

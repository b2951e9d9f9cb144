"""Labelled trees, such as those of the Stanford Sentiment Treebank."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from exptrain.data.base import Batched, Data, Fitted
from exptrain.data.labels import find_classes
from exptrain.data.parts import find_parts, require_task
from exptrain.data.paths import existing
from exptrain.data.prediction_table import check_output, prediction_columns, write_table
from exptrain.data.queries import Queries
from exptrain.data.split import Cut, Splitter
from exptrain.data.trees.brackets import HEIGHT, LABEL, NONE, WORD, Forest, read_forest
from exptrain.errors import ConfigError

REQUEST_FORMAT = "exptrain.export.formats.Trees"
UNLABELLED = -100
_UNKNOWN_WORD = 0
_PADDING = torch.tensor([[0, 0, 0, NONE, UNLABELLED]], dtype=torch.int32)
_WHOLE_NUMBER = re.compile(r"[+-]?\d{1,18}")


class TreeSamples(Batched):
    """A tree is a row (word, left, right, height) and a label for each node. Batches are padded to their largest."""

    fingerprinted = ("nodes", "sizes", "starts")

    def __init__(self, forest: Forest, vocabulary: list[str], lowercase: bool, places: list[int]) -> None:
        known = {word: index for index, word in enumerate(vocabulary, 1)}
        words = [known.get(word.lower() if lowercase else word, _UNKNOWN_WORD) for word in forest.words]
        self.nodes = torch.cat([torch.from_numpy(forest.nodes), _PADDING])
        # NONE picks the last entry.
        self.nodes[:-1, WORD] = torch.tensor([*words, _UNKNOWN_WORD])[self.nodes[:-1, WORD]]
        self.nodes[:-1, LABEL] = torch.tensor([*places, UNLABELLED])[self.nodes[:-1, LABEL]]
        self.sizes = torch.tensor(forest.sizes)
        self.starts = self.sizes.cumsum(0) - self.sizes

    def __len__(self) -> int:
        return len(self.sizes)

    def batch(self, rows: Tensor) -> tuple[Tensor, ...]:
        sizes = self.sizes[rows, None]
        steps = torch.arange(int(sizes.max()))
        return _inputs_and_labels(self.nodes[(self.starts[rows, None] + steps).where(steps < sizes, -1)])

    def __getitem__(self, row: int) -> tuple[Tensor, ...]:
        return _inputs_and_labels(self.nodes.narrow(0, int(self.starts[row]), int(self.sizes[row])))


def _inputs_and_labels(nodes: Tensor) -> tuple[Tensor, Tensor]:
    return nodes[..., :LABEL].long(), nodes[..., LABEL].long()


def read(
    split: Splitter,
    path: str,
    val_path: str | None = None,
    test_path: str | None = None,
    lowercase: bool = True,
    min_count: Annotated[int, Field(ge=1)] = 1,
    encoding: str | None = None,
    source: str | None = None,
    *,
    task: str = "auto",
    fitted: Fitted | None = None,
) -> Data:
    require_task(task, "classification", "trees")
    saved = fitted.preprocessing if fitted else {}
    if saved and lowercase != saved["lowercase"]:
        raise ConfigError("data.lowercase is saved with the vocabulary, and cannot change after training.")
    notes: list[str] = []
    files = find_parts(path, val_path, test_path, source, Path.is_file, notes)
    if files["train"].is_dir():
        raise ConfigError(f"data.path={path} holds no train.txt. Name a file of trees, or a folder that has one.")
    forests = {part: read_forest(file, encoding) for part, file in files.items()}
    roots = {part: _root_labels(forest) for part, forest in forests.items()}
    cut = split.cut_by_class(len(roots["train"]), roots["train"], own=files)
    classes = list(fitted.classes or []) if fitted else _classes(list(forests.values()))
    vocabulary = saved["vocabulary"] if saved else _vocabulary(forests["train"], cut.train, lowercase, min_count)
    words: dict[str, Any] = {"vocabulary": vocabulary, "lowercase": lowercase}
    sets = {part: TreeSamples(forest, places=_places(forest, classes), **words) for part, forest in forests.items()}
    notes += [note for forest in forests.values() for note in forest.notes]
    notes.append(f"The vocabulary has {len(vocabulary):,} words; all others count as one unknown word.")
    return Data(
        *cut.of(sets["train"], val=sets.get("val"), test=sets.get("test")),
        task="classification",
        classes=classes,
        sizes={"vocabulary": len(vocabulary) + 1},
        preprocessing=words,
        baselines=_majority_class(forests, roots, cut),
        notes=notes,
    )


def read_queries(
    source: str, output: Path, fitted: Fitted, encoding: str | None = None, *, collate: bool = True
) -> Queries:
    check_output(output)
    forest = read_forest(existing(source, "INPUT"), encoding)
    trees = TreeSamples(forest, places=[UNLABELLED] * len(forest.labels), **fitted.preprocessing)

    def write(predicted: Iterable[Tensor]) -> int:
        roots = [(prediction[:, :, 0] if collate else prediction[:1]).clone() for prediction in predicted]
        columns = prediction_columns(torch.cat(roots).numpy(), fitted.task, fitted.classes, "label")
        return write_table({"line": forest.lines} | columns, output)

    batches = (trees.batch(rows)[0] for rows in torch.arange(len(trees)).split(64))
    return Queries(batches if collate else (trees[row][0] for row in range(len(trees))), write, forest.notes)


def _majority_class(forests: dict[str, Forest], roots: dict[str, Tensor], cut: Cut) -> dict[str, dict[str, float]]:
    """Of the roots. Each file numbers its labels by itself."""
    labels = {part: np.array(list(forests[part].labels))[roots[part].numpy()] for part in forests}
    held_out = (labels.get(part, labels["train"][getattr(cut, part).numpy()]) for part in ("test", "val"))
    if (scored := next(filter(len, held_out), None)) is None or not len(cut.train):
        return {}
    names, counts = np.unique(labels["train"][cut.train.numpy()], return_counts=True)
    return {"majority_class": {"accuracy": float((scored == names[counts.argmax()]).mean())}}


def _root_labels(forest: Forest) -> Tensor:
    labels = forest.nodes[np.cumsum(forest.sizes) - forest.sizes, LABEL]
    if (labels == NONE).any():
        line = forest.lines[labels.argmin()]
        raise ConfigError(f"{forest.file}, line {line}: the tree has no label. Write it after the first bracket.")
    return torch.from_numpy(labels)


def _classes(forests: list[Forest]) -> list[Any]:
    """If nearly all labels are numbers, the classes are those numbers, and `_places` refuses the other labels."""
    counts: Counter[str] = Counter()
    for forest in forests:
        labels = forest.nodes[:, LABEL]
        counts.update(dict(zip(forest.labels, np.bincount(labels[labels != NONE]).tolist(), strict=True)))
    numbers = [label for label in counts if _WHOLE_NUMBER.fullmatch(label)]
    are_numbers = sum(counts[label] for label in numbers) >= 0.95 * counts.total()
    classes = find_classes(map(int, numbers) if are_numbers else counts, UNLABELLED)
    if len(classes) < 2:
        raise ConfigError(f"{forests[0].file} has only one label, so there is nothing to learn.")
    return classes


def _places(forest: Forest, classes: list[Any]) -> list[int]:
    """The class index of each of the file's labels."""
    places: dict[Any, int] = {label: place for place, label in enumerate(classes)}
    are_numbers = isinstance(classes[0], int)
    if are_numbers:
        places[UNLABELLED] = UNLABELLED
    found = []
    for text in forest.labels:
        label = int(text) if are_numbers and _WHOLE_NUMBER.fullmatch(text) else text
        if label not in places:
            raise ConfigError(
                f"{forest.file}, line {forest.line_of(text)}: the label {text[:40]!r} is not one of "
                f"{classes!s:.200}. Correct it, or add the label that is missing after the bracket."
            )
        found.append(places[label])
    return found


def _vocabulary(forest: Forest, rows: Tensor, lowercase: bool, min_count: int) -> list[str]:
    is_training = np.isin(np.arange(len(forest.sizes)), rows.numpy())
    leaves = forest.nodes[is_training.repeat(forest.sizes) & (forest.nodes[:, HEIGHT] == 0), WORD]
    counts: Counter[str] = Counter()
    for word, count in zip(forest.words, np.bincount(leaves, minlength=len(forest.words)).tolist(), strict=True):
        counts[word.lower() if lowercase else word] += count
    return sorted(word for word, count in counts.items() if count >= min_count)

"""Parses bracketed trees, one a line, such as `(3 (2 not) (1 bad))`."""

import itertools
import re
import unicodedata
from array import array
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from exptrain.errors import ConfigError
from exptrain.system.text import open_text

MOST_TOKENS = 100_000
NONE = -1
WORD, LEFT, RIGHT, HEIGHT, LABEL = range(5)

# Only ASCII white space separates: a no-break space belongs to its word.
_TOKEN = re.compile(r"[()]|[^()\s]+", re.ASCII)

Node = tuple[int, int, int, int, int]


@dataclass
class Forest:
    """The binary trees of one file. Each tree's root comes first, and LEFT and RIGHT count rows from their node."""

    file: Path
    words: dict[str, int] = field(default_factory=dict)
    labels: dict[str, int] = field(default_factory=dict)
    lines: list[int] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    _values: "array[int]" = field(default_factory=lambda: array("i"))

    @property
    def nodes(self) -> np.ndarray:
        return np.frombuffer(self._values, np.intc).reshape(-1, 5)

    def line_of(self, label: str) -> int:
        """Where a label first occurs."""
        node = (self.nodes[:, LABEL] == self.labels[label]).argmax()
        return self.lines[np.searchsorted(np.cumsum(self.sizes), node, side="right")]

    def add(self, line: str, number: int) -> None:
        """Parses a tree, which gives children before parents, and stores its nodes in the opposite order."""
        nodes: list[Node] = []
        labels: list[int] = []
        children: list[list[int]] = []
        previous = ""

        def mistake(what: str) -> ConfigError:
            example = "Each line must hold one tree, such as (3 (2 not) (1 bad))."
            return ConfigError(f"{self.file}, line {number}, column {match.start() + 1}: {what}. {example}")

        for count, match in enumerate(_TOKEN.finditer(line)):
            token = match[0]
            if count == MOST_TOKENS:
                raise mistake(f"the tree has over {MOST_TOKENS:,} brackets, labels and words")
            if not labels and (nodes or token != "("):
                raise mistake(f"{token[:40]!r} lies outside the tree's brackets")
            if token == "(":
                labels.append(NONE)
                children.append([])
            elif token == ")":
                if not children[-1]:
                    raise mistake("these brackets hold no word")
                _join(nodes, children.pop(), labels.pop())
                if children:
                    children[-1].append(len(nodes) - 1)
            elif previous == "(":
                labels[-1] = self.labels.setdefault(token, len(self.labels))
            else:
                children[-1].append(len(nodes))
                nodes.append((self.words.setdefault(token, len(self.words)), 0, 0, 0, NONE))
            previous = token
        if labels:
            raise mistake(f"the line ends with {len(labels)} of its brackets open")
        self._values.extend(itertools.chain.from_iterable(reversed(nodes)))
        self.lines.append(number)
        self.sizes.append(len(nodes))


def _join(nodes: list[Node], children: list[int], label: int) -> None:
    """Adds the parent of `children`. More than two are joined from the left, through nodes without a label."""
    left, *others = children
    if not others:
        only = nodes[left]
        if only[LABEL] == NONE or label == NONE:
            nodes[left] = (*only[:4], max(label, only[LABEL]))
        else:
            nodes.append((NONE, 1, 0, only[HEIGHT] + 1, label))
    for right in others:
        here, height = len(nodes), max(nodes[left][HEIGHT], nodes[right][HEIGHT]) + 1
        nodes.append((NONE, here - left, here - right, height, label if right == others[-1] else NONE))
        left = here


def read_forest(file: Path, encoding: str | None) -> Forest:
    forest = Forest(file)
    try:
        with file.open("rb") as raw, open_text(raw, file, encoding, forest.notes) as opened:
            text = unicodedata.normalize("NFC", opened.read())
    except OSError as error:
        raise ConfigError(f"Cannot read {file}: {error.strerror}.") from None
    for number, line in enumerate(text.split("\n"), 1):
        # Files that were joined keep their byte-order marks, and DOS ends a file with Ctrl-Z.
        if line := line.lstrip("\ufeff").rstrip("\x1a").rstrip():
            forest.add(line, number)
    if not forest.sizes:
        raise ConfigError(f"{file} holds no trees.")
    return forest

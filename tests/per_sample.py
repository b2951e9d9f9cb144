"""Models that take one sample at a time, their data, and the plain loop for them."""

import random

import torch
from sklearn.metrics import f1_score
from torch import nn
from torch.nn import functional


class Trees(torch.utils.data.Dataset):
    """A tree is a word's number, or a pair of trees."""

    def __init__(self, count=23, seed=0, depth=None):
        generator = random.Random(seed)

        def grow(size):
            left = generator.randint(1, max(size - 1, 1))
            return generator.randrange(2000) if size == 1 else (grow(left), grow(size - left))

        self.samples = [(grow(generator.randint(1, 9)), generator.randrange(3)) for _ in range(count)]
        for _ in range(depth or 0):
            self.samples[5] = ((self.samples[5][0], 7), 1)

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, row):
        return self.samples[row]


class Cell(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gates = nn.Linear(2 * width, 2 * width)

    def forward(self, left, right):
        gate, update = self.gates(torch.cat([left, right], -1)).chunk(2, -1)
        return gate.sigmoid() * update.tanh() + left / 2


class TreeNet(nn.Module):
    """The embedding and the cell are large enough to have their gradients gathered."""

    def __init__(self, after_cell=None, width=64, sparse=False):
        super().__init__()
        self.words, self.cell = nn.Embedding(2000, width, padding_idx=7, sparse=sparse), Cell(width)
        self.after_cell, self.output = after_cell or nn.Identity(), nn.Linear(width, 3)

    def state(self, tree):
        if isinstance(tree, int):
            return self.words(torch.tensor([tree])).tanh()
        return self.after_cell(self.cell(self.state(tree[0]), self.state(tree[1])))

    def forward(self, tree):
        return self.output(self.state(tree))[0]


class Counting(nn.Module):
    """Its output depends on all the calls before it, in their order."""

    def __init__(self):
        super().__init__()
        self.calls = 0
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, state):
        self.calls += 1
        self.mean.lerp_(state.detach().mean(), 0.3)
        return (state - self.mean) * (1 + self.calls % 3 / 10)


def counting():
    return TreeNet(Counting())


def dropping():
    return TreeNet(nn.Dropout(0.3))


class KeepsState(TreeNet):
    def forward(self, tree):
        self.hidden = self.state(tree)
        return self.output(self.hidden)[0]


class KeepsStateInCell(TreeNet):
    def forward(self, tree):
        self.cell.last_tree = tree
        return super().forward(tree)


class Stumbles(TreeNet):
    def forward(self, tree):
        return super().forward(5000 if tree == Trees()[13][0] else tree)


def macro_f1(scores, labels):
    return f1_score(labels, scores.argmax(1), average="macro")


def loss_of(model, sample):
    output, target = model(sample[0]), sample[1]
    if isinstance(target, int):
        return functional.cross_entropy(output, torch.tensor(target))
    return functional.mse_loss(output, target.double())


def fit(model, samples, optimizer, size=10, epochs=2):
    for rows in list(torch.arange(len(samples)).split(size)) * epochs:
        optimizer.zero_grad()
        for row in rows.tolist():
            (loss_of(model, samples[row]) / len(rows)).backward()
        optimizer.step()
    return model

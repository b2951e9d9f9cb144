"""What users bring: plain models and data sets that know nothing of exptrain."""

import json
import multiprocessing
import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset

FEATURES, CLASSES = 6, 3
AT_THE_TOP = np.random.default_rng(0)


def note(journal, **values):
    """Appends one line, atomically, whichever process calls it."""
    with Path(journal).open("a") as file:
        file.write(json.dumps({"pid": os.getpid(), **values}) + "\n")


def notes(journal):
    return [json.loads(line) for line in Path(journal).read_text().split("\n")[:-1]]


class Points(Dataset):
    """Column 0 of an input is its row / 1000, so a model can tell which samples it is given."""

    def __init__(self, count=101, seed=0, kind="classes", noise=0.0):
        generator = torch.Generator().manual_seed(seed)
        self.x = torch.randn(count, FEATURES, generator=generator, dtype=torch.float64)
        self.x[:, 0] = torch.arange(count) / 1000
        scores = self.x[:, 1:4] + 0.5 * torch.randn(count, CLASSES, generator=generator, dtype=torch.float64)
        self.y = scores.sum(1) if kind == "numbers" else scores.argmax(1)
        if kind == "ignored":
            self.y[torch.rand(count, generator=generator) < 0.5] = -100
        self.noise = noise

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        x = self.x[row]
        if self.noise:
            noise = self.noise * (torch.randn(FEATURES) + np.random.rand() + random.random())
            x = torch.cat([x[:1], (x + noise)[1:]])
        return x, self.y[row]


class Named(Points):
    def __init__(self, names, **options):
        super().__init__(**options)
        self.names = names

    def __getitem__(self, row):
        return self.x[row], self.names[self.y[row]]


class Drawing(Points):
    """The last five columns of an input are draws from five different generators."""

    def __init__(self, **options):
        super().__init__(**options)
        self.own = np.random.default_rng(0)

    def __getitem__(self, row):
        draws = [torch.rand(1, dtype=torch.float64).item(), np.random.rand(), random.random(), self.own.random()]
        return torch.cat([self.x[row, :1], torch.tensor([*draws, AT_THE_TOP.random()], dtype=torch.float64)]), self.y[
            row
        ]


class Troubled(Points):
    def __init__(self, how, row=50, **options):
        super().__init__(**options)
        self.how, self.row = how, row

    def __getitem__(self, row):
        if row == self.row:
            trouble(self.how)
        return super().__getitem__(row)


def trouble(how):
    Path("trouble.at").write_text(str(time.time()))
    if how == "raise":
        raise ValueError("my own mistake")
    if how == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "stop":
        os.kill(os.getpid(), signal.SIGTERM)
    if how == "exit":
        os._exit(0)
    if how == "hang":
        time.sleep(1000)


class Net(nn.Module):
    def __init__(self, outputs=CLASSES, width=20, dropout=0.0, norm=False, journal=None, pause=0.0):
        super().__init__()
        self.first, self.last = nn.Linear(FEATURES, width), nn.Linear(width, outputs)
        self.norm = nn.BatchNorm1d(width) if norm else nn.Identity()
        self.dropout = nn.Dropout(dropout)
        self.journal, self.pause = journal, pause

    def forward(self, x):
        if self.journal:
            inputs = x.reshape(-1, FEATURES)
            rows = (inputs[:, 0] * 1000).round().long().tolist()
            stage = "train" if self.training else "trial" if torch.is_grad_enabled() else "eval"
            cores = sorted(os.sched_getaffinity(0))
            note(self.journal, stage=stage, rows=rows, x=inputs.tolist(), cores=cores, threads=torch.get_num_threads())
        if self.training:
            time.sleep(self.pause)
        return self.last(self.dropout(self.norm(self.first(x)).tanh()))


class TroubledNet(Net):
    """Goes wrong on the `visit`-th training pass, in any process, that holds `row`."""

    def __init__(self, how, row=50, visit=1, **options):
        super().__init__(**options)
        self.how, self.row, self.visit = how, row, visit

    def forward(self, x):
        if self.training and self.row in (x[..., 0] * 1000).round():
            note("visits.jsonl")
            if len(notes("visits.jsonl")) == self.visit:
                trouble(self.how)
                return super().forward(x) * (float("nan") if self.how == "spoil" else 1)
        return super().forward(x)


class Awkward(Net):
    """Has a frozen layer, tied weights, a layer that few samples use, and one that none does."""

    def __init__(self):
        super().__init__()
        self.frozen, self.tied, self.twin, self.rare, self.never = (nn.Linear(20, 20) for _ in range(5))
        self.frozen.requires_grad_(False)
        self.twin.weight = self.tied.weight
        self.register_buffer("mask", torch.tensor([0.0, 0.1, -torch.inf]))

    def forward(self, x):
        values = self.twin(self.tied(self.frozen(self.first(x))).tanh()).tanh()
        if (chosen := x[..., 1:2] > 1.6).any():
            values = values + self.rare(values) * chosen
        return self.last(values), "something else"


class Sparse(Net):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(200, FEATURES, sparse=True)

    def forward(self, x):
        return super().forward(x + self.table((x[..., 0] * 1000).round().long() // 2))


class Constrained(Net):
    """Renormalises its own weights, as EEGNet does."""

    def forward(self, x):
        self.first.weight.data = self.first.weight.data.renorm(2, 0, 0.5)
        return super().forward(x)


class Matrices(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(FEATURES, 16, bias=False), nn.Tanh(), nn.Linear(16, CLASSES, bias=False))


class Convolutional(nn.Module):
    def __init__(self, view):
        super().__init__()
        self.first, self.second, self.last = nn.Conv2d(1, 4, 3), nn.Conv2d(4, 5, 3), nn.Linear(80, 10)
        self.view = view

    def forward(self, x):
        values = self.second(self.first(x).tanh()).tanh()
        if self.training:
            note("layout.jsonl", contiguous=values.is_contiguous())
        return self.last(values.view(len(x), -1) if self.view else values.flatten(1))


def step_with_weight(model, batch):
    x, y = batch
    scores, kept = model(x), y != -100
    hits = (scores.argmax(1) == y)[kept].double().mean()
    return {"loss": nn.functional.cross_entropy(scores, y), "hits": hits, "weight": kept.sum()}


class OnDemand(Dataset):
    def __init__(self, root):
        self.paths = sorted(Path(root).iterdir())

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, row):
        return torch.load(self.paths[row], weights_only=True)


class Loaded(torch.utils.data.TensorDataset):
    def __init__(self, root):
        files = OnDemand(root)
        super().__init__(*torch.utils.data.default_collate([files[row] for row in range(len(files))]))


class Private(Points):
    """Careless with its secret."""

    def __init__(self, token, **options):
        super().__init__(**options)
        self.token = token
        print("logging in with", token)

    def __getitem__(self, row):
        if row == 50 and not Path("allowed").exists():
            raise PermissionError(f"{self.token} was refused")
        return super().__getitem__(row)


class Views(Net):
    """Parameters that are a slice of a larger tensor, or, if `tied`, a view of another parameter."""

    def __init__(self, tied):
        super().__init__()
        self.double()
        self.first.weight = nn.Parameter(torch.randn(20, 9, dtype=torch.float64)[:, :FEATURES])
        self.down, self.up = nn.Linear(20, 5).double(), nn.Linear(5, 20).double()
        if tied:
            self.up.weight = nn.Parameter(self.down.weight.t())

    def forward(self, x):
        return self.last(self.up(self.down(self.first(x)).tanh()))


class Bounded(Net):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(200, FEATURES, max_norm=1)

    def forward(self, x):
        return super().forward(x + self.table((x[..., 0] * 1000).round().long() // 3))


class Centred(Net):
    """Keeps a moving average in a frozen parameter."""

    def __init__(self):
        super().__init__()
        self.centre = nn.Parameter(torch.zeros(FEATURES), requires_grad=False)

    def forward(self, x):
        scores = super().forward(x - self.centre)
        if self.training:
            self.centre.data.lerp_(x.mean(0), 0.1)
        return scores


class Pooled(Points):
    def __init__(self):
        super().__init__()
        for _ in range(10):
            with multiprocessing.get_context("fork").Pool(2) as pool:
                pool.map(abs, range(4))


class Threaded(Points):
    def __init__(self):
        super().__init__()
        self.pool = ThreadPoolExecutor(1)
        self.pool.submit(abs, 0).result()

    def __getitem__(self, row):
        return self.pool.submit(super().__getitem__, row).result()

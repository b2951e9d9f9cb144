"""Whatever a model's code does, its samples give side by side what they give one at a time."""

import copy
import random
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from exptrain import seeds
from exptrain.training.speedups.autobatch import recorder, report
from exptrain.training.speedups.autobatch.batcher import MOST_SAMPLES, Autobatcher, Sample
from tests import per_sample

WIDTH = 130


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, value):
        return value

    @staticmethod
    def backward(context, gradient):
        return -gradient


class Of(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.layer = function, nn.Linear(WIDTH, WIDTH)

    def forward(self, value):
        return self.function(self.layer(value))


class Kit(nn.Module):
    def __init__(self, code):
        super().__init__()
        self.code, self.a, self.b = code, nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH, bias=False)
        self.words, self.sparse = nn.Embedding(200, WIDTH, padding_idx=1), nn.Embedding(9, WIDTH, sparse=True)
        self.tied = nn.Linear(WIDTH, 200)
        self.tied.weight, self.own = self.words.weight, nn.Parameter(torch.randn(WIDTH, WIDTH) / 9)
        self.cell, self.lstm = nn.LSTMCell(WIDTH, 5), nn.LSTM(WIDTH, 5)
        self.attention, self.convolution = nn.MultiheadAttention(WIDTH, 2), nn.Conv1d(WIDTH, 3, 1)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 7), nn.ReLU(inplace=True), nn.LayerNorm(7))
        self.relu, self.unused = nn.ReLU(inplace=True), nn.Linear(WIDTH, WIDTH)
        self.centres, self.branches = Of(lambda h: h - h.mean(0)), Of(lambda h: h if h.sum() > 0 else h.tanh())
        self.draws = Of(lambda h: h * random.random() + np.random.rand())
        self.drops, self.norm = Of(lambda h: functional.dropout(h, 0.5)), nn.BatchNorm1d(WIDTH)

    def forward(self, x):
        return self.code(self, x)


def changes_in_place(m, x):
    h = m.a(x)
    earlier = m.b(h * 1)
    h += earlier
    h[0] = 1
    return m.relu(m.a(h)) + earlier


def reuses_its_input(m, x):
    scratch, outputs = torch.zeros(WIDTH, dtype=x.dtype), []
    for row in x:
        scratch += row
        outputs.append(m.a(scratch).detach() * m.own[0])
    return torch.stack(outputs)


def loops(m, x):
    state = None
    for row in x:
        state = m.cell(row, state)
    return state[0]


def decodes(m, x):
    h = m.a(x[0])
    for _ in range(3):
        h = m.b(h) + m.words(torch.tensor(int(m.tied(h).argmax())))
    return m.tied(h)


def goes_without_gradients(m, x):
    h = m.a(x)
    with torch.no_grad():
        scale = m.b(h).max().item() + m.b(h)
    return h * scale


def changes_a_view(m, x):
    h = m.a(x)
    h[0].mul_(2)
    return h


def takes_gradients(m, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(m.b(m.a(x).tanh()).sum(), x, create_graph=True)[0]


def catches_an_error(m, x):
    try:
        return m.words(torch.tensor(100 * len(x)))
    except IndexError:
        return m.a(x)


def leaves_a_root_of_zero_unused(m, x):
    root = (m.a(x[0]) * (len(x) > 1)).abs().sqrt()
    return root if len(x) > 1 else m.b(x)


def keeps_state_late(m, x):
    m.kept = m.a(x)
    return m.kept * m.b(x).sum().item() + m.kept


JOINED = {
    "operations": lambda m, x: (2 - m.a(x).T / 3)[1:5, -1].softmax(0) @ m.own[:4] + len(m.b(x)),
    "several results": lambda m, x: m.a(x).max(-1).values + sum(m.b(x[0]).split(65)).sum(),
    "a mask": lambda m, x: (h := m.a(x))[h > 0],
    "a branch": lambda m, x: m.branches(m.a(x[0])),
    "rows that are coupled": lambda m, x: m.centres(m.a(x)),
    "rows of any number": lambda m, x: m.mlp(m.a(x[None])),
    "no rows": lambda m, x: m.a(x[1:]).sum(0) + m.b(x[0]),
    "a sum into a real tensor": lambda m, x: x.clone().index_add_(0, torch.zeros(len(x), dtype=int), m.a(x)),
    "embeddings": lambda m, x: m.words(torch.arange(len(x))) * m.sparse(torch.tensor(len(x))),
    "an LSTM": lambda m, x: m.lstm(m.a(x))[1][0],
    "attention": lambda m, x: m.attention(h := m.a(x), h, h, need_weights=False)[0],
    "a convolution": lambda m, x: m.convolution(m.a(x).T),
    "dropout": lambda m, x: m.drops(m.a(x[0])) + functional.dropout(m.a(x).T, 0.2).T + torch.rand(()),
    "noise": lambda m, x: torch.randn_like(h := m.a(x)) * h + m.draws(h[0]) * h.sum().item() * random.random(),
    "an autograd function": lambda m, x: m.b(Reversed.apply(m.a(x))),
    "a checkpoint": lambda m, x: checkpoint(m.b, m.a(x), use_reentrant=True),
    "numpy": lambda m, x: m.b(x) * float(m.a(x).detach().numpy().max()),
    **{f.__name__: f for f in (changes_in_place, reuses_its_input, loops, decodes, goes_without_gradients)},
}
ONE_AT_A_TIME = {
    "memory": changes_a_view,
    "grad": takes_gradients,
    "IndexError": catches_an_error,
    "not finite": leaves_a_root_of_zero_unused,
    "kept changes": keeps_state_late,
    "norm.": lambda m, x: m.norm(m.a(torch.cat([x, -x]))),
    "autograd Function": lambda m, x, reverse=Reversed.apply: m.b(reverse(m.a(x))),
    "register_hook": lambda m, x: [h := m.a(x), h.register_hook(torch.tanh)][0],
    "checkpoint": lambda m, x: checkpoint(m.b, m.a(x), use_reentrant=False),
}


def compared(model, inputs):
    """Asserts that outputs, gradients and buffers are those of a plain loop, and returns the summary."""
    ours, theirs = model.double(), copy.deepcopy(model.double())
    batcher, expected = Autobatcher({"": ours}, {}), []

    def backward(outputs):
        torch.autograd.backward([output.sin().sum() for output in outputs])

    samples = [Sample(one, seed, "") for seed, one in enumerate(inputs)]
    for sample in samples * 2:
        seeds.seed_everything(sample.seed)
        expected.append(theirs(sample.content))
        backward(expected[-1:])
    found = [output for _ in range(2) for output in batcher.map(ours, samples, backward)]
    gradients = [{n: p.grad.to_dense() for n, p in m.named_parameters() if p.grad is not None} for m in (ours, theirs)]
    torch.testing.assert_close(
        (found, gradients[0], ours.state_dict()), (expected, gradients[1], theirs.state_dict()), rtol=1e-10, atol=1e-10
    )
    return report.as_summary([batcher.report])


def matrices():
    torch.manual_seed(0)
    return [torch.randn(rows, WIDTH, dtype=torch.float64) for rows in (3, 1, 3, 2, 1, 4)]


@pytest.mark.parametrize("name", JOINED)
def test_calls_are_joined(name):
    inputs = matrices()
    found = compared(Kit(JOINED[name]), inputs)
    assert found["joined"] and "one at a time" not in str(found["obstacle"])


@pytest.mark.parametrize("reason", ONE_AT_A_TIME)
def test_samples_run_one_at_a_time_where_they_must(reason):
    inputs = matrices()
    obstacle = compared(Kit(ONE_AT_A_TIME[reason]), inputs)["obstacle"]
    assert "one at a time" in obstacle and reason in obstacle


def test_a_module_with_a_hook_runs_call_by_call():
    model = per_sample.TreeNet()
    model.output.register_forward_hook(lambda module, inputs, output: output - output.mean())
    found = compared(model, [tree for tree, _ in per_sample.Trees().samples])
    assert found["obstacle"] == "the module output runs call by call, since it has hooks" and found["joined"]


def test_siblings_are_joined_and_a_whole_module_is_one_call():
    tree = (((1, 2), (3, 4)), ((5, 6), (7, 8)))
    found = compared(per_sample.TreeNet(), [tree])
    # A pass makes one call for the words, one for their tanh, and one of the cell for each level below the root.
    assert (found["joined"], found["groups"]) == (2 * (8 + 8 + 4 + 2), 2 * 4)


def test_a_weight_has_one_gradient_however_often_it_is_used():
    model, samples = per_sample.TreeNet(), [Sample(tree, 0, "") for tree, _ in per_sample.Trees().samples]
    with torch.profiler.profile(record_shapes=True) as profile:
        list(Autobatcher({"": model}, {}).map(model, samples, lambda outputs: sum(outputs).sum().backward()))
    products = [event.input_shapes for event in profile.events() if event.name == "aten::mm"]
    nodes = sum(str(sample.content).count("(") for sample in samples)
    assert [shapes[0] for shapes in products if shapes[0][0] == 128] == [[128, nodes]]
    assert not model.words.weight.grad.is_sparse


def test_few_samples_and_calls_are_held_at_a_time(monkeypatch):
    model, alive, most = nn.Sequential(nn.Linear(2, 2)), weakref.WeakSet(), []

    def work(length):
        state = torch.ones(2)
        for _ in range(length):
            state = model(state)
        alive.add(state)
        most.append(len(alive))
        return float(state.sum() > 9)

    with torch.no_grad():
        assert len(list(Autobatcher({"": model}, {}).map(work, [Sample(1, 0, "")] * 200))) == 200
    assert max(most) == MOST_SAMPLES
    monkeypatch.setattr(recorder, "_MOST_CALLS", 5)
    assert compared(per_sample.TreeNet(), [tree for tree, _ in per_sample.Trees().samples])["joined"]

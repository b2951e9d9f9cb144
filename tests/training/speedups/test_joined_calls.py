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
from exptrain.data.loading.batches import cast
from exptrain.training.speedups.autobatch import recorder, report
from exptrain.training.speedups.autobatch.batcher import MOST_SAMPLES, Autobatcher, Sample
from exptrain.training.speedups.autobatch.side_effects import find_side_effects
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
        self.counts, self.shifts, self.generator = per_sample.Counting(), Shifts(), random.Random(0)
        self.factorises = Of(factorises)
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
    x *= 2  # It must not be doubled again in the second run.
    h = m.a(x)
    h[0].mul_(2)
    return h


def changes_a_view_of_nothing_else(m, x):
    h = m.a(x[None]).squeeze(0)
    h += 1
    return functional.relu(m.b(h).view(-1), inplace=True)


def changes_without_gradients(m, x):
    h = m.a(x)
    with torch.no_grad():
        h.div_(2)
    return m.b(h)


def chooses(m, x):
    options = [m.a(row) for row in x]
    scores = [option.sum() for option in options]
    best = torch.tensor(scores).argmax()
    return m.b(options[best]) + scores[best]


def leaves_a_head_unused(m, x):
    heads = m.a(x[0]).tanh(), m.unused(x[0]).tanh()
    return m.b(heads[0]) * heads[1].sum().item() + 0 * (m.own[0] * heads[0])


def factorises(h):
    try:
        return torch.linalg.cholesky((h[:1] + 0.8).diag())[0]
    except torch.linalg.LinAlgError:
        return h[:1]


def freezes(m, x):
    m.b.requires_grad_(False)
    h = m.b(m.a(x))
    m.b.requires_grad_(True)
    return h


class Shifts(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, stack):
        self.calls += 1
        stack.append(stack.pop() * self.calls)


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


class Tripling(torch.Tensor):
    def __radd__(self, other):
        return 3 * other


def packs_what_it_saves(m, x):
    hidden = m.a(x)
    with torch.autograd.graph.saved_tensors_hooks(torch.neg, torch.neg):
        return m.b(hidden)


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
    "a tensor of its numbers": lambda m, x: (h := m.a(x)[0]) * torch.tensor([h.sum()]) + h[torch.tensor([h.argmax()])],
    "numpy": lambda m, x: m.b(x) * float(m.a(x).detach().numpy().max()),
    **{f.__name__: f for f in (changes_in_place, reuses_its_input, loops, decodes, goes_without_gradients, chooses)},
    **{f.__name__: f for f in (changes_a_view_of_nothing_else, changes_without_gradients, leaves_a_head_unused)},
}
ONE_AT_A_TIME = {
    "in changes_a_view": changes_a_view,
    "LinAlgError": lambda m, x: m.factorises(3 * x[0]),
    "grad": takes_gradients,
    "IndexError": catches_an_error,
    "not finite": leaves_a_root_of_zero_unused,
    "kept changes": keeps_state_late,
    "norm.": lambda m, x: m.norm(m.a(torch.cat([x, -x]))),
    "autograd Function": lambda m, x, reverse=Reversed.apply: m.b(reverse(m.a(x))),
    "register_hook": lambda m, x: [h := m.a(x), h.register_hook(torch.tanh)][0],
    "Tripling": lambda m, x: (m.a(x) + x.as_subclass(Tripling)).as_subclass(torch.Tensor),
    "`with` block": packs_what_it_saves,
}


def samples_of(inputs):
    return [Sample(copy.deepcopy(one), seed, "", lambda one=one: copy.deepcopy(one)) for seed, one in enumerate(inputs)]


def compared(model, inputs, *, after_a_trial=False):
    """Asserts that outputs, gradients and buffers are those of a plain loop, and returns the summary."""
    ours, theirs, tried = (copy.deepcopy(model.double()) for _ in range(3))
    side_effects = {True: find_side_effects({"": tried}, tried, lambda: copy.deepcopy(inputs))} if after_a_trial else {}
    batcher, expected = Autobatcher({"": ours}, side_effects), []
    for sample in samples_of(inputs) + samples_of(inputs):
        seeds.seed_everything(sample.seed)
        expected.append(theirs(sample.content))
        expected[-1].sin().sum().backward()
    found = [one for _ in range(2) for one in batcher.map(ours, samples_of(inputs), lambda output: output.sin().sum())]
    gradients = [{n: p.grad.to_dense() for n, p in m.named_parameters() if p.grad is not None} for m in (ours, theirs)]
    torch.testing.assert_close(
        (found, gradients[0], ours.state_dict()), (expected, gradients[1], theirs.state_dict()), rtol=1e-10, atol=1e-10
    )
    return report.as_summary([batcher.report])


def matrices():
    torch.manual_seed(0)
    return [torch.randn(rows, WIDTH, dtype=torch.float64) for rows in (3, 1, 3, 2, 1, 4)]


@pytest.mark.filterwarnings("ignore:Converting a tensor")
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


def test_a_checkpoint_that_is_not_reentrant_gives_a_plain_loops_gradients():
    compared(Kit(lambda m, x: checkpoint(m.b, m.a(x), use_reentrant=False)), matrices())


FOUND_IN_A_TRIAL = {
    "module counts runs call by call": lambda m, x: m.b(m.counts(m.a(x))),
    "module norm runs call by call": lambda m, x: m.norm(m.a(torch.cat([x, -x]))),
    "module shifts runs call by call": lambda m, x: [stack := [m.a(x)], m.shifts(stack)][0][0],
    "counts.mean is read outside": lambda m, x: m.a(x) - m.counts.mean + m.counts(m.b(x)),
    "generator of its own": lambda m, x: m.generator.random() * m.a(x).sum().item() * m.generator.random() * m.b(x),
    "freezes a weight": freezes,
}


@pytest.mark.parametrize("reason", FOUND_IN_A_TRIAL)
def test_side_effects_keep_their_order(reason):
    inputs = matrices()
    assert reason in compared(Kit(FOUND_IN_A_TRIAL[reason]), inputs, after_a_trial=True)["obstacle"]


def test_a_node_that_stands_twice_in_a_sample_stays_one():
    root = {"value": torch.zeros(1), "children": []}
    root["children"].append({"parent": root})
    sample = cast({"order": [root], "root": root}, torch.float64)
    assert sample["root"] is sample["order"][0] is sample["root"]["children"][0]["parent"]
    assert sample["root"]["value"].dtype == torch.float64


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
    model, samples = per_sample.TreeNet(), samples_of([tree for tree, _ in per_sample.Trees().samples])
    with torch.profiler.profile(record_shapes=True) as profile:
        list(Autobatcher({"": model}, {}).map(model, samples, torch.sum))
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
        assert len(list(Autobatcher({"": model}, {}).map(work, samples_of([1] * 200)))) == 200
    assert max(most) == MOST_SAMPLES
    monkeypatch.setattr(recorder, "_MOST_CALLS", 5)
    assert compared(per_sample.TreeNet(), [tree for tree, _ in per_sample.Trees().samples])["joined"]

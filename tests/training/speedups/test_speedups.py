import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn

import exptrain
from exptrain.training.speedups import convolutions
from tests import mine, plain
from tests.harness import ROOT, STRATEGIES, assert_close, own, refusal, train


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@given(size=pairs(1, 4), kernel=pairs(1, 4), stride=pairs(1, 3), padding=pairs(0, 2), bias=st.booleans())
def test_a_convolution_of_a_few_pixels_gives_torchs_values_and_gradients(size, kernel, stride, padding, bias):
    assume(all(n + 2 * p >= k for n, p, k in zip(size, padding, kernel, strict=True)))
    theirs = nn.Conv2d(256, 256, kernel, stride, padding, bias=bias).double()
    convolutions.speed_up(ours := copy.deepcopy(theirs))
    assert "_conv_forward" in vars(ours)
    images, results = torch.randn(2, 256, *size, dtype=torch.float64, requires_grad=True), []
    for layer in (ours, theirs):
        output = layer(images)
        results.append((output, *torch.autograd.grad(output.sin().sum(), (images, *layer.parameters()))))
    torch.testing.assert_close(*results, rtol=0, atol=1e-11)


def shrinking():
    layers = nn.Conv2d(1, 128, 3, 4, 1), nn.Tanh(), nn.Conv2d(128, 64, 3, 1, 1), nn.Tanh(), nn.Conv2d(64, 128, 3, 2, 1)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(128, 10))


def test_a_network_whose_maps_shrink_trains_as_it_does_unchanged():
    words = "model=custom", f"model._target_={__name__}.shrinking", "strategy=ddp_cpu", "trainer.epochs=1"
    ours, unchanged = (train(*words, "split.train=256", f"trainer.channels_last={on}") for on in (True, False))
    assert_close(ours.weights(), unchanged.weights(), 1e-5)


class Compiled(mine.Net):
    def forward(self, x):
        return super().forward(x) * (torch.compiler.is_compiling() or not self.training)


def test_a_compiled_model_gives_the_same_weights_under_their_own_names():
    run = train(*own(), f"model._target_={__name__}.Compiled", "trainer.compile=eager", "trainer.epochs=1")
    assert_close(run.weights(), plain.fit(plain.fresh(mine.Net), mine.Points(), batches=plain.in_order(epochs=1)))
    assert "Did you mean inductor" in refusal(*own(), "trainer.compile=inducter")


def test_a_plain_run_imports_nothing_heavy_that_it_does_not_use():
    words = "optimizer=adamw", "scheduler=cosine", "strategy=ddp_cpu", "hydra.run.dir=run"
    command = [sys.executable, "-X", "importtime", "-m", "exptrain", "tracking.enabled=false", "trainer.epochs=1"]
    subprocess.run([*command, *words], check=True, env={"PYTHONPATH": str(ROOT)}, capture_output=True)
    imported = "".join(log.read_text() for log in Path("run/logs").iterdir())
    assert " torch.nn\n" in imported
    assert not [name for name in ("torch._dynamo", "sympy", "sklearn", "pandas") if f" {name}\n" in imported]


def pooling():
    block = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
    block += (nn.Hardtanh(inplace=True),)
    return nn.Sequential(*block, nn.Conv2d(4, 4, 2), nn.ReLU(), nn.MaxPool2d(2))


def test_pooling_first_gives_the_same_bits_and_leaves_slices_and_hooks_what_they_had():
    theirs, images = plain.fresh(pooling), torch.randn(5, 1, 12, 12).double().round()  # Rounding makes ties.
    convolutions.pool_first(ours := copy.deepcopy(theirs))
    assert "forward" in vars(ours)
    results = []
    for model in (ours, theirs):
        output = model(images)
        results.append([output, *torch.autograd.grad(output.sin().sum(), list(model.parameters())), model[:3](images)])
        model[2].register_forward_hook(lambda _, __, seen: results[-1].append(seen))
        model(images)
    torch.testing.assert_close(*results, rtol=0, atol=0)


def perceptron(kind="plain"):
    inputs = mine.Points().x.shape[1]
    model = nn.Sequential(nn.Linear(inputs, 9), nn.ReLU(), nn.Linear(9, 9), nn.ReLU(), nn.Linear(9, 9), nn.ReLU())
    model.append(nn.Linear(9, 3))
    if kind == "tied":
        model[4].weight = model[2].weight
    if kind == "frozen":
        model[2].bias.requires_grad = False
    if kind == "hooked":
        model[1].register_forward_hook(lambda _, __, output: 2 * output)
    if kind == "clamped":
        model[0].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    return model


@pytest.mark.parametrize("kind", ["plain", "tied", "frozen", "hooked", "clamped"])
def test_perceptrons_give_plain_pytorchs_weights(kind):
    words = *own(), f"model._target_={__name__}.perceptron", f"model.kind={kind}", "trainer.clip_grad_norm=0.2"
    expected = plain.fit(plain.fresh(perceptron, kind=kind), mine.Points(), clip=0.2)
    for strategy in ("single", "ddp_cpu", "gloo") if kind == "plain" else ("single",):
        assert_close(train(*words, *STRATEGIES[strategy]).weights(), expected)


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        return value.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.mul_(0.5)


def halved_loss(scores, labels):
    return Halved.apply(nn.functional.cross_entropy(scores, labels))


def test_a_loss_may_change_its_gradient_in_place():
    run = train(*own(), f"task.loss._target_={__name__}.halved_loss")
    assert_close(run.weights(), plain.fit(plain.fresh(mine.Net), mine.Points(), loss=halved_loss))


class Strided(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.output = nn.Conv2d(1, 4, 3), nn.Linear(144, 10)
        self.mixing = nn.Conv2d(4, 4, 1)

    def forward(self, images):
        return self.output(self.mixing(self.convolution(images)).as_strided((len(images), 144), (144, 1)))


def test_a_model_that_counts_on_the_usual_order_in_memory_keeps_it():
    words = "model=custom", f"model._target_={__name__}.Strided", "trainer.epochs=1", "split.train=128"
    assert_close(*(train(*words, f"trainer.channels_last={on}").weights() for on in (True, False)), 0)


class NoisyTogether(mine.Points):
    def __getitems__(self, rows):
        return [(self.x[row] + torch.randn(mine.FEATURES), self.y[row]) for row in rows]


class NoisyAlone(mine.Points):
    def __getitem__(self, row):
        return self.x[row] + torch.randn(mine.FEATURES), self.y[row]


def test_what_getitems_draws_is_kept():
    runs = (train(*own(), f"data.train._target_={__name__}.{name}") for name in ("NoisyTogether", "NoisyAlone"))
    assert_close(*(run.weights() for run in runs), 0)


class Langevin(torch.optim.SGD):
    def step(self):
        for tensor in self.param_groups[0]["params"]:
            tensor.grad += torch.randn_like(tensor)
        super().step()


def test_an_optimizer_that_draws_resumes_a_perceptron_to_the_same_bits():
    words = *own(), f"model._target_={__name__}.perceptron", f"optimizer._target_={__name__}.Langevin"
    run = train(*words, "trainer.epochs=1")
    exptrain.resume(run.dir, "trainer.epochs=2", quiet=True)
    assert_close(run.weights(), train(*words).weights(), 0)

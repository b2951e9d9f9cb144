"""BatchNorm on several workers is that of one process."""

import pytest
import torch
import torchvision
from torch import nn
from torch.utils.data import TensorDataset

import exptrain
from tests import mine, plain
from tests.harness import assert_close, own, refusal, train, under


def variants():
    return nn.Sequential(
        *(nn.BatchNorm1d(mine.FEATURES), nn.Linear(mine.FEATURES, 12), nn.Unflatten(1, (3, 2, 2))),
        *(nn.BatchNorm2d(3, momentum=None), nn.ReLU(inplace=True), nn.Flatten(2), nn.BatchNorm1d(3, affine=False)),
        *(nn.Flatten(), nn.Linear(12, 8), nn.BatchNorm1d(8, track_running_stats=False), nn.Linear(8, mine.CLASSES)),
    )


@pytest.mark.parametrize(("workers", "transport"), [(2, "shm"), (3, "gloo"), (5, "shm")])
def test_unequal_and_empty_shares(workers, transport):
    words = "strategy=ddp_cpu", f"strategy.workers={workers}", f"strategy.transport={transport}"
    run = train(*own(), f"model._target_={__name__}.variants", *words)
    model, val = plain.fit(plain.fresh(variants), mine.Points()), mine.Points(23, 1)
    assert_close(run.weights(), model)
    losses = (
        nn.functional.cross_entropy(model.eval()(val.x[r]), val.y[r], reduction="sum")
        for r in plain.in_order(23, 16, 1)
    )
    assert "alone" not in str(run.summary["notes"])
    assert run.series("val/loss")[-1] == pytest.approx(sum(losses).item() / 23, abs=1e-9)


def test_inputs_far_from_zero_lose_no_precision():
    data = mine.Points()
    data.x += 1e5
    model = plain.fresh(variants)
    run = train(
        *own()[-5:], "split.val=0", "split.test=0", "strategy=ddp_cpu", "strategy.workers=3", model=model, data=data
    )
    assert_close(run.weights(), plain.fit(model, data), 1e-8)


class Branching(mine.Net):
    """Only some samples, and so at times only some workers, reach a layer."""

    def __init__(self):
        super().__init__(norm=True)
        self.rare = nn.BatchNorm1d(20)

    def forward(self, x):
        values, chosen = self.first(x), (x[:, 0] * 1000).round() % 16 < 4
        if chosen.any():
            values = values.index_put((chosen,), self.rare(values[chosen]))
        return self.last(self.norm(values).tanh())


@under("ddp_cpu", "gloo")
def test_a_layer_that_only_some_workers_reach(strategy):
    run = train(*own(), *strategy, f"model._target_={__name__}.Branching", "data.val=null", "split.val=0")
    assert_close(run.weights(), plain.fit(plain.fresh(Branching), mine.Points()))


class OwnArithmetic(nn.BatchNorm1d):
    def forward(self, x):
        if self.training:
            self.running_mean.lerp_(x.detach().mean(0), 0.1)
        return (x - (x.mean(0) if self.training else self.running_mean)) * self.weight + self.bias


class AlwaysTraining(nn.BatchNorm1d):
    def train(self, mode=True):
        return self


def with_layer(name):
    return nn.Sequential(nn.Linear(mine.FEATURES, 9), globals()[name](9), nn.Tanh(), nn.Linear(9, mine.CLASSES))


@pytest.mark.parametrize("name", ["OwnArithmetic", "AlwaysTraining"])
def test_a_subclass_that_goes_its_own_way(name):
    words = *own(), f"model._target_={__name__}.with_layer", f"model.name={name}"
    assert_close(train(*words, "strategy=ddp_cpu", "strategy.workers=3").weights(), train(*words).weights())


def penalised(model, batch):
    with torch.enable_grad():
        inputs = batch[0].clone().requires_grad_()
        scores = model(inputs)
        (slope,) = torch.autograd.grad(scores[:, 0].square().sum(), inputs, create_graph=True)
    return nn.functional.cross_entropy(scores, batch[1]) + slope.square().mean()


def test_a_gradient_penalty_through_the_layer():
    words = *own(), "model.norm=true", f"task.step={__name__}.penalised"
    assert_close(train(*words, "strategy=ddp_cpu", "strategy.workers=2").weights(), train(*words).weights())


def test_it_resumes_to_the_same_bits_and_saves_plain_layers():
    words = *own(), "model.norm=true", "strategy=ddp_cpu", "strategy.workers=3", "trainer.precision=fp32"
    run = train(*words, "trainer.epochs=1")
    exptrain.resume(run.dir, "trainer.epochs=2", quiet=True)
    assert_close(run.weights(), train(*words).weights(), 0)
    assert type(exptrain.load(run.dir).norm) is nn.BatchNorm1d


def test_a_run_says_when_it_is_off_and_refuses_what_cannot_be():
    words = *own(), "model.norm=true", "strategy=ddp_cpu", "strategy.workers=2"
    assert "sync_batch_norm is off" in str(train(*words, "trainer.accumulate=2").summary["notes"])
    assert "in one piece" in refusal(*words, "trainer.accumulate=2", "strategy.sync_batch_norm=true")


@pytest.mark.parametrize("workers", [3, pytest.param(8, marks=pytest.mark.thorough)])
def test_resnet18(workers):
    torch.manual_seed(0)
    model, data = torchvision.models.resnet18(num_classes=3).double(), mine.Points(36)
    data.x = torch.randn(36, 3, 32, 32, dtype=torch.float64)
    words = "split.val=0", "split.test=0", "strategy=ddp_cpu", f"strategy.workers={workers}", "optimizer.lr=0.001"
    run = train(*own()[-5:], *words, "trainer.epochs=1", model=model, data=TensorDataset(data.x, data.y))
    assert_close(run.weights(), plain.fit(model, data, plain.sgd(model, lr=0.001), plain.in_order(36, epochs=1)))
    assert "alone" not in str(run.summary["notes"])

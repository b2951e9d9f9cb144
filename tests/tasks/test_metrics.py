import pytest
import torch
from sklearn import metrics
from torch import nn
from torch.utils.data import TensorDataset

import exptrain
from tests import mine, plain
from tests.harness import assert_close, train

WORDS = [
    "strategy=ddp_cpu",
    "strategy.workers=3",
    "trainer.precision=fp64",
    "trainer.batch_size=16",
    "trainer.epochs=2",
]


@pytest.mark.parametrize("offset", [0.0, 1e9])
def test_regression_metrics_are_scikit_learns(offset):
    x = mine.Points().x
    y = x[:, 1:3] * torch.tensor([1.0, 3.0]) + offset
    model = nn.Linear(6, 2).double()
    model.bias.data += offset
    run = train(*WORDS, model=model, data=dict.fromkeys(["train", "val", "test"], TensorDataset(x, y)))
    predicted = exptrain.load(run.dir, model=model)(x).detach()
    mse, mae = metrics.mean_squared_error(y, predicted), metrics.mean_absolute_error(y, predicted)
    assert run.summary["test"] == pytest.approx(
        {"loss": mse, "mse": mse, "mae": mae, "r2": metrics.r2_score(y, predicted)}
    )


def test_a_model_that_ends_in_a_softmax_trains_like_one_that_does_not():
    model = plain.fresh(mine.Net)
    logits = train(*WORDS, model=nn.Sequential(model), data=mine.Points())
    softmax = train(*WORDS, "task.outputs=probabilities", model=nn.Sequential(model, nn.Softmax(1)), data=mine.Points())
    assert_close(softmax.weights(), logits.weights())


def test_a_class_for_each_position_with_some_ignored():
    x = torch.randn(50, 2, 9, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    y = (x[:, 0] > 0).long().masked_fill(x[:, 1] > 0.5, -100)
    model = nn.Conv1d(2, 2, 1)
    run = train(*WORDS, model=model, data=dict.fromkeys(["train", "val", "test"], TensorDataset(x, y)))
    scores = exptrain.load(run.dir, model=model)(x).detach()
    accuracy = metrics.accuracy_score(y[y >= 0], scores.argmax(1)[y >= 0])
    assert run.summary["test"] == pytest.approx(
        {"loss": nn.functional.cross_entropy(scores, y).item(), "accuracy": accuracy}
    )


def test_bf16_learns_and_saves_fp32_weights():
    run = train("trainer.precision=bf16", "trainer.epochs=4", "strategy=ddp_cpu")
    assert run.summary["test"]["accuracy"] > 0.85
    assert {tensor.dtype for tensor in run.weights().values()} == {torch.float32}


@pytest.mark.parametrize("labels", [1, 3])
def test_binary_metrics_are_scikit_learns(labels):
    x = mine.Points().x
    y = (x[:, 1 : 1 + labels] > 0.3).long().squeeze(1)
    run = train(*WORDS, "task=binary", data=dict.fromkeys(["train", "val", "test"], TensorDataset(x, y)))
    chances = exptrain.load(run.dir)(x).sigmoid().detach().flatten()
    truth, said = y.flatten(), chances > 0.5
    expected = {"loss": metrics.log_loss(truth, chances), "accuracy": metrics.accuracy_score(truth, said)}
    assert run.summary["test"] == pytest.approx(expected | {"f1": metrics.f1_score(truth, said)})

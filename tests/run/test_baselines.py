"""Every run with labels has a baseline, as scikit-learn's dummies score it, and says when it did not beat it."""

import numpy as np
import pandas as pd
import pytest
from sklearn import dummy, metrics
from torch.utils.data import default_collate

from tests.data.tabular.samples import houses, saved
from tests.harness import own, train, train_aloud, under

TABLE = ["data=table", "data.path=data.csv", "split=chronological", "trainer.epochs=1", "model.hidden=8"]
VERDICT = "The model did not beat the baseline"


def dummy_says(estimator, truth):
    return estimator.fit(np.zeros(64), truth[:64]).predict(np.zeros(8))


@under("single", "ddp_cpu", "fedavg")
def test_majority_class(strategy):
    saved(frame := houses().assign(kind=["flat"] * 40 + ["villa"] * 34 + ["flat"] * 3 + ["villa"] * 3))
    expected = metrics.accuracy_score(frame.kind[72:], dummy_says(dummy.DummyClassifier(), frame.kind))
    assert train(*TABLE, "data.targets=kind", *strategy).summary["baselines"] == {
        "majority_class": {"accuracy": expected}
    }


def test_majority_of_each_label():
    saved(frame := houses().assign(a=lambda rows: 1 * (rows.area > 1000), b=lambda rows: 1 * (rows.balance > 2000)))
    truth, said = frame[["a", "b"]][72:].to_numpy(), dummy_says(dummy.DummyClassifier(), frame[["a", "b"]])
    ours = train(*TABLE, "data.targets=[a,b]").summary["baselines"]["majority_class"]
    assert ours["accuracy"] == pytest.approx((truth == said).mean())
    assert ours["f1"] == pytest.approx(metrics.f1_score(truth, said, average="micro"))


@pytest.mark.parametrize(("lr", "is_beaten"), [(0.02, True), (0, False)])
def test_mean_and_the_verdict(lr, is_beaten, capfd):
    saved(frame := houses())
    run = train_aloud(
        *TABLE, "data.targets=price", "data.inputs=area", f"optimizer.lr={lr}", "trainer.epochs=20", "seed=1"
    )
    truth, said = frame.price[72:], dummy_says(dummy.DummyRegressor(), frame.price)
    ours = run.summary["baselines"]["mean"]
    assert (ours["mse"], ours["r2"]) == pytest.approx(
        (metrics.mean_squared_error(truth, said), metrics.r2_score(truth, said)), rel=1e-4
    )
    assert (run.summary["test"]["mse"] < ours["mse"]) == is_beaten == (VERDICT not in capfd.readouterr().out)


def test_targets_that_a_collate_function_changes():
    np.savez("set.npz", x=np.random.default_rng(0).normal(size=(80, 2)), y=(targets := np.linspace(5000, 6000, 80)))
    words = ["data=files", "data.path=set.npz", "split=chronological", "trainer.epochs=1"]
    run = train(*words, f"loader.collate_fn={__name__}.in_thousands")
    assert run.summary["baselines"]["mean"]["mse"] == pytest.approx((targets[72:] / 1000).var(), rel=1e-3)


def in_thousands(samples):
    inputs, targets = default_collate(samples)
    return inputs, targets / 1000


def test_a_users_data_set_without_a_test_part_gets_one_on_validation(capfd):
    ((name, scores),) = train_aloud(*own()).summary["baselines"].items()
    assert f"{name}: val/{next(iter(scores))}" in capfd.readouterr().out


def test_the_default_model_of_a_series_follows_a_trend():
    saved(pd.DataFrame({"price": 50 + np.random.default_rng(0).normal(0.3, 0.6, 300).cumsum()}))
    summary = train("data=timeseries", "data.path=data.csv", "strategy.workers=1").summary
    assert summary["test"]["mse"] < 1.2 * summary["baselines"]["repeat_last_value"]["mse"]

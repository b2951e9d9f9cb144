import numpy as np
import pandas as pd
import pytest
import torch
import torchmetrics  # noqa: F401  Once here, not in each run.
from sklearn import metrics

import exptrain
from tests import mine
from tests.harness import STRATEGIES, own, refusal, train

TORCHMETRICS = "torchmetrics.classification"


def last_label(predictions, targets):
    return {"label": targets[-1], "count": len(predictions)}


def step(model, batch):
    scores = model(batch[0])
    return {"loss": torch.nn.functional.cross_entropy(scores, batch[1]), "prediction": scores, "target": batch[1]}


@pytest.mark.parametrize(
    ("strategy", "task"), [("ddp_cpu", []), ("pool", []), ("gloo", [f"task.step={__name__}.step"])]
)
def test_metrics_that_are_no_means_are_those_of_the_whole_part(strategy, task):
    run = train(
        *own(),
        *STRATEGIES[strategy],
        *task,
        f"task.metrics.f1={{_target_:{TORCHMETRICS}.MulticlassF1Score,num_classes:3}}",
        f"task.metrics.auc={{_target_:{TORCHMETRICS}.MulticlassAUROC,num_classes:3,average:none}}",
        f"task.metrics.last={__name__}.last_label",
        "trainer.monitor=val/f1",
    )
    data = mine.Points(count=23, seed=1)
    chances, val = exptrain.load(run.dir)(data.x).softmax(1).detach(), run.summary["val"]
    assert val["f1"] == pytest.approx(metrics.f1_score(data.y, chances.argmax(1), average="macro"))
    areas = metrics.roc_auc_score(data.y, chances, multi_class="ovr", average=None)
    assert [val[f"auc/{label}"] for label in range(3)] == pytest.approx(areas)
    assert (val["last/label"], val["last/count"]) == (data.y[-1], 23)
    assert run.summary["best"]["value"] == max(run.series("val/f1"))


def test_a_function_of_scikit_learn_gets_the_truth_first_and_in_the_datas_own_units():
    x = np.random.default_rng(0).normal(size=200)
    pd.DataFrame({"x": x, "y": 500 + 40 * x}).to_csv("rows.csv", index=False)
    words = "task.metrics.r=sklearn.metrics.r2_score", "task.metrics.e=sklearn.metrics.mean_absolute_error"
    test = train("data=table", "data.path=rows.csv", "data.targets=y", "trainer.epochs=1", *words).summary["test"]
    assert (test["r"], test["e"]) == pytest.approx((test["r2"], test["mae"]), rel=1e-5)


def test_a_metric_that_cannot_work_is_refused_before_training():
    assert "needs num_classes" in refusal(*own(), f"task.metrics.f1={TORCHMETRICS}.MulticlassF1Score")
    assert "computing task.metrics.odd" in refusal(*own(), "task.metrics.odd=builtins.len")
    assert "computing task.metrics.f1" in refusal(*own(), "task.metrics.f1=sklearn.metrics.f1_score")
    assert "trainer.mode" in refusal(*own(), f"task.metrics.m={__name__}.last_label", "trainer.monitor=val/m/label")

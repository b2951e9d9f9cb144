from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

from exptrain.data.base import Data, Part
from exptrain.inference.evaluate import evaluate_run
from exptrain.inference.saved_run import SavedRun
from exptrain.training.eval_samples import with_eval_samples
from tests import mine, plain
from tests.harness import Command, Run, own, train


def chosen(count, most):
    part = Part.whole(range(count))
    return with_eval_samples(Data(part, part, part, "regression"), most).val.rows


def test_the_samples_are_spread_over_the_part_without_a_stride():
    rows = chosen(2400, 100)
    assert (rows // 24).tolist() == list(range(100))
    assert len((rows % 24).unique()) > 20
    assert torch.equal(chosen(5, 100), torch.arange(5))


@pytest.mark.parametrize("workers", [1, 3])
def test_the_metrics_are_those_of_the_chosen_samples(workers):
    words = "trainer.eval_samples=10", "trainer.batch_size=4", "strategy=ddp_cpu", f"strategy.workers={workers}"
    run, model, data, rows = train(*own(), *words), plain.fresh(mine.Net), mine.Points(23, seed=1), chosen(23, 10)
    model.load_state_dict(run.weights())
    assert run.series("val/loss")[-1] == pytest.approx(cross_entropy(model(data.x[rows]), data.y[rows]).item(), 1e-9)


def test_evaluate_repeats_the_runs_test_or_takes_all():
    run, whole = train("trainer.epochs=1", "trainer.eval_samples=20"), train("trainer.epochs=1")
    assert run.summary["test"] != whole.summary["test"]
    metrics, notes = evaluate_run(SavedRun(run.dir))
    assert metrics == pytest.approx(run.summary["test"])
    assert any("trainer.eval_samples" in note for note in notes)
    assert evaluate_run(SavedRun(run.dir, ["trainer.eval_samples=null"]))[0] == pytest.approx(whole.summary["test"])


def test_the_run_says_so_and_shows_no_baseline_of_other_samples():
    Path("series.csv").write_text("value\n" + "".join(f"{value}\n" for value in np.sin(np.arange(1500) / 9)))
    words = "data=timeseries", "data.path=series.csv", "data.targets=value", "trainer.epochs=1"
    command = Command(*words, "trainer.eval_samples=9", "tracking.enabled=false", "hydra.run.dir=run")
    assert command.wait() == 0, command.output
    output = " ".join(command.output.split())
    assert "the metrics are those of 9 of the" in output
    assert "No baseline is shown (repeat_last_value)" in output
    assert Run("run").summary["baselines"] == {}
    assert "Evaluated on 9 samples." not in evaluate_run(SavedRun("run", ["data.path=series.csv"]))[1]

"""The numbers behind a run's picture of its predictions, and metrics of many values."""

import json
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure
from sklearn.metrics import confusion_matrix
from torch.nn import functional

import exptrain
from exptrain import cli
from exptrain.run.predictions import draw_predictions, remove_predictions
from exptrain.storage.folder import RunFolder
from exptrain.tasks.base import Pairs
from exptrain.training import sketches
from tests import mine
from tests.harness import Run, own, train_aloud, under

THREE = ["strategy=ddp_cpu", "strategy.workers=3"]
ONE_AND_THREE = pytest.mark.parametrize("workers", [["strategy=single"], THREE], ids=["one", "three"])
WITH_TEST = ["data.test._target_=tests.mine.Points", "data.test.count=57", "data.test.seed=2", "split.test=null"]
HERE = "tests.run.test_pictures"


def sketched(*words, start=exptrain.train):
    """The run, and what it would have drawn."""
    with mock.patch("exptrain.run.runner.draw_curves"), mock.patch("exptrain.run.runner.draw_predictions") as draw:
        run = Run(start(*words, quiet=True)["dir"])
    return run, draw.call_args and draw.call_args.args[1]


def outputs_of(run, data, **options):
    model = mine.Net(**options).double()
    model.load_state_dict(run.weights("best.pt"))
    return model(data.x).detach()


def confusions_of(run, data):
    return confusion_matrix(data.y, outputs_of(run, data).argmax(1), labels=range(mine.CLASSES)).tolist()


def drawn(sketch):
    with mock.patch.object(Figure, "savefig", autospec=True, side_effect=Figure.savefig) as savefig:
        draw_predictions(RunFolder("."), sketch, "test")
    return savefig.call_args.args[0]


@under()
def test_the_confusions_are_scikit_learns(strategy):
    run, sketch = sketched(*own(), *WITH_TEST, *strategy)
    assert sketch["counts"] == confusions_of(run, mine.Points(57, seed=2))


def test_without_a_test_part_they_are_those_of_the_best_validation_even_before_a_resume():
    worst_is_best = "trainer.mode=max", "optimizer.lr=0.01"
    run, first = sketched(*own(), *THREE, *worst_is_best)
    run, second = sketched(run.dir, "trainer.epochs=4", "strategy.workers=1", start=exptrain.resume)
    assert (run.summary["best"]["epoch"], run.summary["epochs"]) == (1, 4)
    assert run.series("val/accuracy")[0] != run.series("val/accuracy")[-1]
    assert first["counts"] == second["counts"] == confusions_of(run, mine.Points(23, seed=1))


def with_predictions(model, batch):
    scores = model(batch[0])
    return {"loss": functional.cross_entropy(scores, batch[1]), "prediction": scores, "target": batch[1]}


def only_loss(model, batch):
    return with_predictions(model, batch)["loss"]


def test_an_own_step_has_a_picture_if_it_returns_its_predictions():
    run, sketch = sketched(*own(), *THREE, f"task.step={HERE}.with_predictions", "trainer.accumulate=2")
    assert sketch["counts"] == confusions_of(run, mine.Points(23, seed=1))
    assert sketched(*own(), "strategy=single", f"task.step={HERE}.only_loss")[1] is None


def test_the_sample_of_numbers_is_bounded_and_the_same_on_any_number_of_workers(monkeypatch):
    monkeypatch.setattr(sketches, "_MOST_POINTS", 20)
    words = *own(), *WITH_TEST, *(f"data.{part}.kind=numbers" for part in ("train", "val", "test")), "model.outputs=1"
    data, truths = mine.Points(57, seed=2, kind="numbers"), []
    for workers in (["strategy=single"], THREE):
        run, sketch = sketched(*words, *workers)
        (target,) = sketch["targets"]
        rows = [data.y.tolist().index(value) for value in target["truth"]]
        assert (len(set(rows)), sketch["values"]) == (20, 57)
        assert {row // 16 for row in rows} == {0, 1, 2, 3}
        assert target["prediction"] == pytest.approx(outputs_of(run, data, outputs=1)[rows, 0].tolist())
        truths.append(target["truth"])
    assert truths[0] == truths[1]


@ONE_AND_THREE
def test_a_forecast_is_in_the_original_units_as_predict_gives_it(workers):
    load = 500 + 40 * np.sin(np.arange(200) / 3) + np.arange(200)
    pd.DataFrame({"load": load}).to_csv("load.csv", index=False)
    series = "data=timeseries", "data.path=load.csv", "data.window=8", "data.horizon=4", "model=dlinear"
    short = "trainer.epochs=1", "trainer.batch_size=8", "trainer.accumulate=2", "tracking.enabled=false"
    run, sketch = sketched(*series, *short, *workers)
    assert cli.main(["predict", str(run.dir), "load.csv", "--output", "forecasts.csv"]) == 0
    forecasts = pd.read_csv("forecasts.csv").query("part == 'test'")["load"].to_numpy().reshape(-1, 4)
    truth = np.lib.stride_tricks.sliding_window_view(load, 4)[-len(forecasts) :]

    (target,) = sketch["targets"]
    assert (target["name"], target["starts"]) == ("load", list(range(0, len(truth), 4)))
    assert target["errors"] == pytest.approx(np.abs(forecasts - truth).mean(0), rel=1e-4)
    np.testing.assert_allclose(target["windows"], [truth[::4], forecasts[::4]], rtol=1e-5)
    over_time, against_truth, by_step = drawn(sketch).axes
    np.testing.assert_allclose(over_time.lines[0].get_ydata(), truth[::4].ravel(), rtol=1e-5)
    np.testing.assert_allclose(np.sort(against_truth.lines[0].get_xdata()), np.sort(truth.ravel()), rtol=1e-5)
    assert list(by_step.lines[0].get_ydata()) == target["errors"]


def test_a_binary_label_is_counted_under_its_names_which_stay_text():
    x = np.random.default_rng(0).normal(size=100)
    table = pd.DataFrame({"x": x, "kind": np.where(x > 0.5, r"$\oops$", "_plain"), "big": x > 0, "small": x < 1})
    table.to_csv("kinds.csv", index=False)
    words = "data=table", "data.path=kinds.csv", "task=binary", "trainer.epochs=1", "tracking.enabled=false"
    run, sketch = sketched(*words, "data.targets=kind", "data.inputs=x", *THREE)
    assert cli.main(["predict", str(run.dir), "kinds.csv", "--output", "said.csv"]) == 0
    said = pd.read_csv("said.csv").query("part == 'test'")
    expected = confusion_matrix(table["kind"][said.index], said["kind"], labels=sketch["names"])
    assert sketch["counts"] == expected.tolist()
    assert {r"\$\oops\$", "_plain"} <= {text.get_text() for text in drawn(sketch).axes[0].texts}
    assert sketched(*words, "data.targets=[big,small]", "data.inputs=x", "strategy=single")[1] is None


@pytest.mark.parametrize(("classes", "most_cells"), [(1000, 100_000), (50_000, 3000)])
def test_of_many_classes_the_most_confused_are_shown_with_exact_counts(classes, most_cells, monkeypatch):
    monkeypatch.setattr(sketches, "_MOST_CELLS", most_cells)
    truth, said = np.random.default_rng(0).integers(classes, size=(2, 20_000))
    truth[::100], said[::100] = 70, 30
    ranks = [sketches.Confusions(classes) for _ in range(3)]
    for number, rows in enumerate([np.arange(0), *np.array_split(np.arange(20_000), 10)]):
        ranks[number % 3].add(Pairs(truth[rows], said[rows]), None, 0)
    for other in ranks[1:]:
        ranks[0].merge(other)
    sketch = ranks[0].sketch(SimpleNamespace(classes=None), "test", {"labels": 20_000})
    shown, counts = list(map(int, sketch["names"])), np.array(sketch["counts"])
    assert len(ranks[0]._cells) <= most_cells
    assert (len(shown), sketch["classes"], {30, 70} <= set(shown)) == (20, classes, True)
    assert counts[:, :-1].tolist() == confusion_matrix(truth, said, labels=shown).tolist()
    assert counts.sum(1).tolist() == [(truth == label).sum() for label in shown]
    assert "other" in {text.get_text() for text in drawn(sketch).axes[0].texts}


def test_a_picture_of_an_earlier_end_goes_and_a_failure_to_draw_loses_nothing(capsys):
    with mock.patch("exptrain.run.runner.draw_curves"):
        run = Run(exptrain.train(*own(), "strategy=single", quiet=True)["dir"])
    assert (run.dir / "confusion_matrix.png").read_bytes().startswith(b"\x89PNG")
    with mock.patch.object(Figure, "savefig", side_effect=RuntimeError("no font")):
        assert exptrain.resume(run.dir, "trainer.epochs=3")["status"] == "finished"
    assert "could not be drawn: RuntimeError: no font" in capsys.readouterr().out
    assert not (run.dir / "confusion_matrix.png").exists()


def test_a_users_file_of_the_same_name_stays():
    Path("confusion_matrix.png").write_bytes(b"mine")
    remove_predictions(RunFolder("."))
    draw_predictions(RunFolder("."), {"names": ["a", "b"], "counts": [[1, 0], [0, 1]], "classes": 2}, "test")
    assert Path("confusion_matrix.png").read_bytes() == b"mine"


def matrix(scores, labels):
    return confusion_matrix(labels, scores.argmax(1), labels=range(mine.CLASSES))


def pair(scores, labels):
    return {"low": scores.min(), "high": scores.max()}


def huge(scores, labels):
    return torch.arange(1600).reshape(40, 40)


@ONE_AND_THREE
def test_a_metric_of_many_values_goes_to_files_and_not_to_the_terminal(workers, capsys):
    metrics = (f"task.metrics.{name}={HERE}.{name}" for name in ("matrix", "pair", "huge"))
    run = train_aloud(*own(), *WITH_TEST, *workers, *metrics, "trainer.monitor=val/matrix/4", "trainer.mode=max")
    shown = capsys.readouterr().out
    assert shown.count("artifacts/PART_matrix-STEP.json") == 1
    assert ("val/matrix/4 " in shown, "test/pair/low " in shown, "matrix/3" in shown) == (True, True, False)

    def saved(name, step):
        return json.loads((run.dir / f"artifacts/{name}-{step:09}.json").read_text())

    expected = confusions_of(run, mine.Points(57, seed=2))
    assert saved("test_matrix", 14) == expected
    assert saved("val_matrix", run.summary["best"]["step"]) == confusions_of(run, mine.Points(23, seed=1))
    assert saved("val_huge", 7) == huge(None, None).tolist()
    assert [run.summary["test"][f"matrix/{place}"] for place in range(9)] == np.ravel(expected).tolist()
    assert len(run.series("val/matrix/3")) == 2
    assert not [name for name in run.summary["test"] if "huge" in name]
    assert not list(run.dir.glob("artifacts/*pair*"))

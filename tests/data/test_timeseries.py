from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics
from torch.nn import functional

from exptrain.models.dlinear import DLinear
from tests.data.tabular.samples import loads, predicted, read_series, refused, samples, saved, splitter
from tests.harness import SHARED, refusal, train, under

SERIES = ["data=timeseries", "data.path=data.csv", "data.time=time", "data.group=site", "data.targets=load"]
SERIES += ["data.window=4", "data.horizon=2", "trainer.epochs=1", "optimizer.lr=0.002"]


def with_holes():
    frame = loads().drop([30, 31, 170])
    frame.loc[[10, 90], "load"] = frame.loc[[0, 12, 32], "wind"] = np.nan
    return frame


def by_hand(frame):
    """Each part's windows of (load, wind) and the loads that follow, in the data's own units."""
    parts = [[], [], []]
    for _, rows in frame.groupby("site"):
        held = round(0.2 * len(rows))
        part = np.repeat([0, 1, 2], [len(rows) - 2 * held, held, held])
        stretch = (rows.time.diff() != pd.Timedelta("1h")).cumsum()
        filled = rows[["load", "wind"]].groupby(stretch).ffill().to_numpy()
        for at in range(4, len(rows) - 1):
            ahead = rows.load.to_numpy()[at : at + 2]
            if stretch.iloc[at - 4] == stretch.iloc[at + 1] and part[at] == part[at + 1] and not np.isnan(ahead).any():
                parts[part[at]].append((filled[at - 4 : at], ahead))
    return [[np.array(side) for side in zip(*part, strict=True)] for part in parts]


def test_windows_respect_gaps_series_and_parts_and_are_scaled_by_the_training_rows():
    frame = with_holes()
    data = read_series(saved(frame.sample(frac=1, random_state=0)))
    training = pd.concat([frame[frame.site == "north"][:58], frame[frame.site == "south"][:59]])[["load", "wind"]]
    mean, deviation = training.mean().to_numpy(), training.std(ddof=0).to_numpy()
    for (inputs, targets), (past, ahead) in zip(samples(data), by_hand(frame), strict=True):
        np.testing.assert_allclose(inputs[..., :2], np.nan_to_num((past - mean) / deviation), atol=1e-12)
        np.testing.assert_allclose(targets[..., 0], (ahead - mean[0]) / deviation[0], atol=1e-12)
    assert "2 gaps in time" in data.notes[1]


def test_the_baseline_repeats_the_last_value():
    past, ahead = by_hand(with_holes())[2]
    truth, said = ahead.ravel(), past[:, -1, 0].repeat(2)
    ours = read_series(saved(with_holes())).baselines["repeat_last_value"]
    assert ours["mse"] == pytest.approx(metrics.mean_squared_error(truth, said))
    assert ours["mae"] == pytest.approx(metrics.mean_absolute_error(truth, said))
    assert ours["r2"] == pytest.approx(metrics.r2_score(truth, said))


def test_counts_are_rows_of_each_series_and_files_are_series():
    Path("sites").mkdir()
    for site, rows in loads().groupby("site"):
        saved(rows.drop(columns="site"), f"sites/{site}.csv")
    data = read_series("sites", splitter(train=50, val=10, test=20), group=[])
    assert [len(part) for _, part in data.parts()] == [2 * 45, 2 * 9, 2 * 19]
    assert data.groups.names == ["north", "south"]


def test_whole_series_can_be_held_out():
    data = read_series(saved(loads()), splitter("group", val=0))
    owners = [set(data.groups.of_row[part.rows].tolist()) for part in (data.train, data.test)]
    assert sorted(owners, key=min) == [{0}, {1}]


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"group": []}, "row 102 has the same time as row 2"),
        ({"split": splitter("random")}, "split=chronological"),
        ({"window": 200}, "Lower data.window"),
        ({"horizon": 21}, "validation part of 40 rows holds no window"),
        ({"split": splitter(train=90, val=10, test=10)}, "Series north"),
    ],
)
def test_mistaken_keys(keys, said):
    assert said in refused(read_series, saved(loads()), **keys)


@pytest.mark.parametrize("freq", ["MS", "ME", "QS", "YE", "B", "28D", "15min"])
def test_forecasts_continue_the_calendar(freq):
    whole = loads(102, start="1990-01-31" if freq != "B" else "2020-01-06", freq=freq)
    saved(whole.groupby("site").head(100))
    run = train(*SERIES, "model=dlinear")
    assert sum(run.summary["samples"].values()) == 2 * (95 - 2)
    answers = predicted(run, "data.csv", "data.forecasts=last")
    future = whole.groupby("site").tail(2)
    assert answers.site.tolist() == future.site.tolist()
    assert pd.to_datetime(answers.time).tolist() == future.time.tolist()


def test_each_row_can_be_taken_as_a_step():
    gapless = read_series(saved(loads().drop(30)), step="row")
    torch.testing.assert_close(samples(gapless), samples(read_series("data.csv", time=[])))
    assert len(gapless.train) == len(read_series("data.csv").train) + 5


@under("single", "ddp_cpu", "pool", "hogwild", "diloco", "loaders")
def test_forecasts_for_the_test_windows_give_the_test_metric(strategy):
    saved(frame := with_holes())
    run = train(*SERIES, "model=rnn", "model.hidden=4", *strategy)
    answers = predicted(run, "data.csv").query("part == 'test'").astype({"time": frame.time.dtype})
    both = answers.merge(frame, on=["site", "time"])
    assert len(both) == 2 * run.summary["samples"]["test"]
    assert metrics.mean_squared_error(both.load_y, both.load_x) == pytest.approx(run.summary["test"]["mse"], 1e-5)


@pytest.mark.parametrize("horizon", [1, 3])
def test_labels_are_forecast_too(horizon):
    frame = loads()
    saved(frame := frame.assign(sky=np.where(frame.wind > 6, "storm", np.where(frame.wind > 3, "breeze", "calm"))))
    run = train(*SERIES, "data.targets=sky", f"data.horizon={horizon}")
    answers = predicted(run, "data.csv").query("part == 'test'").astype({"time": frame.time.dtype})
    both = answers.merge(frame, on=["site", "time"])
    assert (both.sky_x == both.sky_y).mean() == pytest.approx(run.summary["test"]["accuracy"])


def test_series_become_clients():
    saved(loads())
    run = train(*SERIES, "strategy=fedavg", "strategy.workers=2")
    assert run.series("client_loss/north") and run.series("client_val_loss/south")


@pytest.mark.parametrize("kernel", [1, 4, 25])
def test_dlinear_maps_the_moving_average_and_the_rest(kernel):
    model = DLinear([12, 3], [5, 2], [2, 0], kernel).double()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    inputs = torch.randn(7, 12, 3, dtype=torch.float64)
    series = inputs[..., [2, 0]].mT
    trend = functional.avg_pool1d(functional.pad(series, (kernel // 2, (kernel - 1) // 2), "replicate"), kernel, 1)
    torch.testing.assert_close(model(inputs), (model.trend(trend) + model.remainder(series - trend)).mT)


def test_dlinear_needs_each_targets_own_past():
    saved(loads())
    assert "every target among the inputs" in refusal(*SERIES, "model=dlinear", "data.inputs=wind")


@pytest.mark.parametrize("recipe", ["forecast", "stations"])
def test_a_recipe_without_its_data_says_where_that_is(recipe):
    assert "published" in (error := refusal(f"+experiment={recipe}"))
    assert "Set data.path" in error


@pytest.mark.skipif(not SHARED.is_dir(), reason="the real data is not here")
def test_the_forecast_recipe_has_the_published_windows_and_baseline():
    summary = train("+experiment=forecast", f"data.path={SHARED}/data/ett/ETTh1.csv", "trainer.epochs=1").summary
    assert summary["samples"] == {"train": 8209, "val": 2785, "test": 2785}
    assert summary["baselines"]["repeat_last_value"]["mse_scaled"] == pytest.approx(1.294, abs=5e-4)
    assert summary["test"]["mse_scaled"] < 0.5

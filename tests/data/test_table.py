import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from exptrain import cli
from tests.data.tabular.samples import houses, predicted, read_table, refused, samples, saved, splitter
from tests.harness import SHARED, train, under

TABLE = ["data=table", "data.path=data.csv", "trainer.epochs=2", "model.hidden=8"]


def test_everything_is_fitted_on_the_training_part_alone():
    frame = houses()
    frame.loc[75, "city"] = "Lima"
    data = read_table(saved(frame), inputs=["area", "balance", "city"], split=splitter("chronological"))
    training = frame[:64]
    numbers = StandardScaler().fit(training[["area", "balance"]]).transform(frame[["area", "balance"]])
    cities = OneHotEncoder(handle_unknown="ignore").fit(training[["city"]]).transform(frame[["city"]]).toarray()
    prices = StandardScaler().fit(training[["price"]]).transform(frame[["price"]])
    inputs, targets = (torch.cat(tensors) for tensors in zip(*samples(data), strict=True))
    np.testing.assert_allclose(inputs, np.c_[np.nan_to_num(numbers), frame.balance.isna(), cities], atol=1e-12)
    np.testing.assert_allclose(targets, prices, atol=1e-12)


def test_the_notes_say_what_became_of_each_column_and_row():
    frame = houses().assign(Id=range(80), same=1, blank=np.nan)
    frame.loc[[5, 6], "price"] = -200
    notes = "\n".join(read_table(saved(frame), missing=["-200"]).notes)
    assert "Left out 2 rows with no price; the first is data.csv, row 7." in notes
    for said in ("overrules this): Id, name.", "constant in the training part: same.", "part: blank.", "balance (2)"):
        assert said in notes


def test_many_categories_are_capped_and_numbers_may_be_categories():
    data = read_table(saved(houses()), inputs=["name", "area"], categorical=["area"], max_categories=5)
    assert data.sizes["input_shape"] == [10]


def test_one_mapping_for_labels_that_start_at_three_or_miss_a_part():
    frame = houses().assign(grade=[3, 5] * 39 + [5, 8])
    data = read_table(saved(frame), ["grade"], split=splitter("chronological"))
    assert (data.task, data.classes) == ("classification", [3, 5, 8])
    assert [data.classes[place] for _, targets in samples(data) for place in targets] == frame.grade.tolist()


def test_groups_stay_whole_and_times_in_order():
    frame = houses().sample(frac=1, random_state=0)
    data = read_table(saved(frame), group=["city"], split=splitter("group"))
    assert sorted(city for _, part in data.parts() for city in set(frame.city.iloc[part.rows])) == data.groups.names
    data = read_table("data.csv", time=["sold"])
    prices = samples(data)[2][1][:, 0] * data.target_scale.deviation[0] + data.target_scale.mean[0]
    np.testing.assert_allclose(prices, houses().price[-8:])


def test_a_folder_of_files_that_were_saved_differently():
    Path("parts").mkdir()
    Path("parts/README.txt").write_text("About these files")
    saved(houses()[:50], "parts/a.csv")
    saved(houses()[50:].iloc[:, ::-1], "parts/b.csv", sep=";", decimal=",", date_format="%d.%m.%Y")
    for path in ("parts", "parts/*.csv"):
        torch.testing.assert_close(samples(read_table(path)), samples(read_table(saved(houses()))))
    saved(houses().drop(columns="area"), "parts/c.csv")
    assert "c.csv has no column area" in refused(read_table, "parts")


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"targets": []}, "Set data.targets"),
        ({"targets": ["name"]}, "too many for classes"),
        ({"targets": ["kind"], "task": "regression"}, "row 2, column kind"),
        ({"targets": ["kind"], "task": "binary"}, "needs two labels"),
        ({"inputs": ["area", "PRICE"]}, "both data.inputs and data.targets"),
    ],
)
def test_mistaken_keys(keys, said):
    assert said in refused(read_table, saved(houses()), **keys)


@under("ddp_cpu", "hogwild", "pool", "fedavg", "prefetch")
def test_predictions_on_the_test_rows_give_the_test_metric(strategy):
    frame = houses()
    saved(frame)
    run = train(*TABLE, "data.targets=price", "optimizer.lr=0.002", *strategy)
    answers = predicted(run, "data.csv")
    assert answers.name.tolist() == frame.name.tolist()
    held_out = frame[answers.part == "test"]
    alone = predicted(run, saved(held_out.drop(columns="price"), "new.csv", sep=";", decimal=","))
    assert metrics.mean_squared_error(held_out.price, alone.price) == pytest.approx(run.summary["test"]["mse"], 1e-5)


@pytest.mark.parametrize(("targets", "task"), [("kind", "auto"), ("big", "binary"), ("[big,dear]", "auto")])
def test_labels_come_back_in_the_users_terms(targets, task, capsys):
    frame = houses()
    frame = frame.assign(big=np.where(frame.area > 2000, "yes", "No"), dear=(frame.price > 5000).astype(int))
    saved(frame)
    run = train(*TABLE, f"data.targets={targets}", f"task={task}", "split.test=0.3")
    answers, names = predicted(run, "data.csv"), targets.strip("[]").split(",")
    right = (answers[names] == frame[names])[answers.part == "test"]
    assert right.to_numpy().mean() == pytest.approx(run.summary["test"]["accuracy"])
    saved(frame[answers.part == "test"], "new.csv")
    capsys.readouterr()
    assert cli.main(["evaluate", str(run.dir), "data.path=new.csv", "split.test=1.0"]) == 0
    assert json.loads(capsys.readouterr().out) == pytest.approx(run.summary["test"], 1e-5)


@pytest.mark.skipif(not SHARED.is_dir(), reason="the real data is not here")
def test_air_quality_is_read_as_pandas_reads_it_when_told_how():
    path = SHARED / "data/air-quality-uci/AirQualityUCI.csv"
    frame = pd.read_csv(path, sep=";", decimal=",", na_values=[-200]).dropna(subset="CO(GT)")
    data = read_table(path, ["CO(GT)"], missing=["-200"])
    assert sum(len(part) for _, part in data.parts()) == len(frame) == 7674
    for entry in data.preprocessing["inputs"]:
        if entry["name"] not in ("Date", "Time"):
            assert entry["mean"] == pytest.approx(frame[entry["name"]].iloc[data.train.rows].mean())

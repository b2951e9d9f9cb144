"""What a column is taken for, and how the run shows it."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from exptrain import cli
from tests.data.tabular.samples import houses, predicted, read_table, refused, saved, shown, values_of
from tests.harness import train, train_aloud

SHORT = ["data=table", "data.path=data.csv", "trainer.epochs=1", "model.hidden=8"]


def with_column(cells):
    return saved(houses(60).assign(x=np.resize(cells, 60))[["x", "area", "price"]])


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        (["Junior 12", "Junior 14", "Marathon 10"], "category of 3"),
        (["1Fam", "1Fam", "1Fam", "2fmCon", "Duplex"], "category of 3"),
        (["1A", "2A", "3A"], "category of 3"),
        (["2", "3", "4", "5more"], "category of 4"),
        (["0"] * 12 + ["1", "2"] * 3 + ["3+"] * 2, "category of 4"),
        (["1st", "2nd", "3rd"], "category of 3"),
        (["36 months", "60 months"], "number in months"),
        ([f"{degrees}C" for degrees in range(10, 25)], "number in C"),
        (["14. Januar 2020", "2. Februar 2020"], "date"),
        (["1.5kg", "2kg", "2.25kg"], "number in kg"),
        (["12 June 2020", "1 Sept 2021"], "date"),
    ],
)
def test_text_is_a_date_or_a_quantity_only_if_little_else_explains_it(cells, kind):
    assert shown(read_table(with_column(cells)), "x")["kind"] == kind


def test_keys_overrule_the_kind():
    path = with_column(["1kg", "2kg", "5kg"])
    assert values_of(read_table(path, numeric=["x"]), "x")[:3] == pytest.approx([1, 2, 5])
    assert "both data.categorical and data.numeric" in refused(read_table, path, numeric=["x"], categorical=["x"])


@pytest.mark.parametrize(
    "labels", [["1A", "2A", "3A"], ["007", "08", "1"], ["+1", "-1"], ["36 months", "60 months"], ["10%", "20%"]]
)
def test_labels_come_back_as_they_were_written(labels):
    data = read_table(with_column(labels), ["x"])
    assert (data.task, sorted(data.classes)) == ("classification", sorted(labels))


def test_a_label_that_two_files_spell_differently_is_one_class_in_the_order_of_its_number():
    Path("parts").mkdir()
    for name, labels in (("a", ["01", "02", "10"]), ("b", ["1", "2", "10"])):
        saved(houses()[:30].assign(grade=labels * 10), f"parts/{name}.csv")
    data = read_table("parts", ["grade"])
    assert (data.classes, data.train.dataset.targets.tolist()) == (["01", "02", "10"], [0, 1, 2] * 20)
    assert read_table(with_column(["1.1", "1.10", "1.2"]), ["x"], task="classification").classes == [
        "1.1",
        "1.10",
        "1.2",
    ]


def test_a_rare_word_among_few_numbers_is_refused():
    frame = houses(300).assign(count=[str(number % 19) for number in range(297)] + ["ERR"] * 3)
    assert "row 299, column count: 'ERR'" in refused(read_table, saved(frame), ["count"])


@pytest.mark.parametrize("labels", [["1A", "2A", "3A"], ["5%", "10%"]])
def test_labels_are_predicted_as_they_were_written(labels):
    with_column(labels)
    answers = predicted(run := train(*SHORT, "data.targets=x"), "data.csv")
    assert list(answers)[-len(labels) :] == [f"p({label})" for label in labels]
    assert set(answers.x) <= set(labels)
    assert cli.main(["resume", str(run.dir), "trainer.epochs=2"]) == 0
    assert "Numbers, standardised: area, price." in run.summary["notes"]


def test_a_full_stop_after_a_label_makes_no_further_class():
    Path("parts").mkdir()
    for name, stop in (("a", ""), ("b", ".")):
        saved(houses()[:20].assign(income=[f"<=50K{stop}", f">50K{stop}"] * 10), f"parts/{name}.csv")
    assert read_table("parts", ["income"]).classes == ["<=50K", ">50K"]


@pytest.mark.parametrize(
    "write",
    [
        lambda frame: frame.to_parquet("other.parquet"),
        lambda frame: frame.to_excel("other.xlsx", index=False),
        lambda frame: frame.to_json("other.jsonl", orient="records", lines=True),
    ],
    ids=["parquet", "xlsx", "json"],
)
def test_a_stored_number_is_not_parsed_again(write):
    weights = [number / 1000 for number in range(2001, 2061)]
    write(houses(60).assign(weight=weights)[["weight", "price"]])
    assert values_of(read_table("other.*", decimal="comma"), "weight") == pytest.approx(weights)


def test_a_column_that_parquet_calls_categorical_is_one():
    houses().assign(zone=pd.Categorical([1, 2, 3, 4] * 20)).to_parquet("data.parquet")
    assert shown(read_table("data.parquet"), "zone")["kind"] == "category of 4"


def test_the_run_shows_and_saves_its_reading_and_so_does_check(capfd):
    saved(houses(), sep=";", decimal=",", date_format="%d.%m.%Y")
    run, first = train_aloud(*SHORT, "data.targets=price"), houses().iloc[0]
    columns = {
        one.pop("name"): list(one.values()) for one in json.loads((run.dir / "columns.json").read_text())["columns"]
    }
    assert columns["balance"] == ["input", "number", str(first.balance).replace(".", ","), str(first.balance), 2]
    assert columns["sold"] == ["input", "date", "01.01.2020", "2020-01-01", 0]
    assert (columns["name"][0], columns["price"][0], len(columns)) == ("left out", "target", 7)
    line = "sold input date 01.01.2020 2020-01-01 0"
    assert line in " ".join(capfd.readouterr().out.split())
    assert cli.main(["check", *SHORT, "data.targets=price", "strategy.workers=1"]) == 0
    assert line in " ".join(capfd.readouterr().out.split())


def test_a_wide_table_is_shortened_and_its_odd_column_is_shown(capfd):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 200))).add_prefix("c")
    saved(frame.assign(zodiac=["ram", "bull"] * 20))
    train_aloud(*SHORT, "data.targets=c0")
    lines = capfd.readouterr().out.partition("columns")[2].partition("\nmodel")[0].splitlines()
    assert len(lines) == 8
    assert "zodiac" in lines[-2]
    assert "195 more" in lines[-1]

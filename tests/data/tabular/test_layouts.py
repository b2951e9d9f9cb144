"""Headers, parts in files and folders, partitions, JSON and trading days."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from tests.data.tabular.samples import houses, loads, read_series, read_table, refused, samples, saved, shown, values_of


def sizes(data):
    return [len(part) for _, part in data.parts()]


@pytest.mark.parametrize(
    ("rows", "target"),
    [
        ([f"{n % 3 + 5}.5,{n % 5 + 2},{'ab'[n % 2]}x,{n}.25" for n in range(30)], "4"),
        ([f"{n % 4},{n % 4},red,red,{n}.25" for n in range(30)], "5"),
    ],
    ids=["a later row holds the target's number", "cells repeat"],
)
def test_a_row_of_data_is_never_taken_for_the_header(rows, target):
    Path("rows.csv").write_text("\n".join(rows))
    assert "set data.header=0" in refused(read_table, "rows.csv", [target])
    data = read_table("rows.csv", [target], header=0)
    assert (sum(sizes(data)), shown(data, target)["read"]) == (30, "0.25")


def test_a_title_above_rows_without_a_header_is_left_out():
    Path("rows.csv").write_text("30,counts\n" + "".join(f"{n},{n % 7},{n}.5\n" for n in range(30)))
    assert values_of(data := read_table("rows.csv", ["3"], header=0), "1") == pytest.approx(list(range(30)))
    assert "rows.csv: the table starts at row 2; what is above it is left out." in data.notes


def test_aligned_columns_under_quoted_names():
    rows = [f"{n:4}   {['12-15 years', '< 12 years'][n % 2]:>11}   {n}.5\n" for n in range(30)]
    Path("rows.dat").write_text(" 'n'      'school'   'price'\n" + "".join(rows))
    assert "data.separator=spaces" in refused(read_table, "rows.dat")
    assert shown(read_table("rows.dat", separator="spaces"), "'school'")["read"] == "12-15 years"


@pytest.mark.parametrize("spell", ["{}".format, "Q{}".format, lambda quarter: 3 * quarter - 2])
def test_a_column_of_quarters(spell):
    frame = loads(sites=["north"], start="2000-01-01", freq="QS")
    apart = frame.assign(year=frame.time.dt.year, quarter=frame.time.dt.quarter.map(spell)).drop(columns="time")
    data = read_series(saved(apart, "apart.csv"), time=["quarter", "year"])
    torch.testing.assert_close(samples(data), samples(read_series(saved(frame))))
    assert "steps of 3 months" in data.notes[0]


def test_columns_that_pandas_numbered_have_a_header():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 3)))
    frame[1] = np.where(frame[1] > 0, "up", "down")
    assert values_of(read_table(saved(frame), ["2"]), "0") == pytest.approx(frame[0].tolist())


@pytest.mark.parametrize("level", ["Price", None])
@pytest.mark.parametrize(("tickers", "name"), [(["ACME", "ACME"], "wind"), (["ACME", "BOLT"], "wind BOLT")])
def test_a_header_of_several_rows_as_pandas_writes_it(tickers, name, level):
    frame = loads(sites=["north"]).set_index("time")[["load", "wind"]]
    clean = read_series(saved(frame.reset_index()), group=[])
    frame.columns = pd.MultiIndex.from_arrays([frame.columns, tickers], names=[level, "Ticker"])
    frame.to_csv("levels.csv")
    data = read_series("levels.csv", group=[], targets=["load" + " ACME" * (name != "wind")])
    torch.testing.assert_close(samples(data), samples(clean))
    assert shown(data, name)["role"] == "input"


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["train.csv", "eval.csv"], [45, 20, 5]),
        (["train.csv", "eval.csv", "val.csv"], [50, 10, 20]),
        (["adult_train.csv", "adult_test.csv"], [45, 5, 20]),
        (["2023/train.csv", "2024/test.csv"], [45, 5, 20]),
        (["split=train/a.csv", "split=test/a.csv"], [45, 5, 20]),
        (["train/a.csv", "test/a.csv", "sample_submission.csv"], [45, 5, 20]),
        (["train.csv", "test/a.csv", "notes.txt"], [45, 5, 20]),
        (["train/part-0.csv", "test/part-0.csv"], [45, 5, 20]),
    ],
)
def test_parts_by_name(names, expected):
    for name, frame in zip(names, (houses()[:50], houses()[50:70], houses()[70:]), strict=False):
        Path("parts", name).parent.mkdir(parents=True, exist_ok=True)
        saved(frame, f"parts/{name}")
    assert sizes(read_table("parts/*/*" if "2023" in names[0] else "parts")) == expected


@pytest.mark.parametrize("other", ["log.jsonl", "eval/predictions.csv", "train/copy.csv", "README.txt"])
def test_other_files_beside_a_table_are_not_read(other):
    Path("folder", other).parent.mkdir(parents=True)
    Path("folder", other).write_text('{"step": 1}')
    assert sizes(read_table(Path(saved(houses(), "folder/data.csv")).parent)) == [64, 8, 8]


@pytest.mark.parametrize("unlabel", [lambda frame: frame.drop(columns="price"), lambda frame: frame.assign(price="")])
def test_a_test_file_without_targets_is_left_for_predict(unlabel):
    Path("contest").mkdir()
    saved(houses()[:50], "contest/train.csv")
    saved(unlabel(houses()[50:]), "contest/test.csv")
    assert sizes(data := read_table("contest")) == [40, 5, 5]
    assert "Left out contest/test.csv, which has no price. `exptrain predict` takes it." in data.notes


@pytest.mark.parametrize("path", ["sales", "sales/*/*.parquet"])
def test_partitions_give_their_column_and_may_be_empty(path):
    frame = houses().sort_values("city", kind="stable", ignore_index=True)
    frame.to_parquet("sales", partition_cols=["city"], index=False)
    frame[:0].drop(columns="city").to_parquet("sales/city=Oslo/empty.parquet")
    Path("sales/_SUCCESS").touch()
    torch.testing.assert_close(samples(read_table(path)), samples(read_table(saved(frame))))


def test_json_objects_may_lack_keys_or_nest():
    rows = [f'{{"price": {n}.5, "tags": [1], "x": {n}}}' if n != 3 else '{"price": 1}' for n in range(30)]
    Path("rows.jsonl").write_text("\ufeff" + "\r\n".join(rows) + "\r\n\r\n")
    assert shown(data := read_table("rows.jsonl"), "x")["missing"] == 1
    assert "rows.jsonl: column tags holds lists or objects, and is left out." in data.notes


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('{"price": 1}\n{"price": \n', "line 2 is not JSON"),
        ('{"price": 1}\n[2]\n', "row 2 is no JSON object"),
        ('{"price": {"0": 1, "1": 2}}', "orient='records'"),
        ('{"price": ' + "[" * 100_000, "too deeply"),
    ],
    ids=["cut short", "a list", "by column", "deep"],
)
def test_json_that_is_no_table_is_named(text, said):
    Path("rows.json").write_text(text)
    assert said in refused(read_table, "rows.json")


def test_holidays_are_no_gaps_but_a_long_closure_is():
    frame = loads(200, ["north"], freq="B").drop([9, 30, 31, 70, 150])
    data = read_series(saved(frame))
    torch.testing.assert_close(samples(data), samples(read_series("data.csv", step="row")))
    assert "steps of 1 trading day" in data.notes[0]
    closed = read_series(saved(frame.drop(range(40, 50))))
    assert sum(sizes(closed)) == sum(sizes(read_series("data.csv", step="row"))) - 5

"""What a file leaves open is settled by its other rows, by its name, or by the training data."""

from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch

from exptrain import cli
from exptrain.data.tabular.cells import Table
from exptrain.data.tabular.options import FileOptions
from exptrain.data.tabular.times import read_times
from tests.data.tabular.samples import houses, loads, predicted, read_series, read_table, refused, samples, saved
from tests.harness import train

TABLE = ["data=table", "data.path=data.csv", "data.targets=price", "trainer.epochs=1", "model.hidden=8"]


def written(text, name="new.csv"):
    Path(name).write_text(text)
    return name


def table_of(text):
    return Table([Path(written(text))], [], FileOptions(header=1))


def dates_in(cells, usual=None):
    return read_times([table_of("\n".join(["day", *cells])).column("day")], usual)


def test_the_decimal_mark_of_training_settles_a_new_file():
    saved(houses()[["area", "balance", "price"]], sep="\t", decimal=",")
    run = train(*TABLE)
    right = predicted(run, written("area,balance\n4500,1\n")).price[0]
    assert predicted(run, written("area\tbalance\n4.500\t1\n")).price[0] == right
    assert predicted(run, written("area\tbalance\n4.500\t1.0\n")).price[0] != right


def test_a_workbook_gives_the_percentages_that_it_shows():
    saved(pd.DataFrame({"rate": [f"{n}%" for n in range(60)], "price": np.arange(60) / 7}))
    run, book = train(*TABLE), openpyxl.Workbook()
    book.active.append(["rate"])
    for row, (value, style) in enumerate([(0.8, "0%"), (0.12345, "0.0%"), (1, "0%"), (7, '0"%"')], 2):
        book.active.cell(row, 1, value).number_format = style
    book.save("new.xlsx")
    right = predicted(run, written("rate\n80\n12.345\n100\n7\n"))
    assert predicted(run, "new.xlsx").price.tolist() == right.price.tolist()
    saved(pd.DataFrame({"rate": np.arange(60) / 100, "price": np.arange(60) / 7}))
    assert cli.main(["predict", str(train(*TABLE).dir), "new.xlsx", "--output", "other.csv"]) == 2


def test_files_named_after_parts_are_those_parts():
    Path("cut").mkdir()
    frame = houses()
    saved(frame[:50], "cut/train.csv")
    saved(frame[50:70], "cut/test.csv.gz")
    written("id,guess\n1,2\n", "cut/submission.csv")
    data = read_table("cut")
    assert [len(targets) for _, targets in samples(data)] == [45, 5, 20]
    prices = samples(data)[2][1][:, 0] * data.target_scale.deviation[0] + data.target_scale.mean[0]
    np.testing.assert_allclose(prices, frame.price[50:70])
    assert "Left out, as named after no part: submission.csv." in data.notes
    saved(frame[70:], "cut/dev.csv")
    assert [len(targets) for _, targets in samples(read_table("cut"))] == [50, 10, 20]


def test_joined_files_are_named():
    saved(loads(sites=["north"]), "train.csv")
    saved(loads(sites=["south"]), "test.csv")
    notes = " ".join(read_series("*.csv").notes)
    assert "2 files: test.csv, train.csv." in notes
    assert "Not held out" in notes


@pytest.mark.parametrize(
    ("start", "count", "step", "form"),
    [
        ("1960", 240, "MS", "%b-%y"),
        ("1950", 840, "MS", "%b-%y"),
        ("1995", 240, "MS", "%b-%y"),
        ("2020", 730, "D", "%y-%m-%d"),
        ("2020", 730, "D", "%y.%m.%d"),
        ("2020", 500, "B", "%d/%m/%y"),
    ],
)
def test_years_of_two_digits(start, count, step, form):
    days = pd.date_range(start, periods=count, freq=step)
    times = dates_in(days.strftime(form))
    np.testing.assert_array_equal(times.wall.astype("M8[us]"), days)
    np.testing.assert_array_equal(dates_in(days[:5].strftime(form), times.style()).wall.astype("M8[us]"), days[:5])


@pytest.mark.parametrize("cells", [["20-01-31", "20-03-15", "21-07-04"], [f"20-01-{day}" for day in range(13, 20)]])
def test_a_year_that_may_come_first_is_asked_for(cells):
    assert "data.date_order=dmy or data.date_order=ymd" in refused(dates_in, cells)


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("rate,cond\n80%,Good\n50%,Poor\n20%,Average\n", 3),
        ("rate,cond,n\n80,Good,1\n50,Poor,1\n20,Average,1\n", 3),
        ("cond\nGood\nPoor\nAverage\n", 3),
        ("rate,cond\n80%,Good\n50%,Poor\n65%,Average\n", 2),
        ("cond;a;b\nx;1.000,5;($3)\ny;2,25;$10\nTotal;1.002,75;$7\n", 2),
        ("rate,cond\n80,Good\n50,Poor\n,Total\n", 2),
    ],
)
def test_a_last_row_is_left_out_only_if_it_sums_up(text, rows):
    assert len(table_of(text)) == rows


def test_ordinals_are_categories():
    path = saved(houses().assign(floor=["1st", "2nd", "3rd", "3rd", "3rd"] * 16))
    assert read_table(path, inputs=["floor"]).preprocessing["inputs"][0]["categories"] == ["1st", "2nd", "3rd"]


def test_a_series_is_never_read_backwards():
    right = samples(read_series(saved(loads())))
    torch.testing.assert_close(samples(read_series("data.csv", time=[])), right)
    assert "data.time=time" in refused(read_series, saved(loads()[::-1]), time=[])


def test_the_date_order_of_training_settles_a_short_file():
    saved(houses(), date_format="%d/%m/%Y")
    run, short = train(*TABLE, "data.time=sold"), saved(houses()[:3], "short.csv", date_format="%d/%m/%Y")
    assert cli.main(["evaluate", str(run.dir), f"data.path={short}", "split.test=1.0"]) == 0

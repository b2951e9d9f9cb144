"""However a table was saved, it gives the clean file's samples, or an error that says where and why."""

from pathlib import Path

import pandas as pd
import pytest
import torch

from tests.data.tabular.samples import houses, loads, read_series, read_table, refused, samples, saved


def edited(change, **options):
    def write(frame):
        Path("other.csv").write_bytes(change(frame.to_csv(index=False, **options)).encode())
        return "other.csv"

    return write


def written(**options):
    return lambda frame: saved(frame, "other.csv", **options)


def numbers_as(spell, **options):
    def write(frame):
        numbers = {name: frame[name].map(spell, na_action="ignore") for name in frame.select_dtypes("number")}
        return saved(frame.assign(**numbers), "other.csv", **options)

    return write


def workbook(frame):
    with pd.ExcelWriter("other.xlsx") as writer:
        pd.DataFrame({"About": ["See the next sheet"]}).to_excel(writer, sheet_name="Cover")
        frame.to_excel(writer, sheet_name="Data", index=False, startrow=2, startcol=1)
    return "other.xlsx"


def parquet(frame):
    frame.to_parquet("other.parquet")
    return "other.parquet"


def on_header(change):
    return edited(lambda text: change(text.partition("\n")[0]) + "\n" + text.partition("\n")[2])


SPELLINGS = {
    "semicolons and decimal commas": written(sep=";", decimal=","),
    "quoted decimal commas": written(decimal=","),
    "tabs in UTF-16": written(sep="\t", encoding="utf-16"),
    "UTF-16 with no mark": written(encoding="utf-16-le"),
    "bars and a byte-order mark": written(sep="|", encoding="utf-8-sig"),
    "spaces": written(sep=" ", na_rep="NA"),
    "Windows": written(encoding="cp1252", lineterminator="\r\n"),
    "old Mac": written(lineterminator="\r"),
    "gzip": lambda frame: saved(frame, "other.csv.gz"),
    "n/a": written(na_rep="n/a"),
    "day first": written(date_format="%d/%m/%Y %H:%M"),
    "month first": written(date_format="%m/%d/%y %I:%M %p"),
    "month names": written(date_format="%d %b %Y %H:%M"),
    "UTC": written(date_format="%Y-%m-%dT%H:%M:%SZ"),
    "title": edited(lambda text: "Report on price, and load\nExported,today\n\n" + text),
    "separator line": edited(lambda text: "sep=;\n" + text, sep=";"),
    "empty rows and columns": edited(lambda text: text.replace("\n", ",,\n\n") + ",,,\n"),
    "spaces around cells": edited(lambda text: text.replace(",", " , ")),
    "footnote": edited(lambda text: text + "\nSource: our own books\n"),
    "total": edited(lambda text: text + "Total" + "," * text.partition("\n")[0].count(",") + "\n"),
    "capitals": on_header(str.upper),
    "units": on_header(lambda header: header + "\n" + ",".join("[m]" for _ in header.split(","))),
    "column order": lambda frame: saved(frame.iloc[:, ::-1], "other.csv"),
    "index": lambda frame: saved(frame.reset_index(names=""), "other.csv"),
    "thousands commas": numbers_as("{:,}".format),
    "thousands points": numbers_as(lambda number: f"{number:,}".translate({44: 46, 46: 44}), sep=";"),
    "accountants": numbers_as(lambda number: f"(${-number})" if number < 0 else f"${number}"),
    "xlsx": workbook,
    "parquet": parquet,
}


@pytest.mark.parametrize("write", SPELLINGS.values(), ids=SPELLINGS)
@pytest.mark.parametrize(("make", "read"), [(houses, read_table), (loads, read_series)], ids=["table", "series"])
def test_other_spellings_give_the_same_samples(make, read, write):
    torch.testing.assert_close(samples(read(write(make()))), samples(read(saved(make()))), rtol=0, atol=0)


@pytest.mark.parametrize(
    "columns",
    [
        {"Date": "%d.%m.%Y", "Time": "%H.%M.%S"},
        {"Time": "%I:%M %p", "Date": "%Y%m%d"},
        {"Date": "%Y-%m-%d", "hour": "%H"},
        {"hour": "%H", "day": "%d", "month": "%b", "year": "%Y"},
        {"Jahr": "%Y", "Monat": "%m", "Tag": "%d", "Stunde": "%H"},
    ],
    ids=lambda columns: " ".join(columns.values()),
)
def test_time_from_several_columns_in_unsorted_rows(columns):
    frame = loads(start="2020-01-30").sample(frac=1, random_state=0)
    apart = frame.assign(**{name: frame.time.dt.strftime(form) for name, form in columns.items()}).drop(columns="time")
    ours = read_series(saved(apart, "apart.csv"), time=list(columns))
    torch.testing.assert_close(samples(ours), samples(read_series(saved(loads()))), rtol=0, atol=0)
    assert "steps of 1 hour" in ours.notes[0]


def test_offsets_keep_a_series_whole_when_the_clocks_change():
    frame = loads(start=pd.Timestamp("2020-10-23", tz="Europe/Berlin"))
    torch.testing.assert_close(samples(read_series(saved(frame))), samples(read_series(saved(loads()))))


def test_dates_that_could_be_either_are_refused_until_a_key_settles_them():
    path = saved(loads(freq="MS", start="2020-01-01"), date_format="%d/%m/%Y")
    assert "row 3, column time: '01/02/2020'" in (error := refused(read_series, path))
    assert "data.date_order=dmy" in error
    assert "steps of 1 month" in read_series(path, date_order="dmy").notes[0]


def test_marks_that_could_be_either_are_refused_until_a_key_settles_them():
    Path("marks.csv").write_text("a;price\n" + "".join(f"{n % 7};1,{n:03}\n" for n in range(100, 160)))
    assert "row 2, column price: '1,100'" in (error := refused(read_table, "marks.csv"))
    assert "data.decimal" in error
    assert read_table("marks.csv", decimal="comma").target_scale.mean[0] == pytest.approx(1.13, abs=0.01)
    assert read_table("marks.csv", decimal="point").target_scale.mean[0] == pytest.approx(1130, abs=10)


@pytest.mark.parametrize(
    ("column", "cell"), [("area", "large"), ("area", "12 kg"), ("balance", "inf"), ("sold", "2020-02-30")]
)
@pytest.mark.parametrize("row", [0, 30])
def test_a_bad_cell_is_named(column, cell, row):
    frame = houses().astype(str)
    frame.loc[row, column] = cell
    assert f"data.csv, row {row + 2}, column {column}: '{cell}'" in refused(read_table, saved(frame))


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "is empty"),
        ("a,price\n", "no rows"),
        ("a,prize\n1,2\n", "no column price. Did you mean prize?"),
        ("a,b,price\n1,2,3\n1,2\n1,2,3\n1,2,3\n", "row 3 has 2 cells"),
        ("a,price\n1,2\n1,2,3\n1,2\n", "row 3 has 3 cells"),
        ('price,a\n1,x\n2,"y\n3,z\n', 'row 3: a cell opens with "'),
        ("price,price\n1,2\n", "both called price"),
        ("1.5,2\n2.5,3\n", "data.header=0"),
    ],
)
def test_a_damaged_file_is_named(text, said):
    Path("bad.csv").write_text(text)
    assert said in (error := refused(read_table, "bad.csv"))
    assert "bad.csv" in error


def test_keys_for_what_cannot_be_seen():
    clean = samples(read_table(saved(houses()[["area", "price"]])))
    frame = houses()[["area", "price"]]
    torch.testing.assert_close(samples(read_table(saved(frame, header=False), ["2"], header=0)), clean)
    russian = saved(frame.rename(columns={"price": "цена"}), encoding="cp1251", sep="~")
    assert "data.encoding" in refused(read_table, russian, ["цена"], separator="~")
    torch.testing.assert_close(samples(read_table(russian, ["цена"], encoding="cp1251", separator="~")), clean)


def test_one_column_with_decimal_commas():
    path = saved(loads(sites=["north"])[["load"]], sep=";", decimal=",")
    data = read_series(path, targets=[], time=[], group=[])
    assert data.target_scale.mean == pytest.approx([loads().load[:60].mean()])

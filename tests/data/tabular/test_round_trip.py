"""Random typed tables, in each format and style, give back their values or a refusal that names the key to set."""

import datetime

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from exptrain import ConfigError
from exptrain.data.tabular.cells import Table
from exptrain.data.tabular.kinds import parse
from exptrain.data.tabular.options import FileOptions

EPOCH = datetime.date(1970, 1, 1)
WORDS = [
    "Köln",
    "New York",
    "a, b",
    'say "hi"',
    "x;y",
    "Junior 12",
    "Marathon 10",
    "1Fam",
    "2Fam",
    "-x",
    "two\nlines",
]
CELLS = {
    "whole": st.integers(-(10**7), 10**7),
    "fraction": st.builds(lambda digits, places: digits / 10**places, st.integers(-(10**7), 10**7), st.integers(1, 4)),
    "thousandths": st.integers(1001, 9999).map(lambda digits: digits / 1000),
    "date": st.dates(datetime.date(1990, 1, 1), datetime.date(2030, 1, 1)),
    "word": st.sampled_from(WORDS),
}


@st.composite
def tables(draw):
    rows, columns = draw(st.integers(3, 12)), {}
    for place, kind in enumerate(draw(st.lists(st.sampled_from(list(CELLS)), min_size=1, max_size=4))):
        cells = draw(st.lists(CELLS[kind], min_size=rows, max_size=rows))
        gaps = draw(st.sets(st.integers(1, rows - 1), max_size=2))
        columns[f"{kind} {'abcd'[place]}"] = [None if row in gaps else cell for row, cell in enumerate(cells)]
    return {"whole key": list(range(rows))} | columns


@st.composite
def text_styles(draw):
    mark, thousands = draw(st.sampled_from([(".", ""), (".", ","), (",", ""), (",", "."), (",", " ")]))
    order, dates = draw(
        st.sampled_from(
            [("ymd", "%Y-%m-%d"), ("dmy", "%d.%m.%Y"), ("dmy", "%d/%m/%Y"), ("mdy", "%m/%d/%Y"), ("dmy", "%d %b %Y")]
        )
    )

    def spell(cell):
        if isinstance(cell, datetime.date):
            return cell.strftime(dates)
        return f"{cell:,}".translate({44: thousands, 46: mark}) if isinstance(cell, int | float) else cell

    options = {
        # Where the comma is the decimal mark, programs separate by something else.
        "sep": draw(st.sampled_from(";" if thousands == "." else ",;\t|")),
        "encoding": draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"])),
        "lineterminator": draw(st.sampled_from(["\n", "\r\n"])),
        "quoting": draw(st.sampled_from([0, 1])),
        "na_rep": draw(st.sampled_from(["", "NA", "#N/A"])),
    }

    def write(columns, path):
        spelled = {name: list(map(spell, cells)) for name, cells in columns.items()}
        pd.DataFrame(spelled, dtype=object).to_csv(path, index=False, **options)

    return write, {"decimal": "point" if mark == "." else "comma", "date_order": order}


def stored(method, **options):
    def write(columns, path):
        with path.open("wb") as file:
            getattr(pd.DataFrame(columns, dtype=object), method)(file, **options)

    return st.tuples(st.just(write), st.just({}))


STYLES = {
    "text": text_styles(),
    "parquet": stored("to_parquet"),
    "xlsx": stored("to_excel", index=False, engine="openpyxl"),
    "json lines": stored("to_json", orient="records", lines=True, date_format="iso"),
    "json": stored("to_json", orient="records", indent=2, date_format="iso"),
}


def read_back(path, names, **keys):
    table, columns = Table([path], names, FileOptions(**keys)), {}
    for name in names:
        parsed = parse(table.column(name))
        as_cell = {"date": lambda days: EPOCH + datetime.timedelta(days), "number": float}.get(parsed.kind)
        as_cell = as_cell or parsed.texts.labels.__getitem__
        columns[name] = np.where(
            parsed.is_present, [as_cell(one) for one in np.nan_to_num(parsed.values)], None
        ).tolist()
    return columns


@pytest.mark.parametrize("styles", STYLES.values(), ids=STYLES)
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(columns=tables(), data=st.data())
def test_values_come_back(styles, columns, data, tmp_path):
    write, keys = data.draw(styles)
    write(columns, path := tmp_path / "table")
    assert read_back(path, list(columns), **keys) == columns
    try:
        assert read_back(path, list(columns)) == columns
    except ConfigError as error:
        assert any(f"data.{key}=" in str(error) for key in keys)

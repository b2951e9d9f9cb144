"""Small tables and series, and ways to read them without a run."""

import numpy as np
import pandas as pd
import pytest
import torch

from exptrain import ConfigError, cli
from exptrain.config.settings import Split
from exptrain.data import table, timeseries
from exptrain.data.split import Splitter


def houses(rows=80):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "name": [f"house {number}" for number in range(rows)],
            "sold": pd.date_range("2020-01-01", periods=rows, freq="5D"),
            "city": random.choice(["Köln", "New York", "Oslo"], rows),
            "area": random.integers(500, 4000, rows),
            "balance": random.uniform(-3000, 3000, rows).round(2),
        }
    )
    frame["price"] = (frame.area * 2.5 + (frame.city == "Oslo") * 900 + random.normal(0, 50, rows)).round(1)
    frame["kind"] = np.where(frame.area > 2500, "villa", np.where(frame.area > 1200, "house", "flat"))
    frame.loc[[3, 40], "balance"] = np.nan
    return frame


def loads(rows=100, sites=("north", "south"), start="2020-01-12", freq="h"):
    random = np.random.default_rng(0)
    times = pd.date_range(start, periods=rows, freq=freq)
    waves = [(np.sin(np.arange(rows) / 3) * 20 + 100 * number + random.normal(size=rows)).round(2) for number in (1, 2)]
    frames = [
        pd.DataFrame({"time": times, "site": site, "load": wave, "wind": random.uniform(0, 9, rows).round(1)})
        for site, wave in zip(sites, waves, strict=False)
    ]
    return pd.concat(frames, ignore_index=True)


def saved(frame, name="data.csv", **options):
    frame.to_csv(name, index=False, **options)
    return name


def splitter(kind="auto", train=None, val=None, test=None):
    return Splitter(Split(kind=kind, train=train, val=val, test=test, seed=0))


def read_table(path, targets=("price",), split=None, **keys):
    return table.read(split or splitter(), str(path), list(targets), dtype=torch.float64, **keys)


def read_series(path, split=None, **keys):
    keys = {"targets": ["load"], "time": ["time"], "group": ["site"], "window": 4, "horizon": 2} | keys
    return timeseries.read(split or splitter(), str(path), dtype=torch.float64, **keys)


def samples(data):
    return [part.dataset.batch(part.rows) for _, part in data.parts()]


def refused(read, *arguments, **keys):
    with pytest.raises(ConfigError) as caught:
        read(*arguments, **keys)
    return str(caught.value)


def predicted(run, source, *overrides):
    assert cli.main(["predict", str(run.dir), str(source), *overrides, "--output", "answers.csv"]) == 0
    return pd.read_csv("answers.csv")


def shown(data, name):
    return next(column for column in data.columns if column["name"] == name)


def values_of(data, name):
    """An input's numbers in their own units, in the order of the rows."""
    entry, inputs = next(one for one in data.preprocessing["inputs"] if one["name"] == name), data.train.dataset.inputs
    return (inputs.numbers[:, inputs.place_of[name]] * entry["deviation"] + entry["mean"]).tolist()

"""The notes on what is amiss between the parts, and none where nothing is."""

from pathlib import Path

import numpy as np
import pytest

from exptrain.data import files
from tests.data.tabular.samples import houses, read_table, saved, splitter

FINDINGS = ("that the training part lacks", "another scale", "copies of the target", "also stand in", "same input,")
X = np.random.default_rng(0).normal(size=(200, 4)).astype("f4")
Y = np.arange(200) % 3


def findings(data):
    return [note for note in data.notes if any(words in note for words in FINDINGS)]


def table(change_test=lambda frame: frame, **columns):
    frame = houses(200).assign(**columns)
    Path("parts").mkdir()
    saved(frame[:150], "parts/train.csv")
    saved(change_test(frame[150:]), "parts/test.csv")
    return read_table("parts", ["kind"], inputs=["area", "balance", "city", *columns])


def arrays(**changed):
    np.savez("set.npz", **{"x_train": X[:150], "y_train": Y[:150], "x_test": X[150:], "y_test": Y[150:]} | changed)
    return files.read(splitter(), "set.npz")


@pytest.mark.parametrize("read", [table, arrays])
def test_sound_data_gets_no_finding(read):
    assert findings(read()) == []


def test_heavy_tails_and_few_possible_rows_get_no_finding():
    for seed in range(10):
        amounts = np.random.default_rng(seed).lognormal(0, 2, 200)
        assert findings(arrays(y_train=amounts[:150], y_test=amounts[150:])) == []
    assert findings(read_table(saved(houses(400)), ["kind"], inputs=["city"])) == []


def test_targets_of_unlike_shapes_are_not_compared():
    Path("samples").mkdir()
    for number in range(12):
        np.savez(f"samples/{number}.npz", x=X[:3], y=X[: 1 + number % 3])
    assert len(files.read(splitter(), "samples", collate=False).train) == 10


CASES = {
    "new class": (lambda: table(lambda rows: rows.assign(kind="hut")), "can learn them: hut (50 rows)."),
    "larger unit": (lambda: table(lambda rows: rows.assign(area=rows.area / 1000)), "another scale: area (0.5"),
    "smaller unit": (lambda: table(lambda rows: rows.assign(balance=rows.balance * 100)), "another scale: balance"),
    "renamed target": (lambda: table(code=lambda rows: rows.kind.map({"flat": 7, "house": 2, "villa": 4})), ": code."),
    "repeats": (lambda: table(lambda _: houses(200)[:50]), "of the 50 test rows also stand in the training part"),
    "arrays, new class": (lambda: arrays(y_test=Y[150:] + 1), "can learn them: 3 (16 rows)."),
    "arrays, scale": (lambda: arrays(x_test=X[150:] * 255), "In the test part, the inputs lie on another scale"),
    "arrays, copy": (lambda: arrays(x_train=np.c_[X[:150, :3], Y[:150]].astype("f4")), "too good: 3."),
    "arrays, repeats": (lambda: arrays(x_test=X[:50], y_test=Y[:50]), "of the 50 test rows also stand"),
}


@pytest.mark.parametrize(("read", "said"), CASES.values(), ids=CASES)
def test_each_fault_gets_one_finding(read, said):
    (note,) = findings(read())
    assert said in note


def test_a_constant_input_is_named():
    assert "Constant in the training part, so of no use as inputs: same." in table(same=1).notes

"""Files that hold a row for each sample."""

from pathlib import Path

import numpy as np
import pytest
import torch

from exptrain import cli
from exptrain.data import files
from tests.data.tabular.samples import refused, samples, splitter
from tests.harness import train

X = np.random.default_rng(0).normal(size=(50, 4)).astype("f4")
Y = (X[:, 0] > 0).astype(int)
ARRAYS = {"x_train": X[:40], "y_train": Y[:40], "x_test": X[40:], "y_test": Y[40:]}


def one_archive():
    np.savez("set/all.npz", **ARRAYS)


def a_file_for_each_array():
    for name, array in ARRAYS.items():
        np.save(f"set/{name}.npy", array)


def a_pair_for_each_part():
    for part in ("train", "test"):
        torch.save(tuple(torch.from_numpy(ARRAYS[f"{role}_{part}"]) for role in "xy"), f"set/{part}.pt")


@pytest.mark.parametrize("write", [one_archive, a_file_for_each_array, a_pair_for_each_part])
def test_the_files_own_test_part_is_kept(write):
    Path("set").mkdir()
    write()
    data = files.read(splitter(), "set")
    assert [len(part) for _, part in data.parts()] == [36, 4, 10]
    torch.testing.assert_close(samples(data)[2], (torch.from_numpy(X[40:]), torch.from_numpy(Y[40:])))


def test_a_dev_file_is_the_validation_part_and_unused_arrays_are_named():
    Path("set").mkdir()
    np.savez("set/train.npz", x=X[:40], y=Y[:40], ids=np.arange(40))
    np.savez("set/dev.npz", x=X[40:], y=Y[40:])
    data = files.read(splitter(), "set")
    assert (len(data.val), data.notes[1]) == (10, "Arrays that are not used: train/ids.")


def test_arrays_of_unlike_lengths_are_named():
    np.savez("set.npz", **ARRAYS | {"y_test": Y[:9]})
    assert "x_test has 10 rows, but y_test has 9" in refused(files.read, splitter(), "set.npz")


def test_it_trains_resumes_and_predicts():
    np.savez("set.npz", **ARRAYS)
    run = train("data=files", "data.path=set.npz", "data.inputs=x_train", "data.targets=y_train", "trainer.epochs=1")
    assert cli.main(["resume", str(run.dir), "trainer.epochs=2"]) == 0
    assert cli.main(["predict", str(run.dir), "set.npz", "data.inputs=x_test", "--output", "said.npy"]) == 0
    assert (np.load("said.npy") == Y[40:]).mean() == pytest.approx(run.summary["test"]["accuracy"])

import tracemalloc
from collections import Counter
from pathlib import Path
from unittest import mock

import h5py
import numpy as np
import pandas as pd
import pytest
import torch

from examples import make_sequences
from exptrain import cli
from exptrain.config.settings import Split
from exptrain.data import hdf5
from exptrain.data.hdf5.rows import StoredRows
from exptrain.data.split import Splitter
from exptrain.errors import ConfigError, TrainingError
from exptrain.inference.evaluate import evaluate_run
from exptrain.inference.saved_run import SavedRun
from exptrain.models.cnn import CNN
from exptrain.models.torchvision import classifier
from tests.harness import SHARED, assert_close, refusal, train, under

X = np.random.default_rng(0).normal(size=(1003, 12))
Y = X[:, :3] * 2
TINY_BUFFER = 0.008
ON_DISK = ["data=hdf5", "data.path=a.h5", f"data.buffer_mb={TINY_BUFFER}", "model.hidden=[8]", "trainer.epochs=2"]
USPS = SHARED / "data/usps/usps.h5"


def write(path="a.h5", datasets=None, **storage):
    with h5py.File(path, "w") as file:
        for name, values in (datasets or {"X": X, "Y": Y}).items():
            file.create_dataset(name, data=values, **(storage if name == "X" else {}))


def read(path="a.h5", **keys):
    splitter = Splitter(Split(kind="auto", train=None, val=None, test=None, seed=0))
    return hdf5.read(splitter, path, dtype=torch.float64, **keys)


def shuffled(part, seed=0):
    return part.shuffled(torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("buffer_mb", [64, TINY_BUFFER, 1e-6])
@pytest.mark.parametrize("storage", [{}, {"chunks": (7, 12)}, {"chunks": (1003, 1), "compression": "gzip"}])
def test_any_rows_in_any_order(storage, buffer_mb):
    write(datasets={"X": X.astype(">f8"), "Y": Y}, **storage)
    data = read(shape=[-1, 4], buffer_mb=buffer_mb)
    for rows in [*shuffled(data.train)[:200].split(37), torch.tensor([1002, 0, 1002])]:
        inputs, targets = data.train.dataset.batch(rows)
        np.testing.assert_array_equal(inputs, X[rows].reshape(-1, 3, 4))
        np.testing.assert_array_equal(targets, Y[rows])
        inputs.zero_()


@pytest.mark.parametrize("share", [slice(None), slice(1, None, 3)], ids=["whole", "a rank's"])
@pytest.mark.parametrize("step", [1, 5], ids=["all", "a client's"])
def test_an_epoch_mixes_blocks_and_reads_each_once(monkeypatch, share, step):
    write(chunks=(5, 12), compression="gzip")
    data, reads, plain = read(buffer_mb=TINY_BUFFER), Counter(), StoredRows.read

    def counted(self, start, stop):
        reads[start, stop] += self.name == "X"
        return plain(self, start, stop)

    monkeypatch.setattr(StoredRows, "read", counted)
    dataset, rows = data.train.dataset, data.train.rows[::step]
    order, other = (dataset.shuffled(rows, torch.Generator().manual_seed(seed)) for seed in (0, 1))
    assert order.sort().values.equal(rows)
    assert not order.equal(other)
    assert len((order[:16] // 5).unique()) > 5
    for batch in order.split(4):
        dataset.batch(batch[share])
    assert all(start % 5 == 0 for start, _ in +reads)
    assert reads.total() <= 1.05 * len((rows // 5).unique())


def test_several_files_are_groups():
    Path("parts").mkdir()
    for name, rows in (("p2", slice(400)), ("p10", slice(400, None))):
        write(f"parts/{name}.h5", {"X": X[rows], "Y": Y[rows]}, chunks=(7, 12))
    data = read("parts", buffer_mb=TINY_BUFFER)
    assert (data.groups.names, data.groups.of_row.bincount().tolist()) == (["p2", "p10"], [400, 603])
    rows = shuffled(data.train)
    np.testing.assert_array_equal(data.train.dataset.batch(rows)[0], X[rows])


@pytest.mark.parametrize("name", ["{part}/{role}", "{role}_{part}", "{part}_set_{role}"])
@pytest.mark.parametrize("labels", [[3, 5, 9], [b"ant", b"bee", "café".encode()]])
def test_own_parts_are_found_and_share_one_mapping(name, labels):
    targets = {"train": np.array(labels[:2] * 10), "test": np.array(labels[::-1])}
    datasets = {name.format(part=part, role="y"): values for part, values in targets.items()}
    write(datasets=datasets | {name.format(part=part, role="x"): X[: len(targets[part])] for part in targets})
    data = read()
    assert data.classes == [label.decode() if isinstance(label, bytes) else label for label in labels]
    assert data.test.dataset.batch(data.test.rows)[1].tolist() == [2, 1, 0]
    assert len(read(test_inputs=None, test_targets=None).test) == 2


def with_nan(values):
    values = values.copy()
    values[700, 2] = np.nan
    return values


@pytest.mark.parametrize(
    ("datasets", "keys", "said"),
    [
        ({"a": X, "b": Y}, {}, "Set data.inputs. Choose from a, b"),
        ({"g/signal": X, "Y": Y}, {"inputs": "g/signl"}, "Did you mean g/signal"),
        ({"X": X, "Y": Y[:-1]}, {}, "X has 1,003 rows, but Y has 1,002"),
        ({"X": X, "Y": Y}, {"shape": [5, 2]}, r"data.shape=\[5, 2\] does not fit"),
        ({"X": X.reshape(-1, 3, 4), "Y": Y}, {"shape": [4, 3]}, "scramble"),
        ({"X": with_nan(X), "Y": Y}, {}, r"row 700 of X in .*a.h5: the row holds nan at \[2\]"),
        ({"X": X, "Y": Y}, {"test_inputs": "X"}, "go together"),
        ({"X": X, "Y": Y}, {"task": "binary"}, "from 0 to 1.*row 0 of Y"),
        ({"X": X, "Y": Y[:, 0]}, {"task": "classification"}, "needs labels, but row"),
        ({"X": X, "Y": Y}, {"task": "classification", "model_needs_sizes": True}, "add up to 1"),
        ({"X": X[:0], "Y": Y[:0]}, {}, "no rows in X"),
        ({"X": X, "Y": Y, "X_test": X[:, :5], "Y_test": Y}, {}, r"X_test is float64 \[5\]"),
    ],
)
def test_bad_data_is_named(datasets, keys, said):
    write(datasets=datasets)
    with pytest.raises(ConfigError, match=said):
        read(**keys)


def test_damage_is_named_before_training_or_when_it_is_met():
    write(datasets={"X": with_nan(X), "Y": Y})
    assert "row 700 of X" in refusal(*ON_DISK)
    with (
        mock.patch("exptrain.data.arrays.inspection._MOST_ROWS", 16),
        pytest.raises(TrainingError, match="row 700 of X"),
    ):
        train(*ON_DISK)
    Path("a.h5").write_bytes(Path("a.h5").read_bytes()[:-100])
    assert "a.h5 is damaged" in refusal(*ON_DISK)


def test_ranks_and_loaders_give_the_numbers_of_one_process():
    write(chunks=(7, 12), compression="gzip")
    alone = train(*ON_DISK, "trainer.precision=fp64")
    shared = train(*ON_DISK, "trainer.precision=fp64", "strategy=ddp_cpu", "strategy.workers=3", "loader.workers=2")
    assert_close(shared.weights(), alone.weights())


@under(but=["gloo", "loaders", "pool sync", "ddp_cpu"])
def test_every_strategy_learns(strategy):
    write(chunks=(7, 12))
    losses = train(*ON_DISK, *strategy, "split.train=400").series("val/loss")
    assert losses[1] < losses[0]


@pytest.mark.parametrize("output", ["out.h5", "out.npy", "out.parquet"])
def test_predict_reproduces_the_test_error(output):
    write(datasets={"X": X[200:], "Y": Y[200:], "new/a": X[:200], "new/b": Y[:200]})
    run = train(*ON_DISK, "data.test_inputs=new/a", "data.test_targets=[new/b]", "data.shape=[3,4]")
    assert cli.main(["predict", str(run.dir), "a.h5", "data.inputs=new/a", "-o", output]) == 0
    if output == "out.h5":
        with h5py.File(output) as file:
            answers = file["prediction"][:]
    else:
        answers = np.load(output) if output == "out.npy" else pd.read_parquet(output).set_index("row").to_numpy()
    assert np.square(answers - Y[:200]).mean() == pytest.approx(run.summary["test"]["mse"], rel=1e-5)
    assert evaluate_run(SavedRun(run.dir))[0] == pytest.approx(run.summary["test"])


@pytest.mark.skipif(not USPS.exists(), reason="usps.h5 is not in ../shared/data")
def test_usps():
    run = train("data=hdf5", f"data.path={USPS}", "trainer.epochs=3")
    assert run.summary["samples"]["test"] == 2007
    assert cli.main(["predict", str(run.dir), str(USPS), "data.inputs=test/data", "-o", "out.csv"]) == 0
    with h5py.File(USPS) as file:
        accuracy = (pd.read_csv("out.csv")["prediction"] == file["test/target"][:]).mean()
    assert 0.85 < accuracy == pytest.approx(run.summary["test"]["accuracy"])


def test_the_recipe_learns():
    assert "examples/make_sequences.py" in refusal("+experiment=sequences")
    make_sequences.write(Path("data/sequences.h5"), 2000)
    run = train("+experiment=sequences", "strategy.workers=1", "data.buffer_mb=16", "trainer.batch_size=32")
    assert run.summary["test"]["accuracy"] > 0.8


def test_memory_stays_at_the_buffer_however_long_the_file():
    def peak(rows):
        write(datasets={"X": np.ones((rows, 4000)), "Y": np.arange(rows) / 2}, chunks=(4, 4000))
        tracemalloc.start()
        try:
            part = read(buffer_mb=2).train
            for batch in shuffled(part).split(8):
                part.dataset.batch(batch)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(2000) < 1.2 * peak(200) < 4e6


@pytest.mark.parametrize(
    ("files", "names"),
    [
        (["train.h5", "test.h5"], ["X", "Y", "X", "Y"]),
        (["train/a.h5", "Testing/a.h5"], ["X", "Y", "X", "Y"]),
        (["cats_train0.h5", "cats_test0.h5"], ["train_x", "train_y", "test_x", "test_y"]),
    ],
)
def test_files_named_after_parts_are_those_parts(files, names):
    for file, pair, rows in zip(files, (names[:2], names[2:]), (slice(100), slice(100, 150)), strict=True):
        Path("cut", file).parent.mkdir(parents=True, exist_ok=True)
        write(Path("cut", file), dict(zip(pair, (X[rows], Y[rows]), strict=True)))
    data = read("cut")
    assert (len(data.train), len(data.val)) == (90, 10)
    np.testing.assert_array_equal(data.test.dataset.batch(data.test.rows)[0], X[100:150])
    write("cut/other.h5")
    with pytest.raises(ConfigError, match=r"other\.h5 lies beside"):
        read("cut")


@pytest.mark.parametrize("dtype", [float, np.uint8, bool])
def test_one_hot_targets_are_classes(dtype):
    labels = X[:, :4].argmax(1)
    write(datasets={"X": X, "Y": np.eye(4, dtype=dtype)[labels]})
    run = train("data=hdf5", "data.path=a.h5", "optimizer=adam", "trainer.epochs=3")
    assert cli.main(["predict", str(run.dir), "a.h5", "--output", "out.csv"]) == 0
    right = pd.read_csv("out.csv")["prediction"].to_numpy() == labels
    assert right.mean() > 0.8
    assert max(run.series("val/accuracy")) == pytest.approx(right[read().val.rows].mean(), abs=0.05)
    write("several.h5", {"X": X, "Y": X[:, :4] > 0})
    assert read("several.h5").task == "binary"


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    "build", [lambda shape: CNN(shape, [2], [4], 8), lambda shape: classifier("squeezenet1_1", shape, [2])]
)
def test_images_may_have_their_channels_last(build, channels):
    first, last = build([channels, 32, 40]).eval(), build([32, 40, channels]).eval()
    last.load_state_dict(first.state_dict())
    images = torch.randn(2, 32, 40, channels)
    expected = first(images.permute(0, 3, 1, 2))
    torch.testing.assert_close(last(images), expected)
    torch.testing.assert_close(last(images[0]), expected[:1])

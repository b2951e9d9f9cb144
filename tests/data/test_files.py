import argparse
import io
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import exptrain
from examples import make_signals
from exptrain import cli
from exptrain.config.settings import Split
from exptrain.data import files
from exptrain.data.split import Splitter
from exptrain.errors import ConfigError
from exptrain.inference.evaluate import evaluate_run
from exptrain.inference.saved_run import SavedRun
from tests.harness import assert_close, refusal, train, under

X = torch.randn(30, 6, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
Y = X[:, :2] * 2 + 1
WORDS = ["=high" if value > 0 else "low" for value in X[:, 0]]
IN_ORDER = ["split=chronological", "trainer.precision=fp64", "trainer.epochs=2", "trainer.batch_size=8"]
FILES = ["data=files", "data.path=samples", "model.hidden=[8]", *IN_ORDER]


def write(contents=None, name="s{}.pt".format):
    for number, content in enumerate(contents or [(x.clone(), y.clone()) for x, y in zip(X, Y, strict=True)]):
        path = Path("samples", name(number))
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(path, **content) if path.suffix == ".npz" else torch.save(content, path)


def read(path="samples", **keys):
    splitter = Splitter(Split(kind="chronological", train=None, val=None, test=None, seed=0))
    return files.read(splitter, path, dtype=torch.float64, **keys)


def everything(data):
    return data.train.dataset.batch(torch.arange(len(data.train.dataset)))


class Ragged(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, inputs):
        return inputs * self.scale


@pytest.mark.parametrize("memory_mb", [None, 0])
@pytest.mark.parametrize(
    ("suffix", "form", "keys"),
    [
        (".pt", lambda x, y: [x.tolist(), y.tolist()], {}),
        (".pt", lambda x, y: (x.numpy(), y.numpy().astype(">f8")), {}),
        (".pth", lambda x, y: (list(x), list(y.numpy())), {}),
        (".pt", lambda x, y: {"Label": y, "id": "a", "Input": x.clone().requires_grad_()}, {}),
        (".pt", lambda x, y: ("name", y, x), {"inputs": "2", "targets": "1"}),
        (".npz", lambda x, y: {"y": y, "x": x}, {}),
        (".npz", lambda x, y: {"fine": y, "coarse": x}, {"inputs": "coarse", "targets": "fine"}),
    ],
)
def test_samples_are_read_however_they_were_saved(suffix, form, keys, memory_mb):
    write(list(map(form, X, Y)), lambda number: f"s{number}{suffix}")
    Path("samples", f"._s1{suffix}").write_text("what macOS leaves")
    data = read(memory_mb=memory_mb, **keys)
    assert ("on demand" in data.notes[0]) == (memory_mb == 0)
    torch.testing.assert_close(everything(data), (X, Y), rtol=0, atol=0)


def test_arrays_saved_by_numpy_1():
    write()
    saved = io.BytesIO()
    torch.save((X[3].numpy(), Y[3].numpy()), saved)
    with zipfile.ZipFile(saved) as new, zipfile.ZipFile("samples/s3.pt", "w") as old:
        for name in new.namelist():
            old.writestr(name, new.read(name).replace(b"numpy._core", b"numpy.core"))
    assert everything(read())[0].equal(X)


@pytest.mark.parametrize("memory_mb", [None, 0])
def test_whole_numbers_in_the_first_file_do_not_round_the_others(memory_mb):
    write([([1, 2], 3)] + [([0.5, 1.5], 2.5)] * 9)
    data = read(memory_mb=memory_mb)
    inputs, targets = everything(data)
    assert (data.task, inputs[:2].tolist(), targets[:2].tolist()) == ("regression", [[1, 2], [0.5, 1.5]], [3, 2.5])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_a_list_picks_and_orders_the_samples(encoding):
    write(name="e\N{COMBINING ACUTE ACCENT}{}.pt".format)
    Path("samples/ids.txt").write_bytes("# chosen\r\né7\r\n\r\n é2.pt \r\nÉ11\r\nsamples\\é0".encode(encoding))
    assert everything(read(list="ids.txt"))[0].equal(X[[7, 2, 11, 0]])


@pytest.mark.parametrize(
    ("text", "said"),
    [("s1\ns2\ns1.pt", "line 3: s1.pt is also on line 1"), ("s1\ns77", "line 2: there is no sample 's77'")],
)
def test_a_bad_list_is_named_by_line(text, said):
    write()
    Path("ids.txt").write_text(text)
    with pytest.raises(ConfigError, match=said):
        read(list="ids.txt")


def flip_a_value(path):
    path.write_bytes(path.read_bytes().replace(X[17].numpy().tobytes(), (X[17] + 1).numpy().tobytes()))


@pytest.mark.parametrize("memory_mb", [None, 0])
@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-200]), "damaged"),
        (lambda path: path.write_bytes(b""), "damaged"),
        (lambda path: path.write_text("some text"), "damaged"),
        (flip_a_value, "damaged.*CRC"),
        (lambda path: torch.save((argparse.Namespace(), Y[0]), path), "argparse.Namespace.*could run code"),
        (lambda path: torch.save((np.array([None]), Y[0]), path), "could run code"),
        (lambda path: torch.save((X[0, :5], Y[0]), path), r"shape \[5\], but \[6\]"),
        (lambda path: torch.save((X[0], Y[0] * torch.nan), path), r"target holds nan at \[0\]"),
        (lambda path: torch.save(([[1.0], [1.0, 2.0]], Y[0]), path), "no array"),
        (lambda path: torch.save((X[0], None), path), "NoneType"),
        (lambda path: torch.save((X[0], "word"), path), "text, but numeric"),
        (lambda path: torch.save(X[0], path), "not a pair"),
        (lambda path: torch.save({"a": X[0], "b": Y[0]}, path), "Set data.inputs"),
        (lambda path: torch.save((torch.zeros(1).expand(10**7, 10**7), Y[0]), path), "too large"),
    ],
)
def test_a_damaged_file_is_named(damage, said, memory_mb):
    write()
    damage(Path("samples/s17.pt"))
    with pytest.raises(ConfigError, match=rf"s17\.pt: .*{said}"):
        read(memory_mb=memory_mb)


def test_a_damaged_file_stops_the_command_before_training():
    write()
    Path("samples/s29.pt").write_bytes(b"PK")
    assert "s29.pt: it is damaged" in refusal(*FILES, "data.memory_mb=0")


def test_subfolders_are_parts_and_groups():
    write(name=lambda number: f"{'test' if number < 4 else 'train'}/{'ab'[number % 2]}/{number}.pt")
    data = read()
    assert data.test.dataset.batch(data.test.rows)[0].equal(X[[0, 2, 1, 3]])
    assert len(data.train) + len(data.val) == 26
    assert (data.groups.names, data.groups.of_row[:4].tolist()) == (["a", "b"], [0, 0, 1, 1])
    assert everything(read("samples/*/b/*.pt"))[0].equal(X[1::2])


def test_training_equals_that_on_the_same_tensors():
    write()
    theirs = train("model.hidden=[8]", *IN_ORDER, data=torch.utils.data.TensorDataset(X, Y))
    for more in ([], ["data.memory_mb=0", "strategy=ddp_cpu", "strategy.workers=2", "loader.workers=1"]):
        assert_close(train(*FILES, *more).weights(), theirs.weights())


@under(but=["gloo", "loaders", "pool sync"])
def test_every_strategy_learns(strategy):
    write()
    losses = train(*FILES, *strategy, "data.memory_mb=0", "trainer.epochs=6").series("val/loss")
    assert min(losses) < losses[0]


def test_samples_of_different_lengths():
    write([(torch.ones(number + 2), torch.ones(number + 2) * 2) for number in range(20)])
    assert "need strategy=pool" in refusal(*FILES)
    own = ["model=custom", f"model._target_={__name__}.Ragged", "optimizer.lr=0.2", "optimizer.momentum=0"]
    run = train(*FILES[:2], *IN_ORDER, *own, "strategy=pool", "strategy.workers=1", "trainer.epochs=9")
    assert cli.main(["predict", str(run.dir), "samples", "-o", "out.pt"]) == 0
    answers = torch.load("out.pt", weights_only=True)["prediction"]
    assert [answer.tolist() for answer in answers] == [pytest.approx([2] * n, abs=0.01) for n in range(2, 22)]


@pytest.mark.parametrize("more", [[], ["task=binary"], ["strategy=pool", "strategy.workers=1"]])
def test_predict_gives_the_users_labels_and_the_test_accuracy(more):
    write(list(zip(X, WORDS, strict=True)))
    run = train(*FILES, *more, "split.test=12")
    Path("test.txt").write_text("\n".join(f"s{number}" for number in range(18, 30)))
    assert cli.main(["predict", str(run.dir), "samples", "data.list=test.txt", "-o", "out.csv"]) == 0
    table = pd.read_csv("out.csv")
    assert table["name"][0] == "s18.pt"
    assert set(table["prediction"]) <= {"'=high", "low"}
    hits = table["prediction"].str.lstrip("'") == WORDS[18:]
    assert hits.mean() == pytest.approx(run.summary["test"]["accuracy"])
    assert evaluate_run(SavedRun(run.dir))[0] == pytest.approx(run.summary["test"])
    torch.save((X[0], "other"), "samples/s5.pt")
    with pytest.raises(ConfigError, match=r"s5\.pt has the target 'other'"):
        evaluate_run(SavedRun(run.dir))


def test_predict_takes_inputs_alone_and_refuses_other_shapes(capsys):
    write()
    run = train(*FILES)
    Path("new").mkdir()
    torch.save(X[0].tolist(), "new/a.pt")
    np.savez("new/b.npz", X[1])
    np.save("new/c.npy", X[2])
    assert cli.main(["predict", str(run.dir), "new", "-o", "out.npz"]) == 0
    np.testing.assert_allclose(np.load("out.npz")["prediction"], exptrain.load(run.dir)(X[:3]).detach())
    torch.save(X[:3], "new/d.pt")
    assert cli.main(["predict", str(run.dir), "new", "-o", "out.npz"]) == 2
    assert "d.pt: an input has the shape [3, 6]" in capsys.readouterr().err


def test_the_interpolation_baseline_finds_the_grid():
    fine = torch.randn(20, 32, dtype=torch.float64).cumsum(1)
    write([(signal[::4], signal) for signal in fine])
    errors = [np.interp(np.arange(32), np.arange(0, 32, 4), signal[::4]) - signal for signal in fine[-2:].numpy()]
    assert read(baseline="interpolation").baselines["linear interpolation"] == pytest.approx(
        {"mse": np.square(errors).mean(), "mae": np.abs(errors).mean()}
    )


def test_the_recipe_beats_interpolation():
    assert "examples/make_signals.py" in refusal("+experiment=signal_superres")
    make_signals.write(Path("data/signals"), 300)
    summary = train("+experiment=signal_superres", "strategy.workers=2", "trainer.epochs=40").summary
    assert summary["samples"] == {"train": 240, "val": 30, "test": 30}
    assert summary["test"]["mse"] < min(baseline["mse"] for baseline in summary["baselines"].values())


def test_other_names_of_parts_are_known():
    write(name=lambda number: f"{['training', 'dev', 'eval'][number // 10]}/s{number}.pt")
    assert [part.rows.tolist() for _, part in read().parts()] == [list(range(at, at + 10)) for at in (20, 0, 10)]

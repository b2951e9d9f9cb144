"""`predict` and `export` for dicts, text and own steps, against the model called by hand."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import exptrain
from exptrain import cli
from tests import mine
from tests.export.test_export import finish, served
from tests.harness import Command, own, train

LINES = ["a cab", "bad", "déjà vu", "", "dab"]
WORDS = """
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

def codes(line):
    return torch.tensor([1, *line.encode()])

def entry(line):
    return {"tokens": codes(line)}

def fails(line):
    return 1 / len(line)

class Bag(nn.Embedding):
    def __init__(self):
        super().__init__(256, 2)
    def forward(self, tokens):
        return {"scores": super().forward(tokens).mean(1), "each": super().forward(tokens)}

class Scores(Bag):
    def forward(self, tokens):
        return super().forward(tokens)["scores"]

def pad_pairs(samples, training):
    samples = sorted(samples, key=lambda sample: len(sample[0]))
    return pad_sequence([x for x, _ in samples], batch_first=True), torch.tensor([y for _, y in samples])

def pad_dicts(samples):
    return {key: pad_sequence([sample[key] for sample in samples], batch_first=True) for key in samples[0]}

def step(model, batch):
    return cross_entropy(model(batch["tokens"])["scores"], batch["kind"][:, 0])
"""
CORPUS = """
import torch
from words import codes

def pairs():
    return [(codes("ab" * (n % 5)), ["even", "odd"][n % 2]) for n in range(40)]

def dicts():
    return [{"tokens": codes("ab" * (n % 5)), "kind": torch.tensor([n % 2])} for n in range(40)]
"""
BAG = "model=custom", "model._target_=words.Bag", "data=custom", "trainer.epochs=1"


@pytest.fixture
def words(monkeypatch):
    Path("words.py").write_text(WORDS)
    Path("corpus.py").write_text(CORPUS)
    Path("lines.txt").write_text("".join(f"{line}\r\n" for line in LINES), "utf-8")
    monkeypatch.syspath_prepend(Path.cwd())
    yield
    for name in ("words", "corpus"):
        sys.modules.pop(name, None)


def looked_up(run):
    return [run.weights("best.pt")["weight"][[1, *line.encode()]] for line in LINES]


def test_text_is_prepared_and_collated_for_predict_and_the_exported_model(words):
    pairs = "data.train._target_=corpus.pairs", "loader.collate_fn=words.pad_pairs", "model._target_=words.Scores"
    run = train(*BAG, *pairs)
    expected = torch.stack([vectors.mean(0) for vectors in looked_up(run)]).softmax(1)
    refused = Command("predict", run.dir, "lines.txt", "-o", "out.csv")
    assert refused.wait() == 2
    assert "data.prepare" in refused.output
    failed = Command("predict", run.dir, "lines.txt", "-o", "out.csv", "data.prepare=words.fails")
    assert failed.wait() == 2
    assert "lines.txt, line 4: data.prepare failed" in failed.output

    finish("predict", run.dir, "lines.txt", "-o", "out.csv", "data.prepare=words.codes")
    np.testing.assert_allclose(pd.read_csv("out.csv")[["p(even)", "p(odd)"]], expected, atol=1e-6)
    assert Command("export", run.dir, "data.prepare=words.fails", "--example", "lines.txt").wait() == 2
    assert "data.prepare was not" in finish("export", run.dir, "data.prepare=words.codes", "-o", "model")
    assert [path.name for path in Path("model/code").glob("*.py")] == ["words.py"]
    for name in ("words.py", "corpus.py"):
        Path(name).unlink()
    shutil.rmtree(run.dir)
    response = served("model", pd.DataFrame({"input": LINES}))
    np.testing.assert_allclose(response["probabilities"], expected, atol=1e-6)
    assert list(response["prediction"]) == [["even", "odd"][place] for place in expected.argmax(1)]


def test_dict_samples_give_the_model_the_entries_that_it_names(words):
    run = train(*BAG, "data.train._target_=corpus.dicts", "loader.collate_fn=words.pad_dicts", "task.step=words.step")
    expected, rows = looked_up(run), [{"tokens": [1, *line.encode()]} for line in LINES]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    torch.save([{"tokens": torch.tensor(row["tokens"])} for row in rows], "rows.pt")
    prepared = "lines.txt", "data.prepare=words.entry"
    for source in (["rows.jsonl"], ["rows.pt"], prepared, (*prepared, "loader.collate_fn=null")):
        finish("predict", run.dir, *source, "task.prediction_key=each", "-o", "out.pt")
        torch.testing.assert_close(torch.load("out.pt", weights_only=True)["prediction"], expected)

    before, refused = set(run.dir.iterdir()), Command("export", run.dir)
    assert refused.wait() == 2
    assert "Set task.prediction_key" in refused.output
    assert set(run.dir.iterdir()) == before
    finish("export", run.dir, "task.prediction_key=each")
    for request in (rows, pd.DataFrame(rows), {"tokens": [row["tokens"] for row in rows]}):
        torch.testing.assert_close(list(map(torch.tensor, served(run.dir / "model", request)["prediction"])), expected)


class DictOutput(mine.Net):
    def forward(self, x):
        return {"hidden": x, "logits": super().forward(x)}


def dict_step(model, batch):
    return torch.nn.functional.cross_entropy(model(batch[0])["logits"], batch[1])


def test_a_dict_output_of_an_own_step():
    run, points = (
        train(*own(), f"model._target_={__name__}.DictOutput", f"task.step={__name__}.dict_step"),
        mine.Points().x,
    )
    torch.save(points, "points.pt")
    assert cli.main(["predict", str(run.dir), "points.pt", "-o", "out.npz"]) == 0
    expected = exptrain.load(run.dir)(points)["logits"].softmax(1).detach()
    np.testing.assert_allclose(np.load("out.npz")["probabilities"], expected, atol=1e-12)
    assert "not tried" not in finish("export", run.dir)
    np.testing.assert_allclose(served(run.dir / "model", points.numpy())["probabilities"], expected, atol=1e-12)


def next_token(model, batch):
    return torch.nn.functional.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten())


def tokens():
    text = torch.randint(5, (20, 4), generator=torch.Generator().manual_seed(0))
    return torch.utils.data.TensorDataset(text[:, :-1], text[:, 1:])


def test_a_language_models_classes_are_in_its_last_dimension():
    model = "model=custom", "model._target_=torch.nn.Embedding", "model.num_embeddings=5", "model.embedding_dim=5"
    run = train(*model, "data=custom", f"data.train._target_={__name__}.tokens", f"task.step={__name__}.next_token")
    torch.save(text := tokens().tensors[0], "text.pt")
    finish("predict", run.dir, "text.pt", "-o", "out.npz")
    expected = exptrain.load(run.dir)(text).softmax(2).detach()
    np.testing.assert_allclose(np.load("out.npz")["probabilities"], expected.movedim(2, 1), atol=1e-6)


class Generator(torch.nn.Linear):
    def __init__(self):
        super().__init__(5, 64)


def imitate(model, batch):
    return (model(torch.randn(len(batch[0]), 5)) - batch[0].flatten(1)).square().mean()


def test_a_generator_that_trained_on_images_takes_noise():
    run = train(
        "model=custom", f"model._target_={__name__}.Generator", f"task.step={__name__}.imitate", "trainer.epochs=1"
    )
    np.save("noise.npy", noise := torch.randn(3, 5).numpy())
    expected = exptrain.load(run.dir)(torch.from_numpy(noise)).detach()
    finish("predict", run.dir, "noise.npy", "task.kind=regression", "-o", "out.npy")
    np.testing.assert_allclose(np.load("out.npy"), expected, atol=1e-6)
    refused = Command("export", run.dir)
    assert refused.wait() == 2
    assert "--example" in refused.output
    finish("export", run.dir, "task.kind=regression", "--example", "noise.npy")
    np.testing.assert_allclose(served(run.dir / "model", noise)["prediction"], expected, atol=1e-6)


def test_an_export_says_if_the_data_was_not_there_to_try(words):
    run = train(
        *BAG,
        "data.train._target_=corpus.pairs",
        "loader.collate_fn=words.pad_pairs",
        "model._target_=words.Scores",
        "data.prepare=words.codes",
    )
    Path("corpus.py").unlink()
    assert "It was not tried on the run's data" in finish("export", run.dir)
    assert "not" not in finish("export", run.dir, "--example", "lines.txt").split()


def test_the_outputs_of_phases_are_not_taken_for_classes():
    phase = f"task.phases.only.step={__name__}.imitate", "task.phases.only.params=[weight,bias]"
    run = train("model=custom", f"model._target_={__name__}.Generator", *phase, "trainer.epochs=1")
    np.save("noise.npy", noise := torch.randn(3, 5).numpy())
    assert "written as they are" in finish("export", run.dir, "--example", "noise.npy")
    expected = exptrain.load(run.dir)(torch.from_numpy(noise)).detach()
    np.testing.assert_allclose(served(run.dir / "model", noise)["prediction"], expected, atol=1e-6)

import json
import random
from pathlib import Path

import pandas as pd
import pytest
import torch
from torch.nn import functional

from exptrain import cli
from exptrain.config.settings import Split
from exptrain.data import trees
from exptrain.data.split import Splitter
from exptrain.errors import ConfigError
from exptrain.models.tree_lstm import TreeLSTM
from exptrain.tasks.trees import step
from tests.harness import SHARED, assert_close, refusal, train, under

CLEAN = "(1 (0 café) (1 (1 good) (0 2\u00a01\\/2)))\n(0 (0 (1 Good)) (0 a b c) (1 d))\n(1 good)\n"
OURS = ["data=trees", "data.path=bank", "model=tree_lstm", "model.embedding=8", "model.hidden=8"]


def read(text=CLEAN, saved_as="utf-8", val=0, **keys):
    Path("some.txt").write_bytes(text.encode(saved_as))
    return trees.read(Splitter(Split(kind="chronological", train=None, val=val, test=0, seed=0)), "some.txt", **keys)


def write_bank():
    """A phrase is `up` if its last word is."""
    chance = random.Random(0)

    def phrase(words):
        if words == 1:
            word = chance.randrange(8)
            return (label := ["down", "up"][word % 2]), f"({label} w{word})"
        first = chance.randrange(1, words)
        (_, left), (label, right) = phrase(first), phrase(words - first)
        return label, f"({label} {left} {right})"

    Path("bank").mkdir()
    for name, count in (("train", 48), ("dev", 8), ("test", 13)):
        Path(f"bank/{name}.txt").write_text("\n".join(phrase(chance.randint(1, 4))[1] for _ in range(count)))


def recursively(model, tree):
    """The paper's equations, a node at a time."""
    states = {}

    def visit(row):
        word, left, right, height = tree[row].tolist()
        if height == 0:
            output, enter, update = model.leaf(model.words.weight[word]).chunk(3)
            memory = enter.sigmoid() * update.tanh()
        else:
            nothing = (torch.zeros(model.output.in_features, dtype=torch.float64),) * 2
            (h1, c1), (h2, c2) = visit(row + left), visit(row + right) if right else nothing
            output, enter, keep1, keep2, update = model.branch(torch.cat([h1, h2])).chunk(5)
            memory = enter.sigmoid() * update.tanh() + keep1.sigmoid() * c1 + keep2.sigmoid() * c2
        states[row] = output.sigmoid() * memory.tanh()
        return states[row], memory

    visit(0)
    return model.output(torch.stack([states[row] for row in range(len(tree))]))


def test_a_tree_is_read_root_first_and_made_binary():
    data = read("(1 (0 a b c) (1 (0 A)))")
    nodes, labels = data.train.dataset[0]
    assert data.preprocessing["vocabulary"] == ["a", "b", "c"]

    def spelled(row):
        word, left, right, _ = nodes[row].tolist()
        below = [spelled(row + offset) for offset in (left, right) if offset]
        return (int(labels[row]), *(below or ["?abc"[word]]))

    assert spelled(0) == (1, (0, (-100, (-100, "a"), (-100, "b")), (-100, "c")), (1, (0, "a")))


@pytest.mark.parametrize("rows", [[0, 1, 2], [2]])
def test_loss_and_gradients_are_those_of_plain_recursion(rows):
    dataset = read().train.dataset
    model = TreeLSTM(8, 2, embedding=3, hidden=4).double()
    torch.nn.init.normal_(model.words.weight)
    samples = [dataset[row] for row in rows]
    scores = [recursively(model, tree) for tree, _ in samples]
    plain = torch.stack([functional.cross_entropy(s, y) for s, (_, y) in zip(scores, samples, strict=True)]).mean()
    right = sum(int(s[0].argmax() == y[0]) for s, (_, y) in zip(scores, samples, strict=True))
    together = step(model, dataset.batch(torch.tensor(rows)))
    assert together["accuracy"].item() == pytest.approx(right / len(rows))
    expected = torch.autograd.grad(plain, model.parameters(), materialize_grads=True)
    for loss in (together["loss"], torch.stack([step(model, sample)["loss"] for sample in samples]).mean()):
        torch.testing.assert_close(loss, plain)
        torch.testing.assert_close(torch.autograd.grad(loss, model.parameters()), expected)


@pytest.mark.parametrize(
    ("text", "saved_as"),
    [
        (CLEAN.replace("\n", "\r\n\r\n"), "utf-8-sig"),
        (CLEAN.replace("\n", "\r"), "cp1252"),
        (CLEAN.replace(" ", "\t ").replace("(", " ( "), "utf-16"),
        (CLEAN.replace("é", "e\u0301"), "utf-16-be"),
        ("".join(f"( {line})\n" for line in CLEAN.splitlines()), "utf-8"),
    ],
)
def test_other_spellings_give_the_same_trees(text, saved_as):
    clean, other = read(), read(text, saved_as)
    assert {"café", "2\u00a01\\/2"} < set(other.preprocessing["vocabulary"])
    assert torch.equal(other.train.dataset.nodes, clean.train.dataset.nodes)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("(1 (0 a) (1 b)", "line 31, column 14: the line ends with 1"),
        ("(1 a))", "line 31, column 6: '.' lies outside"),
        ("(1 (a) (0 b))", "line 31, column 6: these brackets hold no word"),
        ("((1 a) (0 b))", "line 31: the tree has no label"),
        ("(1 (l a) (0 b))", "line 31: the label 'l' is not one of"),
        pytest.param("(" * 200_000, "over 100,000", id="endless"),
    ],
)
def test_a_bad_line_is_named(line, message):
    with pytest.raises(ConfigError, match=f"some.txt.*{message}"):
        read(CLEAN * 10 + line)


def test_a_deep_tree_needs_no_recursion():
    sample = read("(1 (0 a) " * 2000 + "(1 b)" + ")" * 2000).train.dataset[0]
    step(model := TreeLSTM(3, 2, 2, 2), sample)["loss"].backward()
    assert model.branch.weight.grad.abs().sum() > 0


def test_the_vocabulary_is_of_the_training_part_alone():
    data = read(val=2, lowercase=False)
    assert data.preprocessing["vocabulary"] == ["2\u00a01\\/2", "café", "good"]
    assert not data.val.dataset[1][0][:, 0].any()
    assert read(min_count=2).preprocessing["vocabulary"] == ["good"]


@under(but=["gloo", "loaders"])
def test_it_learns_under_every_strategy(strategy):
    write_bank()
    fast = ["optimizer=adagrad", "optimizer.lr=0.2", "model.sparse=true", "trainer.batch_size=4", "trainer.epochs=4"]
    summary = train(*OURS, *fast, *strategy).summary
    assert summary["samples"] == {"train": 48, "val": 8, "test": 13}
    assert summary["test"]["loss"] < 0.4


def test_one_tree_at_a_time_gives_the_weights_of_padded_batches():
    write_bank()
    same = [*OURS, "trainer.precision=fp64", "trainer.epochs=1", "trainer.batch_size=7"]
    assert_close(train(*same, "strategy=pool", "strategy.update=sync").weights(), train(*same).weights())


@pytest.mark.parametrize("strategy", ["single", "pool"])
def test_predict_and_evaluate_repeat_the_summary(strategy, capsys):
    write_bank()
    run = train(*OURS, f"strategy={strategy}", "trainer.epochs=1")
    assert cli.main(["evaluate", str(run.dir), "data.path=bank/test.txt", "split.test=1.0"]) == 0
    assert json.loads(capsys.readouterr().out) == pytest.approx(run.summary["test"])
    assert cli.main(["predict", str(run.dir), "bank/test.txt", "-o", "out.csv"]) == 0
    truth = [line[1:].split()[0] for line in Path("bank/test.txt").read_text().splitlines()]
    assert (pd.read_csv("out.csv")["label"] == truth).mean() == pytest.approx(run.summary["test"]["accuracy"])


def test_the_recipe_says_where_its_data_is():
    assert "github.com/bogatyy/cs224d" in refusal("+experiment=trees")


@pytest.mark.skipif(not (SHARED / "data/sst").is_dir(), reason="the Stanford Sentiment Treebank is absent")
def test_the_treebank_has_its_published_counts():
    splitter = Splitter(Split(kind="auto", train=None, val=None, test=None, seed=0))
    data = trees.read(splitter, str(SHARED / "data/sst"))
    assert [int(part.dataset.sizes.sum()) for _, part in data.parts()] == [318_582, 41_447, 82_600]
    assert data.train.dataset.batch(data.train.rows)[1][:, 0].bincount().tolist() == [1092, 2218, 1624, 2322, 1288]

import json

import pytest
import torch
from torch.utils.data import Subset, TensorDataset

import exptrain
from tests import mine, plain
from tests.harness import assert_close, own, refusal, train

SMALL = ["trainer.epochs=8", "trainer.batch_size=8", "model.hidden=16"]


@pytest.mark.parametrize("names", [["dog", "cat", "eel"], [5, 3, 4], [1, -1, 7]])
def test_one_mapping_of_labels_serves_all_parts(names):
    points = mine.Named(names, count=300)
    without_a_class = Subset(points, [row for row in range(100) if points.y[row] != 1])
    run = train(*SMALL, "split.test=0", data={"train": points, "val": without_a_class})
    classes = json.loads((run.dir / "preprocessing.json").read_text())["classes"]
    assert classes == sorted(names)
    model = exptrain.load(run.dir)
    hits = [classes[model(x.float()).argmax()] == label for x, label in without_a_class]
    assert run.summary["val"]["accuracy"] == pytest.approx(sum(hits) / len(hits))
    assert run.summary["val"]["accuracy"] > 0.6


def test_an_own_model_gets_whole_numbers_as_they_are_unless_told_to_scan():
    words = [*own(data="Named"), "data.train.names=[3,4,5]", "data.val=null", "split.val=0"]
    assert "data.classes=scan" in refusal(*words)
    assert_close(train(*words, "data.classes=scan").weights(), plain.fit(plain.fresh(mine.Net), mine.Points()))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda p: TensorDataset(p.x, p.y),
        lambda p: Subset(TensorDataset(p.x.flip(0), p.y.flip(0)), range(100, -1, -1)),
        lambda p: [(x.numpy(), int(y)) for x, y in p],
        lambda p: [Subset(p, range(40)), Subset(p, range(40, 101))],
        lambda p: TensorDataset(p.x, p.y[:, None]),
    ],
    ids=["tensors", "subset", "list of arrays", "list of data sets", "column of labels"],
)
def test_the_usual_kinds_of_data_set(wrap):
    words = [word for word in own() if not word.startswith("data")]
    run = train(*words, "split.val=0", data=wrap(mine.Points()))
    assert_close(run.weights(), plain.fit(plain.fresh(mine.Net), mine.Points()))
    assert run.summary["best"]["epoch"] == 2
    assert "the last model counts as the best" in run.summary["notes"][0]


def test_the_callers_model_and_data_are_left_as_they_were():
    model, data = plain.fresh(mine.Net).share_memory(), mine.Points()
    run = train("trainer.epochs=1", "trainer.precision=fp64", model=model, data=data)
    assert_close(model.state_dict(), plain.fresh(mine.Net), 0)
    assert_close(exptrain.load(run.dir, model=model).state_dict(), run.weights("best.pt"), 0)
    with pytest.raises(exptrain.ConfigError, match="model=net"):
        exptrain.load(run.dir)


def test_samples_that_cannot_be_stacked_are_named():
    ragged = [(torch.ones(2 + row), 0.0) for row in range(20)]
    assert "loader.collate=false" in refusal(model=mine.Net(), data=ragged)


def test_lazy_layers():
    run = train("strategy=ddp_cpu", "trainer.epochs=1", model=torch.nn.LazyLinear(3), data=mine.Points())
    assert run.weights()["weight"].shape == (3, 6)


def test_a_constructor_may_use_a_process_pool():
    assert train(*own(data="Pooled")).summary["status"] == "finished"


def test_a_data_set_that_waits_for_a_thread_that_was_not_forked_is_named():
    assert "in __getitem__" in refusal(*own(data="Threaded"), "trainer.timeout=1")


def test_several_labels_are_not_taken_for_one_class():
    x = mine.Points().x
    assert "task=binary" in refusal(model=mine.Net(), data=TensorDataset(x, torch.ones(101, 3).long()))


def test_a_loss_without_a_gradient_fails():
    model = mine.Net()
    model.register_forward_hook(lambda _module, _inputs, output: output.detach())
    with pytest.raises(exptrain.TrainingError, match="no gradient"):
        train(model=model, data=mine.Points())


def test_keys_for_an_object_from_python_are_refused_or_honoured():
    data = mine.Named([3, 4, 5])
    assert "model.width does not apply" in refusal("model.width=3", model=mine.Net(), data=data)
    assert train("data.classes=scan", model=mine.Net(), data=data).summary["status"] == "finished"


def test_a_tensor_data_sets_own_length_counts():
    class FirstTen(TensorDataset):
        def __len__(self):
            return 10

    points = mine.Points()
    assert sum(train(model=mine.Net(), data=FirstTen(points.x, points.y)).summary["samples"].values()) == 10

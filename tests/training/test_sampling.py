from collections import Counter
from pathlib import Path

import pytest
import torch

import exptrain
from exptrain import seeds
from exptrain.data.base import Part
from exptrain.training.sampling import ByLength, Weighted, length_of
from tests import mine, plain
from tests.harness import Run, assert_close, own, refusal, train, under

HERE = "tests.training.test_sampling"
LOPSIDED = f"data.train._target_={HERE}.Lopsided"


class Lopsided(mine.Points):
    """90, 8 and 3 samples of the three classes."""

    def __init__(self, **options):
        super().__init__(**options)
        self.y = torch.tensor([0] * 90 + [1] * 8 + [2] * 3)


class Recording(mine.Net):
    def forward(self, x):
        if self.training and Path("run/config.yaml").exists():
            mine.note("seen", inputs=x.reshape(-1, mine.FEATURES).tolist())
        return super().forward(x)


RECORDED = f"model._target_={HERE}.Recording", "hydra.run.dir=run"


def seen():
    return [tuple(values) for entry in mine.notes("seen") for values in entry["inputs"]]


def rows_seen():
    return [round(values[0] * 1000) for values in seen()]


def even_rows(dataset, weight=1.0):
    return weight * (torch.arange(len(dataset.x)) % 2 == 0)


def returning(dataset, value, count=101):
    return [1.0] * (count - 1) + [float(value)]


def nothing(dataset):
    return None


@pytest.mark.parametrize("workers", [1, 3])
def test_weights_give_the_plain_loop_on_the_same_draws(workers):
    data = mine.Points()
    run = train(*own(), f"loader.sampler={HERE}.even_rows", "strategy=ddp_cpu", f"strategy.workers={workers}")
    sampler = Weighted(even_rows(data).double())
    orders = [sampler.order(Part.whole(data), seeds.generator("order", 0, epoch)) % 101 for epoch in (0, 1)]
    assert set(orders[0].tolist()) == set(range(0, 101, 2))
    assert not torch.equal(*orders)
    batches = [rows for order in orders for rows in order.split(16)]
    assert_close(run.weights(), plain.fit(plain.fresh(mine.Net), data, batches=batches))


def test_each_sample_comes_as_often_as_its_weight_says():
    weights, part = torch.tensor([0, 1, 2, 7, 0, 0.5, 99]).double(), Part(range(7), torch.arange(6))
    orders = torch.cat([Weighted(weights).order(part, seeds.generator(epoch)) % 7 for epoch in range(1000)])
    assert (orders.bincount(minlength=6) / 6000).tolist() == pytest.approx((weights[:6] / 10.5).tolist(), abs=0.01)
    assert set(orders.tolist()) == {1, 2, 3, 5}


@under(but=["fedavg"], always=True)
def test_balanced_draws_each_class_equally_often_and_augments_each_draw_anew(strategy):
    train(*own(), *strategy, *RECORDED, LOPSIDED, "data.train.noise=0.1", "loader.sampler=balanced", "trainer.epochs=1")
    assert sorted(Lopsided().y[rows_seen()].bincount().tolist()) == [33, 34, 34]
    assert len(set(seen())) == 101


def test_under_fedavg_each_client_balances_the_classes_that_it_has():
    words = "strategy=fedavg", "strategy.workers=2", "strategy.clients=2", "strategy.partition=contiguous"
    train(*own(), *words, *RECORDED, LOPSIDED, "loader.sampler=balanced", "trainer.epochs=1")
    rows = rows_seen()
    assert sorted(row for row in rows if row < 51) == list(range(51))
    assert sorted(Lopsided().y[[row for row in rows if row >= 51]].bincount().tolist()) == [16, 17, 17]


@pytest.mark.parametrize("data", ["data.train.noise=0.1", "data.cache=true"])
def test_the_draws_outlast_a_resume_on_other_workers(data):
    words = *own(), LOPSIDED, data, "loader.sampler=balanced", "strategy=ddp_cpu", "strategy.workers=1"
    unbroken = train(*words, "trainer.epochs=3")
    train(*words, "hydra.run.dir=run")
    exptrain.resume("run", "trainer.epochs=3", "strategy.workers=3", quiet=True)
    assert_close(Run("run").weights(), unbroken.weights())


def test_balanced_takes_the_built_in_data():
    assert train("loader.sampler=balanced", "trainer.epochs=2").summary["test"]["accuracy"] > 0.5


class Sequences(mine.Points):
    def __getitem__(self, row):
        return self.x[row].expand(1 + row * 37 % 101, -1), self.y[row]


def pad(samples):
    mine.note("lengths", lengths=[len(x) for x, _ in samples])
    return torch.stack([x.mean(0) for x, _ in samples]), torch.stack([y for _, y in samples])


def test_by_length_makes_batches_of_like_lengths_on_any_number_of_workers():
    words = f"data.train._target_={HERE}.Sequences", f"loader.collate_fn={HERE}.pad", "loader.sampler=by_length"
    words = "data=custom", *words, "model=custom", "model._target_=tests.mine.Net", "split.val=0", "split.test=0"
    words += "trainer.batch_size=16", "trainer.epochs=1", "trainer.precision=fp64"
    alone = train(*words)
    batches = [entry["lengths"] for entry in mine.notes("lengths")[-7:]]
    assert sorted(length for batch in batches for length in batch) == list(range(1, 102))
    assert all(max(batch) - min(batch) == len(batch) - 1 for batch in batches)
    assert batches != sorted(batches)
    assert_close(train(*words, "strategy=ddp_cpu", "strategy.workers=3").weights(), alone.weights())


@pytest.mark.parametrize("count", [1, 4, 200, 203, 1001])
def test_by_length_keeps_each_sample_once(count):
    order = ByLength(torch.arange(count) % 17, 4).order(Part.whole(range(count)), seeds.generator(0))
    assert Counter(order.tolist()) == Counter(range(count))


def test_the_length_is_that_of_the_input():
    samples = (torch.zeros(2, 5), torch.zeros(9)), ("words", 1), {"input_ids": [4, 5, 6], "text": "other"}, [1, 2]
    assert [length_of(sample) for sample in samples] == [10, 5, 3, 2]


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("balance", "should be balanced, by_length, or a function"),
        ("balanced data.train.kind=numbers data.val.kind=numbers model.outputs=1", "needs classes"),
        (f"{HERE}.nothing", "returned a NoneType"),
        (f"{{_target_:{HERE}.returning,value:1,count:5}}", "shape [5]. It must return one weight for each of the data"),
        (f"{{_target_:{HERE}.returning,value:-1}}", "row 100 the weight -1.0"),
        (f"{{_target_:{HERE}.returning,value:nan}}", "row 100 the weight nan"),
        (f"{{_target_:{HERE}.even_rows,weight:0}}", "0 to every sample of the training part"),
        (f"{HERE}.even_rows strategy=fedavg strategy.clients=101", "0 to every sample of client"),
    ],
)
def test_mistakes_are_named(words, named):
    assert named in refusal(*own(), *f"loader.sampler={words}".split())

"""`hogwild` and `pool`."""

import time
from collections import Counter

import pytest
import torch
from torch import nn

import exptrain
from tests import mine, plain
from tests.harness import assert_close, own, refusal, train, under

lock_free = under("hogwild", "pool")


@lock_free
def test_one_worker_is_plain_pytorch(strategy):
    run = train(*own("Awkward"), *strategy, "strategy.workers=1", "task.loss.weight=[1,2,4]", "scheduler=cosine")
    model = plain.fresh(mine.Awkward)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer := plain.sgd(model), 14)
    loss = nn.CrossEntropyLoss(torch.tensor([1.0, 2, 4], dtype=torch.float64))
    assert_close(
        run.weights(), plain.fit(model, mine.Points(), optimizer, loss=loss, after_step=lambda _: scheduler.step())
    )
    assert run.series("staleness/max") == [0, 0]


@lock_free
def test_all_workers_steps_land_in_one_model_and_sparse_ones_touch_only_their_rows(strategy):
    class Table(nn.Embedding):
        def forward(self, row):
            time.sleep(0.01)
            return super().forward(row)

    words = ["optimizer.momentum=0", "optimizer.lr=0.5", "trainer.epochs=1", "trainer.batch_size=1", "split.val=0"]
    table = Table(60, 1, sparse=True, _weight=torch.zeros(60, 1))
    run = train(
        *strategy, *words, "split.test=0", model=table, data=[(torch.tensor(row), row + 1.0) for row in range(40)]
    )
    assert run.weights()["weight"].flatten().tolist() == [*range(1, 41)] + [0] * 20
    assert all(rank["samples"] > 0 for rank in run.summary["ranks"])
    assert run.series("staleness/mean")[-1] > 0


@lock_free
def test_meetings_in_the_middle_of_an_epoch_lose_no_sample(strategy):
    words = [
        "trainer.checkpoint_every_steps=3",
        "trainer.batch_size=3",
        "loader.workers=1",
        "trainer.log_every_steps=1",
    ]
    run = train(*own(), *strategy, *words, "strategy.workers=3", "model.journal=seen", "model.pause=0.002")
    trained = Counter(row for note in mine.notes("seen") if note["stage"] == "train" for row in note["rows"])
    assert trained == dict.fromkeys(range(101), 2)
    assert len(run.series("train/loss")) > 4
    assert run.summary["steps"] == 68


@lock_free
def test_a_model_that_changes_its_own_weights_is_refused(strategy):
    assert "strategy=ddp_cpu" in refusal(*own("Constrained"), *strategy)


class TreeSum(nn.Module):
    """Takes nested tuples of numbers, one tree at a time."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(0.1))

    def forward(self, tree):
        if tree == "slow":
            while self.training and len(mine.notes("quick")) < 40:
                time.sleep(0.01)
            return self.scale * 0
        return sum(map(self.forward, tree)) if isinstance(tree, tuple) else self.scale * tree


@pytest.mark.parametrize("update", ["async", "sync"])
def test_a_large_sample_idles_no_other_worker(update):
    """The first sample ends only when the other worker has done all the rest."""
    model = TreeSum()
    model.register_forward_hook(lambda module, *_: mine.note("quick") if module.training else None)
    mine.note("quick")
    words = ["strategy=pool", f"strategy.update={update}", "strategy.workers=2", "trainer.shuffle=false"]
    words += ["trainer.epochs=1", f"trainer.batch_size={2 if update == 'async' else 40}", "trainer.timeout=20"]
    run = train(*words, "split.val=0", "split.test=0", model=model, data=[("slow", 0.0)] + [((1.0, (2.0,)), 3.0)] * 39)
    assert sorted(rank["samples"] for rank in run.summary["ranks"]) == [1, 39]


@under()
def test_every_strategy_trains_samples_that_cannot_be_batched(strategy):
    trees = [(((0.5,) * (row % 3), (0.25, (0.25,))), 0.5 * (row % 3) + 0.5) for row in range(60)]
    words = ["loader.collate=false", "trainer.batch_size=2", "optimizer.momentum=0", "optimizer.lr=0.1"]
    run = train(*strategy, *words, model=TreeSum(), data=trees)
    assert exptrain.load(run.dir, model=TreeSum()).scale.item() == pytest.approx(1, abs=0.1)


@under("pool sync")
def test_pool_sync_with_dropout_equals_one_process(strategy):
    words = [*own(), "model.dropout=0.5", "trainer.shuffle=true", "loader.collate=false"]
    assert_close(train(*words, *strategy).weights(), train(*words, "strategy.workers=1").weights())

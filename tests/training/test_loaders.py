import time

import pytest
import torch

from exptrain.training import loaders
from tests import mine
from tests.harness import assert_close, own, train, under


@under("single", "ddp_cpu", "fedavg", "local_sgd")
@pytest.mark.parametrize("collate", [True, False])
def test_loaders_change_no_bit(strategy, collate):
    words = [*own(), *strategy, "trainer.precision=fp32", "trainer.shuffle=true", "data.train.noise=0.1"]
    words += ["model.dropout=0.2", f"loader.collate={collate}"]
    without, loaded = train(*words), train(*words, "loader.workers=2")
    assert_close(loaded.weights(), without.weights(), 0)
    assert loaded.summary["val"] == without.summary["val"]


def test_a_batch_larger_than_its_slot(monkeypatch):
    monkeypatch.setattr(loaders, "_SLOT_BYTES", 200)
    assert_close(train(*own(), "strategy=prefetch").weights(), train(*own(), "strategy.workers=1").weights())


def test_the_queue_is_bounded_and_is_drained_when_the_loader_finishes_first():
    class Noted(mine.Points):
        def __getitem__(self, row):
            mine.note("seen", stage="read", rows=[row])
            return super().__getitem__(row)

    model = mine.Net(journal="seen")
    model.register_forward_pre_hook(lambda *_: time.sleep(0.02))
    words = ["strategy=prefetch", "loader.depth=3", "trainer.batch_size=1", "trainer.epochs=1", "trainer.shuffle=false"]
    train(*words, "split.val=0", "split.test=0", model=model, data=Noted(count=20))
    notes = [(note["stage"], note["rows"][0]) for note in mine.notes("seen")]
    assert [row for stage, row in notes if stage == "train"] == list(range(20))
    read_by_then = [
        max(row for stage, row in notes[: notes.index(("train", at))] if stage == "read") for at in range(20)
    ]
    assert torch.tensor(read_by_then).sub(torch.arange(20)).max() == 3

import time

import pytest
import torch
from torch.utils.data import Dataset

import exptrain
from tests import mine, plain
from tests.harness import assert_close, own, refusal, train


class Counted(mine.Points):
    def __getitem__(self, row):
        mine.note("read", row=int(row))
        return super().__getitem__(row)


@pytest.mark.parametrize("words", [["strategy=ddp_cpu"], ["strategy=prefetch"], ["loader.collate=false"]], ids=str)
def test_samples_are_read_once_and_the_result_is_the_same(words):
    data = f"data.train._target_={__name__}.Counted", "data.train.count=200"
    run = train(*own(), *data, *words, "data.cache=true")
    assert_close(run.weights(), plain.fit(plain.fresh(mine.Net), mine.Points(200)))
    # The first 64 are also read beforehand, to see that they are not random.
    assert sorted(note["row"] for note in mine.notes("read") if note["row"] >= 64) == list(range(64, 200))


class Ragged(Dataset):
    """The first samples, and each batch of 4, have one length."""

    def __len__(self):
        return 160

    def __getitem__(self, row):
        return {"x": torch.full((2 + row // 128, 6), row / 100), "y": row % 3}


def step(model, batch):
    return torch.nn.functional.cross_entropy(model(batch["x"].mean(1)), batch["y"])


def test_dicts_of_samples_that_change_shape_later_on():
    words = "split=chronological", "split.val=16", "split.test=0", "trainer.shuffle=false", "trainer.batch_size=4"
    words += f"task.step={__name__}.step", "trainer.epochs=1"
    model = mine.Net()
    cached, plainly = (train(*words, f"data.cache={on}", model=model, data=Ragged()) for on in (True, False))
    assert_close(cached.weights(), plainly.weights(), 0)
    assert cached.summary["val"] == plainly.summary["val"]


def test_augmentation_is_not_frozen_and_a_bad_row_is_named():
    assert "draws random numbers" in refusal(*own(), "data.train.noise=0.1", "data.cache=true")
    assert "reading row 50" in refusal(*own(data="Troubled"), "data.train.how=raise", "data.cache=true")


class Slow(mine.Points):
    def __getitem__(self, row):
        time.sleep(0.006)
        return super().__getitem__(row)


@pytest.mark.parametrize(("noise", "advice"), [(0, "data.cache=true"), (0.1, "loader.workers=1")])
def test_the_end_of_a_run_says_what_would_help(capsys, noise, advice):
    exptrain.train(*own(), f"data.train._target_={__name__}.Slow", f"data.train.noise={noise}")
    assert advice in capsys.readouterr().out

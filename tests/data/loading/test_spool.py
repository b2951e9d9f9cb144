import itertools
import random
import time

import pytest
import torch
from torch.utils.data import IterableDataset

import exptrain
from exptrain.data.loading import spool
from tests import mine, plain
from tests.harness import assert_close, own, refusal, train, under

STREAM = [*own(), f"data.train._target_={__name__}.Stream"]


class Stream(IterableDataset):
    def __init__(self, ending="stop", noise=0.0):
        self.ending, self.noise = ending, noise

    def __iter__(self):
        points = mine.Points()
        for row in itertools.cycle(range(101)) if self.ending == "never" else range(101):
            yield points.x[row] + self.noise * (random.random() + torch.rand(())), points.y[row]
        if self.ending == "raise":
            raise ValueError("my own mistake")
        time.sleep(1000 * (self.ending == "hang"))


@under("ddp_cpu", "prefetch")
def test_a_stream_trains_as_a_plain_loop_over_it_does(strategy):
    run = train(*STREAM, *strategy, "data.train.ending=never", "data.max_samples=101")
    assert_close(run.weights(), plain.fit(plain.fresh(mine.Net), mine.Points()))


def test_a_random_stream_resumes_to_the_same_bits_and_the_run_says_that_it_is_read_once():
    words = *STREAM, "data.train.noise=1", "trainer.shuffle=true", "strategy=ddp_cpu"
    run = train(*words, "trainer.epochs=1")
    assert "every epoch gets this one reading" in run.summary["notes"][0]
    exptrain.resume(run.dir, "trainer.epochs=2", quiet=True)
    assert_close(run.weights(), train(*words).weights(), 0)


@pytest.mark.parametrize(
    ("ending", "told"), [("never", "Set data.max_samples"), ("raise", "my own mistake"), ("hang", "trainer.timeout")]
)
def test_a_stream_that_does_not_come_to_its_end_is_refused(ending, told, monkeypatch):
    monkeypatch.setattr(spool, "MOST_SAMPLES", 500)
    monkeypatch.setattr("exptrain.launch.supervisor._LEAST_TRIAL_SECONDS", 0)
    assert told in refusal(*STREAM, f"data.train.ending={ending}", f"trainer.timeout={1 if ending == 'hang' else 60}")

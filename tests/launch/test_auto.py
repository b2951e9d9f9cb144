import time

import pytest
import torch

import exptrain
from exptrain.launch import auto
from exptrain.system import cores
from tests import mine, plain
from tests.harness import Run, assert_close, own, train
from tests.training.test_phases import GAN_WORDS, plain_gan

needs_two_cores = pytest.mark.skipif(cores.granted_cores() < 2, reason="needs two cores")


@pytest.fixture(autouse=True)
def brief_timings(monkeypatch):
    monkeypatch.setattr("exptrain.launch.probe._SECONDS", 0.01)


class Sleepy(mine.Net):
    """Takes its time over each sample, which more workers share out."""

    def forward(self, x):
        time.sleep(0.004 * len(x) * self.training)
        return super().forward(x)


def layout(run):
    return run.summary["workers"], run.summary["threads"]


@needs_two_cores
def test_the_fastest_layout_trains_and_the_probe_leaves_no_trace(capsys):
    words = *own(), f"model._target_={__name__}.Sleepy", "strategy=auto", "strategy.workers=2"
    run = Run(exptrain.train(*words)["dir"])
    assert layout(run) == (2, 1)
    assert {(row["workers"], row["threads"]) for row in run.summary["layouts"]} == {(2, 1), (1, 2)}
    assert "chosen" in capsys.readouterr().out
    assert not run.summary["notes"]
    assert_close(run.weights(), plain.fit(plain.fresh(mine.Net), mine.Points()))


def test_the_choice_is_kept_for_resume_and_what_it_changes_is_said(monkeypatch):
    random = *own(), "model.dropout=0.3", "model.norm=true", "data.train.noise=0.1", "trainer.shuffle=true"
    random += ("strategy.sync_batch_norm=false",)
    run = train(*random, "strategy=auto", "strategy.workers=3", "trainer.epochs=1")
    assert any("BatchNorm and random layers" in note for note in run.summary["notes"])
    workers, threads = layout(run)
    monkeypatch.setattr(auto, "fastest_layout", None)
    exptrain.resume(run.dir, "trainer.epochs=2", quiet=True)
    by_hand = train(*random, "strategy=ddp_cpu", f"strategy.workers={workers}", f"strategy.threads={threads}")
    assert_close(run.weights(), by_hand.weights(), 0)


@pytest.mark.filterwarnings("ignore:Detected call of")
def test_phases_hooks_and_a_count_of_steps_go_through_the_probe():
    words = *GAN_WORDS, "hooks.after_step=tests.training.test_phases.clip", "trainer.max_steps=14", "trainer.ema=0.5"
    assert_close(train(*words, "strategy=auto", "strategy.workers=2").weights(), plain_gan(clipped=True)[0])


def test_a_model_that_fails_in_the_probe_is_reported_by_the_run():
    with pytest.raises(exptrain.TrainingError, match=r"rank \d.*my own mistake"):
        train(*own(data="Troubled"), "data.train.how=raise", "data.train.row=20", "strategy=auto")


class ByPrecision(mine.Net):
    def __init__(self, slow):
        super().__init__()
        self.slow = slow

    def forward(self, x):
        time.sleep(0.02 * (self.training and torch.is_autocast_enabled("cpu") == (self.slow == "bf16")))
        return super().forward(x)


@pytest.mark.parametrize(
    ("has_bf16", "slow", "chosen"), [(True, "fp32", "bf16"), (True, "bf16", "fp32"), (False, "fp32", "fp32")]
)
def test_bf16_is_taken_only_where_the_processor_has_it_and_it_is_faster(monkeypatch, has_bf16, slow, chosen):
    monkeypatch.setattr(auto, "has_bf16", lambda: has_bf16)
    words = *own(), f"model._target_={__name__}.ByPrecision", f"model.slow={slow}", "trainer.epochs=1"
    run = train(*words, "trainer.precision=auto")
    assert run.summary["precision"] == chosen
    assert_close(run.weights(), train(*words, f"trainer.precision={chosen}").weights(), 0)
    assert exptrain.load(run.dir).first.weight.dtype == torch.float32

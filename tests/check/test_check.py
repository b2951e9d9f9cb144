"""`exptrain check` passes what equals a plain loop, and names the cause of each kind of difference."""

import shutil
import tempfile
from pathlib import Path

import pytest
import torch
import torchvision

from exptrain import cli
from exptrain.config.completion import completions
from exptrain.training.optim.schedule import Schedule
from exptrain.training.speedups.optimizer import DirectStep
from tests.check.words import TWO_WORKERS, own, thorough
from tests.harness import ROOT, needs_fashion_mnist

DICE = "task.loss._target_=tests.check.awkward.dice"


def test_the_default_config_agrees_and_leaves_nothing(check, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    output = check(0)
    assert "over 6 steps in fp64" in output
    assert "within 1e-09" in output
    assert [path for path in Path().iterdir() if path.suffix != ".lock"] == []  # All runs share the cores' locks.


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([*own("Normalised"), *TWO_WORKERS, "scheduler=onecycle", "trainer.clip_grad_norm=0.1"], "on 2 workers with"),
        thorough([*own("Net"), *TWO_WORKERS, DICE, "task.whole_batch=true", "scheduler=plateau"], "on 2 workers with"),
        ([*own("ChangesInValidation"), "scheduler=step", "scheduler.step_size=1"], "within 1e-09"),
        thorough([*own("Net"), "split.val=0", "trainer.batch_size=64"], "There is no validation part"),
        thorough(own("Noisy"), "held equal in both loops"),
        ([*own("Noisy"), *TWO_WORKERS], "Random layers are turned off"),
        thorough([*own("Permutes"), *TWO_WORKERS], "Some draws cannot be turned off"),
        thorough(
            [*own("Permutes"), "strategy=pool", "strategy.update=sync", "strategy.workers=2"], "held equal in both"
        ),
        thorough([*own("Net"), "strategy=fedavg", "strategy.clients=25"], "the comparison is under strategy=single"),
        thorough(own("OnlyFp32"), "cannot run in fp64, so the bound is 0.0001"),
        thorough(
            [*own("PartlyFp32"), *TWO_WORKERS, "optimizer.lr=1"], "partly in fp32 or less, so the bound is 0.0001"
        ),
    ],
)
def test_it_agrees_and_says_how_it_compared(check, words, said):
    assert said in check(0, *words)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        thorough(
            [*own("Normalised"), *TWO_WORKERS, "strategy.sync_batch_norm=false"], "Set strategy.sync_batch_norm=true"
        ),
        thorough(
            [*own("Normalised"), "trainer.accumulate=2"], "BatchNorm sees only a part of each batch under trainer.accum"
        ),
        thorough([*own("Normalised"), *TWO_WORKERS, "strategy.shares=2"], "under strategy.shares=2"),
        ([*own("Net"), *TWO_WORKERS, DICE], "Set task.whole_batch=true"),
        thorough([*own("Observes"), *TWO_WORKERS, "strategy.exact=false"], "Set strategy.exact=true"),
        thorough([*own("Centres"), *TWO_WORKERS], "each of the 2 workers sees only a share"),
        thorough([*own("Net", "CountedRows"), "loader.workers=2"], "Set loader.workers=0"),
        thorough(own("WarmsUp"), "does not survive the checkpoint"),
        thorough(own("ReadsTheClock"), "does not repeat its own result"),
        thorough([*own("Chaotic"), *TWO_WORKERS], "Rounding"),
    ],
)
def test_a_difference_is_named_with_its_cause(check, words, cause):
    difference, found = check(1, *words).split("Likely cause: ")
    first = "scale" if "strategy.exact=false" in words else "first.weight"
    assert f"error: {first} differs from the plain loop's" in difference
    assert cause in found
    assert "Also" not in found


@pytest.mark.thorough
def test_two_causes_are_both_named(check):
    output = check(1, *own("Normalised"), *TWO_WORKERS, "strategy.sync_batch_norm=false", DICE)
    assert "Set strategy.sync_batch_norm=true. Also: The loss couples" in output


def test_a_faulty_speed_up_is_caught(check, monkeypatch):
    step = DirectStep.__call__
    monkeypatch.setattr(DirectStep, "__call__", lambda self: [step(self), step(self)])
    assert "Set trainer.speedups=false" in check(1, *own("Net"))


def test_a_fault_in_the_step_is_caught(check, monkeypatch):
    advance_to = Schedule.advance_to
    monkeypatch.setattr(Schedule, "advance_to", lambda self, step: advance_to(self, step - 1))
    assert "a fault in exptrain" in check(1, *own("Net"), "scheduler=cosine")


@pytest.mark.parametrize(
    ("status", "words", "said"),
    [
        (2, ["trainer.epoch=1"], "trainer.epochs"),
        (2, ["data=table", "data.path=absent.csv", "data.targets=y"], "absent.csv"),
        (2, [*own("Net"), "trainer.monitor=val/psnr"], "trainer.monitor=val/psnr"),
        (1, [*own("FailsLater"), "strategy=hogwild", "strategy.workers=1"], "ValueError: a short batch"),
    ],
)
def test_mistakes_and_failures_are_reported_as_in_a_run(check, status, words, said):
    assert said in check(status, *words)
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("vae", ["+experiment=vae"]),
        thorough("text", ["+experiment=text", "data.train.longest=40"]),
        thorough("gossip", ["+strategy=gossip"]),
        pytest.param(
            "fine_tuning",
            ["+experiment=fine_tuning", "trainer.weights=start.pt", "trainer.batch_size=4", "data.train.size=32"],
            marks=[needs_fashion_mnist, pytest.mark.thorough],
        ),
    ],
)
def test_the_examples_agree(check, name, words):
    shutil.copytree(ROOT / "examples" / name, ".", ignore=shutil.ignore_patterns("outputs"), dirs_exist_ok=True)
    if name == "fine_tuning":
        torch.save(torchvision.models.resnet18().state_dict(), "start.pt")
    assert "within 1e-09" in check(0, *words, "strategy.workers=2")


def test_keys_are_completed_after_check():
    assert completions("exptrain check trainer.batch", cli.COMMANDS) == ["trainer.batch_size="]


@pytest.mark.parametrize(
    "words",
    [
        "scheduler=cosine scheduler.warmup=2 loader.sampler=balanced",
        thorough("scheduler=step scheduler.step_size=1 scheduler.warmup=0.3 trainer.eval_samples=9"),
    ],
)
def test_warm_up_and_samplers_agree(check, words):
    check(0, *words.split(), *TWO_WORKERS)

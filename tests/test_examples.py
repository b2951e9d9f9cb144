"""The projects in examples/ train from their own folders, and resume to the same bits."""

import shutil

import pytest
import torch
import torchvision

import exptrain
from tests.harness import ROOT, assert_close, needs_fashion_mnist, train

SMALL_RESNET_RUN = ["trainer.weights=imagenet.pt", "data.train.count=80", "data.test.count=8", "data.train.size=32"]


@pytest.mark.parametrize(
    ("name", "overrides", "metrics"),
    [
        pytest.param("vae", [], ["train/reconstruction", "train/kl", "test/kl"], id="vae"),
        pytest.param("text", ["data.train.longest=40"], ["test/perplexity"], id="text"),
        pytest.param("fine_tuning", SMALL_RESNET_RUN, ["test/accuracy"], id="fine_tuning", marks=needs_fashion_mnist),
    ],
)
def test_an_example_trains_and_resumes_to_the_same_bits(name, overrides, metrics):
    local = shutil.ignore_patterns("outputs", "weights")
    shutil.copytree(ROOT / "examples" / name, ".", ignore=local, dirs_exist_ok=True)
    if name == "fine_tuning":
        torch.save(start := torchvision.models.resnet18().state_dict(), "imagenet.pt")
    # A schedule that spans the run would give the shorter run another first epoch.
    words = f"+experiment={name}", "strategy.workers=2", "scheduler=none", *overrides

    unbroken, resumed = train(*words, "trainer.epochs=2"), train(*words, "trainer.epochs=1")
    exptrain.resume(resumed.dir, "trainer.epochs=2", quiet=True)

    assert_close(resumed.weights(), unbroken.weights(), 0)
    assert unbroken.summary["strategy"] == "ddp_cpu"
    assert all(unbroken.series(metric) for metric in metrics)
    if name == "fine_tuning":
        changed = [key for key, value in unbroken.weights().items() if not torch.equal(value, start[key])]
        assert changed == ["fc.weight", "fc.bias"]
    else:
        assert unbroken.series("train/loss")[-1] < unbroken.series("train/loss")[0]

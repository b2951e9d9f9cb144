"""All of `trainer.device` that can be run without a GPU."""

import collections

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

import exptrain
from exptrain.training import device
from tests import mine
from tests.harness import Run, assert_close, own, refusal, train
from tests.training import simulated_device

CUDA = "trainer.device=cuda"


@pytest.fixture
def one_simulated_gpu(monkeypatch):
    if not hasattr(simulated_device.backend_registration, "_setup_privateuseone_for_python_backend"):
        pytest.skip("this torch cannot simulate a device in Python")
    monkeypatch.setattr(device, "_start_cuda", lambda: (1, ""))
    monkeypatch.setattr(device.Device, "take_gpu", simulated_device.take)


@pytest.mark.parametrize(
    ("word", "advice"),
    [(CUDA, "no GPU"), ("strategy=ddp_gpu", "no GPU"), (f"{CUDA} strategy=ddp_cpu", "strategy=ddp_gpu")],
)
def test_a_gpu_that_cannot_be_had_is_refused(word, advice):
    assert advice in refusal(*own(), *word.split())


def test_a_model_that_starts_cuda_as_it_is_built_is_refused(one_simulated_gpu, monkeypatch):
    def starting_cuda():
        device._start_cuda = lambda: (0, "torch says: Cannot re-initialize CUDA in forked subprocess.")
        return mine.Net()

    monkeypatch.setattr(mine, "starting_cuda", starting_cuda, raising=False)
    assert "before the workers were forked" in refusal(*own("starting_cuda"), CUDA)


def test_a_model_that_is_not_on_the_cpu_is_refused():
    assert "first.weight is on meta" in refusal(model=mine.Net().to("meta"), data=mine.Points())


def test_tensors_are_found_in_any_batch():
    pair, packed = collections.namedtuple("pair", "x name"), pack_sequence([torch.ones(2)])
    batch = {"pairs": [pair(torch.ones(2), "text")], "packed": packed}
    there = device.moved(batch, torch.device("meta"))
    assert (there["pairs"][0].x.is_meta, there["pairs"][0].name, batch["pairs"][0].x.is_cpu) == (True, "text", True)
    assert (there["packed"].data.is_meta, there["packed"].batch_sizes.is_cpu) == (True, True)


def test_a_run_moves_to_the_device_and_back(request):
    words = [*own(), "strategy=prefetch", "optimizer=adamw", "model.norm=true", "task.loss.weight=[1,2,4]"]
    words += ["trainer.clip_grad_norm=0.5", "trainer.batch_size=64"]
    unbroken = train(*words, "trainer.epochs=3")
    train(*words, "trainer.epochs=1", "trainer.device=auto", "hydra.run.dir=run")
    request.getfixturevalue("one_simulated_gpu")
    exptrain.resume("run", "trainer.epochs=2", CUDA, quiet=True)
    assert all(
        type(tensor) is torch.Tensor for name in ("best.pt", "last.pt") for tensor in Run("run").weights(name).values()
    )
    exptrain.resume("run", "trainer.epochs=3", "trainer.device=cpu", quiet=True)
    assert_close(Run("run").weights(), unbroken.weights())
    assert Run("run").series("val/loss") == pytest.approx(unbroken.series("val/loss"), abs=1e-9)


@pytest.mark.usefixtures("one_simulated_gpu")
def test_regression_metrics_come_back_from_the_device():
    words = [*own(), "data.train.kind=numbers", "data.val.kind=numbers", "model.outputs=1", "trainer.epochs=1"]
    assert train(*words, CUDA).summary["val"] == pytest.approx(train(*words).summary["val"], abs=1e-9)


@pytest.mark.usefixtures("one_simulated_gpu")
def test_more_ranks_than_gpus_are_refused():
    assert "this host has 1" in refusal(*own(), "strategy=ddp_gpu", "strategy.workers=2")

"""Runs on a real GPU, each in a fresh interpreter, against the same runs on the CPU."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

from tests.harness import ROOT, Run, assert_close, own, train

WITH_GPUS = os.environ | {"CUDA_VISIBLE_DEVICES": os.environ["GPUS_FOR_TESTS"], "PYTHONPATH": str(ROOT)}
if WITH_GPUS["CUDA_VISIBLE_DEVICES"] == "all":
    del WITH_GPUS["CUDA_VISIBLE_DEVICES"]
with mock.patch.dict(os.environ, WITH_GPUS, clear=True):
    GPUS = torch.cuda.device_count()

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not GPUS, reason="There is no GPU")]


def python(*words):
    return subprocess.run([sys.executable, *words], env=WITH_GPUS, capture_output=True, text=True, check=False)


def on_gpu(*words, folder="run"):
    place = [] if words[0] == "resume" else [f"hydra.run.dir={folder}"]
    done = python("-m", "exptrain", *words, "trainer.device=cuda", *place)
    assert done.returncode == 0, done.stderr
    return Run(folder)


@pytest.mark.parametrize("strategy", ["single", "prefetch", "ddp_gpu"])
def test_it_gives_the_numbers_of_the_cpu(strategy):
    words = [*own("Awkward"), "task.loss.weight=[1,2,4]", "trainer.clip_grad_norm=0.5", "trainer.batch_size=10"]
    assert_close(on_gpu(*words, f"strategy={strategy}").weights(), train(*words).weights())


@pytest.mark.parametrize("strategy", ["single", "prefetch", "ddp_gpu"])
def test_a_rerun_with_dropout_reaches_the_same_bits(strategy):
    first = on_gpu(f"strategy={strategy}", "model.dropout=0.2", "trainer.epochs=3", "tracking.enabled=false")
    done = python("-m", "exptrain", "rerun", "run", "hydra.run.dir=again")
    assert done.returncode == 0, done.stderr
    assert Run("again").summary["device"] == "cuda"
    assert_close(Run("again").weights(), first.weights(), 0)


def test_a_run_moves_to_the_gpu_and_back():
    words = [*own(), "optimizer=adamw", "model.norm=true"]
    train(*words, "trainer.epochs=1", "hydra.run.dir=run")
    on_gpu("resume", "run", "trainer.epochs=2")
    assert python("-m", "exptrain", "resume", "run", "trainer.epochs=3", "trainer.device=cpu").returncode == 0
    assert_close(Run("run").weights(), train(*words, "trainer.epochs=3").weights(), 1e-6)


def test_dropout_in_mixed_precision_learns_and_resumes_to_the_same_bits():
    words = ["model.dropout=0.2", "trainer.precision=bf16", "tracking.enabled=false"]
    unbroken = on_gpu(*words, "trainer.epochs=6", folder="unbroken")
    on_gpu(*words, "trainer.epochs=3")
    assert_close(on_gpu("resume", "run", "trainer.epochs=6").weights(), unbroken.weights(), 0)
    assert unbroken.summary["val"]["accuracy"] > 0.8


def test_a_stacked_lstm_with_dropout_resumes_to_the_same_bits():
    """cuDNN's dropout between the layers has a state that no checkpoint holds. Seeding each step makes it anew."""
    words = ["model=rnn", "model.layers=3", "model.dropout=0.3", "trainer.batch_size=16", "tracking.enabled=false"]
    words += ["data=custom", "data.train._target_=tests.training.gpu_machine.Sequences"]
    unbroken = on_gpu(*words, "trainer.max_steps=14", folder="unbroken")
    on_gpu(*words, "trainer.max_steps=8")
    assert_close(on_gpu("resume", "run", "trainer.max_steps=14").weights(), unbroken.weights(), 0)
    assert (unbroken.summary["device"], unbroken.summary["steps"]) == ("cuda", 14)

"""ddp_gpu on the CPU, where the same DistributedDataParallel runs over gloo."""

import pytest
import torch
from torch import nn, optim

import exptrain
from tests import mine, plain
from tests.harness import Run, assert_close, own, refusal, train

DDP = ["strategy=ddp_gpu", "trainer.device=cpu", "strategy.workers=3"]


@pytest.mark.parametrize("words", [[], ["strategy.workers=1"], ["loader.collate=false"]], ids=str)
def test_uneven_and_empty_shares_with_frozen_tied_and_unused_parameters(words):
    run = train(*own("Awkward"), *DDP, "trainer.batch_size=10", "optimizer=adamw", "trainer.epochs=1", *words)
    model = plain.fresh(mine.Awkward)
    plain.fit(model, mine.Points(), optim.AdamW(model.parameters()), plain.in_order(size=10, epochs=1))
    assert_close(run.weights(), model)


def test_class_weights_shares_without_a_label_and_clipping():
    words = ["task.loss.weight=[0.2,1,5]", "data.train.kind=ignored", "trainer.clip_grad_norm=0.5"]
    run = train(*own(), *DDP, *words, "trainer.batch_size=8", "trainer.epochs=1")
    data, batches = mine.Points(kind="ignored"), plain.in_order(size=8, epochs=1)
    assert any((data.y[rows[-2:]] == -100).all() for rows in batches)
    loss = nn.CrossEntropyLoss(torch.tensor([0.2, 1, 5], dtype=torch.float64))
    assert_close(run.weights(), plain.fit(plain.fresh(mine.Net), data, batches=batches, loss=loss, clip=0.5))


def test_batchnorm_and_dropout_are_those_of_ddp_cpu_and_resume_to_the_same_bits():
    words = [*own("TroubledNet"), "model.how=die", "model.norm=true", "model.dropout=0.3", "optimizer=adamw"]
    words += ["trainer.checkpoint_every_steps=2", "trainer.shuffle=true"]
    with pytest.raises(exptrain.TrainingError, match="SIGKILL"):
        train(*words, *DDP, "model.visit=2", "hydra.run.dir=run")
    assert 0 < Run("run").summary["steps"] < 14
    resumed = Run(exptrain.resume("run", quiet=True)["dir"])
    assert_close(resumed.weights(), train(*words, *DDP, "model.visit=0").weights(), 0)
    on_cpu = "strategy=ddp_cpu", "strategy.workers=3", "strategy.sync_batch_norm=false"
    assert_close(resumed.weights(), train(*words, *on_cpu, "model.visit=0").weights())


def test_sparse_gradients_are_refused():
    assert "strategy=single" in refusal(*own("Sparse"), *DDP)

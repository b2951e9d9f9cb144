"""Synchronous training gives the numbers of a plain PyTorch loop on the same batches."""

import pytest
import torch
from torch import nn, optim

from tests import mine, plain
from tests.harness import assert_close, own, refusal, train, under

synchronous = under("single", "ddp_cpu", "gloo")
with_pool = under("single", "ddp_cpu", "gloo", "pool sync")


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
@pytest.mark.parametrize("transport", ["shm", "gloo"])
@pytest.mark.parametrize("workers", [1, 2, 3])
def test_shuffled_training_equals_plain_pytorch(workers, transport, optimizer):
    common = [*own(), "trainer.shuffle=true", f"optimizer={optimizer}"]
    train(*common, "strategy.workers=1", "model.journal=seen.jsonl")
    batches = [note["rows"] for note in mine.notes("seen.jsonl") if note["stage"] == "train"]
    run = train(*common, "+strategy=ddp_cpu", f"strategy.workers={workers}", f"strategy.transport={transport}")

    model = plain.fresh(mine.Net)
    plain.fit(model, mine.Points(), optim.AdamW(model.parameters()) if optimizer == "adamw" else None, batches)
    assert_close(run.weights(), model)
    assert run.summary["transport"] == (transport if workers > 1 else "none")


@under(but=["hogwild", "pool", "pool sync"], always=True)
def test_the_same_command_gives_the_same_bits(strategy):
    words = [*own(), *strategy, "trainer.precision=fp32", "trainer.shuffle=true", "model.dropout=0.3"]
    words += ["model.norm=true", "data.train.noise=0.1"]
    first = train(*words).weights()
    assert_close(train(*words, "trainer.checkpoint_every_steps=1").weights(), first, 0)
    assert not torch.equal(train(*words, "seed=1").weights()["last.weight"], first["last.weight"])


@with_pool
def test_a_last_batch_with_fewer_samples_than_workers(strategy):
    run = train(*own(), *strategy, "trainer.batch_size=10")
    assert_close(run.weights(), plain.fit(plain.fresh(mine.Net), mine.Points(), batches=plain.in_order(size=10)))


@synchronous
@pytest.mark.parametrize(
    ("words", "kind", "options"),
    [
        (["task.loss.weight=[0.2,1,5]"], "classes", {"weight": torch.tensor([0.2, 1, 5], dtype=torch.float64)}),
        (["task.loss._target_=torch.nn.functional.cross_entropy"], "ignored", {}),
        (["task.loss._target_=torch.nn.CrossEntropyLoss", "+task.loss.reduction=sum"], "ignored", {"reduction": "sum"}),
        (["task.loss.label_smoothing=0.1"], "ignored", {"label_smoothing": 0.1}),
        (["task.step=tests.mine.step_with_weight"], "ignored", {}),
    ],
    ids=["class weights", "ignored", "sum", "smoothing", "own step"],
)
def test_losses_that_weigh_samples(strategy, words, kind, options):
    run = train(*own(), *strategy, *words, f"data.train.kind={kind}", f"data.val.kind={kind}")
    loss = nn.CrossEntropyLoss(**options)
    model = plain.fit(plain.fresh(mine.Net), mine.Points(kind=kind), loss=loss)
    assert_close(run.weights(), model)
    val = mine.Points(23, 1, kind)
    expected = loss(model(val.x), val.y).item() / (23 if options.get("reduction") else 1)
    assert run.series("val/loss")[-1] == pytest.approx(expected, abs=1e-9)


@synchronous
@pytest.mark.parametrize(
    ("words", "make"),
    [
        (
            ["optimizer.weight_decay=0.1", "optimizer.nesterov=true"],
            lambda m: plain.sgd(m, weight_decay=0.1, nesterov=True),
        ),
        (["optimizer.dampening=0.5"], lambda m: plain.sgd(m, dampening=0.5)),
        (["optimizer=adamw", "optimizer.amsgrad=true"], lambda m: optim.AdamW(m.parameters(), amsgrad=True)),
        (["optimizer=adam", "optimizer.betas=[0.8,0.9]"], lambda m: optim.Adam(m.parameters(), betas=(0.8, 0.9))),
        (["optimizer=adagrad"], lambda m: optim.Adagrad(m.parameters())),
        (
            ["optimizer._target_=torch.optim.RMSprop", "optimizer.lr=1e-3"],
            lambda m: optim.RMSprop(m.parameters(), 1e-3),
        ),
        (["optimizer._target_=torch.optim.Adafactor"], lambda m: optim.Adafactor(m.parameters(), lr=0.02)),
    ],
    ids=["sgd", "dampened", "adamw", "adam", "adagrad", "rmsprop", "adafactor"],
)
def test_frozen_tied_and_unused_parameters(strategy, words, make):
    model = plain.fresh(mine.Awkward)
    assert_close(train(*own("Awkward"), *strategy, *words).weights(), plain.fit(model, mine.Points(), make(model)))


@with_pool
def test_muon(strategy):
    model = plain.fresh(mine.Matrices)
    run = train(*own("Matrices"), *strategy, "optimizer._target_=torch.optim.Muon")
    assert_close(run.weights(), plain.fit(model, mine.Points(), optim.Muon(model.parameters(), lr=0.02)))


@with_pool
@pytest.mark.parametrize("optimizer", ["sgd", "adagrad"])
def test_sparse_gradients(strategy, optimizer):
    model = plain.fresh(mine.Sparse)
    plain.fit(model, mine.Points(), optim.Adagrad(model.parameters()) if optimizer == "adagrad" else None)
    assert_close(train(*own("Sparse"), *strategy, f"optimizer={optimizer}").weights(), model)


@synchronous
def test_a_model_that_renormalises_its_own_weights(strategy):
    run = train(*own("Constrained"), *strategy, "trainer.epochs=1")
    model = plain.fit(plain.fresh(mine.Constrained), mine.Points(), batches=plain.in_order(epochs=1))
    model(mine.Points().x)
    assert_close(run.weights(), model)


@with_pool
def test_clipping_takes_the_whole_steps_gradient(strategy):
    run = train(*own("Awkward"), *strategy, "trainer.clip_grad_norm=0.1", "task.loss.weight=[1,2,4]")
    loss = nn.CrossEntropyLoss(torch.tensor([1.0, 2, 4], dtype=torch.float64))
    assert_close(run.weights(), plain.fit(plain.fresh(mine.Awkward), mine.Points(), loss=loss, clip=0.1))


@synchronous
@pytest.mark.parametrize(
    ("words", "make", "every"),
    [
        (["scheduler=step", "scheduler.step_size=1"], lambda o: optim.lr_scheduler.StepLR(o, 1), 7),
        (["scheduler=cosine"], lambda o: optim.lr_scheduler.CosineAnnealingLR(o, 14), 1),
        (["scheduler=onecycle"], lambda o: optim.lr_scheduler.OneCycleLR(o, 0.02, 14), 1),
        (
            ["scheduler=step", "scheduler._target_=torch.optim.lr_scheduler.ExponentialLR", "scheduler.gamma=0.5"],
            lambda o: optim.lr_scheduler.ExponentialLR(o, 0.5),
            7,
        ),
    ],
    ids=["step", "cosine", "onecycle", "any class"],
)
def test_a_scheduler_advances_once(strategy, words, make, every):
    model = plain.fresh(mine.Net)
    scheduler = make(optimizer := plain.sgd(model))
    plain.fit(model, mine.Points(), optimizer, after_step=lambda step: step % every or scheduler.step())
    assert_close(train(*own(), *strategy, *words).weights(), model)


@with_pool
def test_a_plateau_scheduler_follows_validation(strategy):
    words = ["scheduler=plateau", "scheduler.patience=0", "scheduler.threshold=0.2", "trainer.epochs=5"]
    run = train(*own(), *strategy, *words)
    model, val = plain.fresh(mine.Net), mine.Points(23, 1)
    scheduler = optim.lr_scheduler.ReduceLROnPlateau(optimizer := plain.sgd(model), patience=0, threshold=0.2)
    for _ in range(5):
        plain.fit(model, mine.Points(), optimizer, plain.in_order(epochs=1))
        scheduler.step(nn.functional.cross_entropy(model(val.x), val.y).item())
    assert run.series("lr")[-1] < 0.02
    assert_close(run.weights(), model)


@synchronous
def test_a_column_of_outputs_meets_a_row_of_targets_pair_by_pair(strategy):
    numbers = [*own(), *strategy, "data.train.kind=numbers", "data.val.kind=numbers"]
    model = plain.fresh(mine.Net, outputs=1)
    plain.fit(model, mine.Points(kind="numbers"), loss=lambda output, y: (output[:, 0] - y).square().mean())
    assert_close(train(*numbers, "model.outputs=1").weights(), model)
    assert "[3, 3] and the target [3]" in refusal(*numbers, "model.outputs=3")


@under("ddp_cpu", "gloo")
def test_batchnorm_statistics_are_averaged_and_no_share_has_one_sample(strategy):
    words = "model.norm=true", "strategy.sync_batch_norm=false", "optimizer.lr=0", "trainer.batch_size=7"
    run = train(*own(), *strategy, *words, "model.journal=seen")
    assert min(len(note["rows"]) for note in mine.notes("seen") if note["stage"] == "train") >= 2
    # The mean of the shares' means, weighted by samples, is the batch's mean.
    model = plain.fresh(mine.Net, norm=True)
    plain.fit(model, mine.Points(), plain.sgd(model, lr=0), plain.in_order(size=7))
    torch.testing.assert_close(run.weights()["norm.running_mean"], model.norm.running_mean, rtol=0, atol=1e-9)
    assert run.weights()["norm.num_batches_tracked"] == 30


def test_a_lone_last_sample_joins_the_batch_before_it_where_batchnorm_needs_that():
    run = train(*own(), "model.norm=true", "trainer.batch_size=10")
    batches = [*torch.arange(90).split(10), torch.arange(90, 101)] * 2
    assert_close(run.weights(), plain.fit(plain.fresh(mine.Net, norm=True), mine.Points(), batches=batches))


@under("single", "ddp_cpu")
@pytest.mark.parametrize("view", [False, True])
def test_channels_last_is_used_where_the_model_bears_it_and_changes_nothing(strategy, view):
    words = [*strategy, "model=custom", "model._target_=tests.mine.Convolutional", f"model.view={view}"]
    words += ["optimizer=adam", "trainer.epochs=1"]
    tuned = train(*words).weights()
    assert mine.notes("layout.jsonl")[-1]["contiguous"] == view
    assert all(tensor.is_contiguous() for tensor in tuned.values())
    assert_close(tuned, train(*words, "trainer.channels_last=false").weights(), 1e-4)


@under("single", "ddp_cpu")
def test_uncollated_samples_give_the_numbers_of_batches(strategy):
    run = train(*own(), *strategy, "loader.collate=false")
    assert_close(run.weights(), plain.fit(plain.fresh(mine.Net), mine.Points()))


@synchronous
@pytest.mark.parametrize(
    ("name", "options"), [("Views", {"tied": False}), ("Views", {"tied": True}), ("Bounded", {}), ("Centred", {})]
)
def test_parameters_that_are_views_or_that_the_model_moves_itself(strategy, name, options):
    words = [f"model.{key}={value}" for key, value in options.items()]
    run = train(*own(name), *strategy, *words, "data.val=null", "split.val=0")
    assert_close(run.weights(), plain.fit(plain.fresh(getattr(mine, name), **options), mine.Points()))

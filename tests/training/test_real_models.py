"""Dict batches, a collate function, accumulation, parameter groups and fine-tuning, against plain PyTorch."""

from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

import exptrain
from exptrain.inference.evaluate import evaluate_run
from exptrain.inference.saved_run import SavedRun
from tests import mine, plain
from tests.harness import STRATEGIES, Run, assert_close, own, refusal, train, under

HERE = __name__
GROUPS = "optimizer.param_groups"


class Sentences(torch.utils.data.Dataset):
    def __init__(self):
        generator = torch.Generator().manual_seed(0)
        self.sentences = [torch.randint(1, 9, (2 + row % 7,), generator=generator) for row in range(101)]

    def __len__(self):
        return len(self.sentences)

    def __getitem__(self, row):
        return {"tokens": self.sentences[row]}


def pad(samples, masked=0.0, training=True):
    masked *= training
    tokens = nn.utils.rnn.pad_sequence([sample["tokens"] for sample in samples], batch_first=True)
    return {"tokens": tokens[:, :-1] * (torch.rand(len(tokens), 1) >= masked), "next": tokens[:, 1:]}


def bigrams():
    return nn.Sequential(nn.Embedding(9, 12), nn.Tanh(), nn.Linear(12, 9))


def step(model, batch, beta):
    counted = batch["next"] != 0
    scores = model(batch["tokens"])[counted]
    fit, size = functional.cross_entropy(scores, batch["next"][counted]), scores.square().mean()
    return {"loss": fit + beta * size, "fit": fit, "weight": counted.sum()}


TEXT = [
    *("model=custom", f"model._target_={HERE}.bigrams", "data=custom", f"data.train._target_={HERE}.Sentences"),
    *(f"task.step._target_={HERE}.step", "task.step.beta=0.5", f"loader.collate_fn={HERE}.pad", "split.val=0"),
    *("split.test=0", "trainer.precision=fp64", "trainer.shuffle=false", "trainer.epochs=1", "trainer.batch_size=16"),
]


@pytest.mark.parametrize(
    "more",
    [
        STRATEGIES["ddp_cpu"],
        [*STRATEGIES["ddp_cpu"], "trainer.accumulate=4", "data.cache=true"],
        [*STRATEGIES["loaders"], "trainer.accumulate=3"],
        ["strategy=ddp_gpu", "trainer.device=cpu", "strategy.workers=2", "trainer.accumulate=2"],
        ["strategy=hogwild", "strategy.workers=1", "trainer.accumulate=5"],
    ],
    ids=" ".join,
)
def test_padded_dict_batches_in_any_pieces_give_the_steps_of_one_process(more):
    model, data, fits = plain.fresh(bigrams), Sentences(), []
    optimizer = plain.sgd(model)
    for rows in plain.in_order(epochs=1):
        optimizer.zero_grad()
        values = step(model, pad([data[row] for row in rows]), beta=0.5)
        values["loss"].backward()
        optimizer.step()
        fits.append((values["fit"].item(), int(values["weight"])))
    run = train(*TEXT, *more)
    assert_close(run.weights(), model)
    assert run.series("train/fit") == [pytest.approx(sum(fit * n for fit, n in fits) / sum(n for _, n in fits))]


def test_a_collate_function_that_draws_gives_the_same_in_loaders():
    words = *TEXT, f"loader.collate_fn={{_target_:{HERE}.pad,masked:0.5}}", "strategy=ddp_cpu", "strategy.workers=2"
    weights = train(*words).weights()
    assert_close(train(*words, "loader.workers=1").weights(), weights, 0)
    assert not torch.equal(train(*words, "loader.collate_fn.masked=0").weights()["2.bias"], weights["2.bias"])


def test_a_collate_function_knows_which_batches_are_for_training():
    words = *TEXT, "split.test=20", f"loader.collate_fn={{_target_:{HERE}.pad,masked:1}}"
    run = train(*words)
    assert (
        evaluate_run(SavedRun(run.dir, ["loader.collate_fn.masked=0", "trainer.check_data=false"]))[0]
        == run.summary["test"]
    )


def test_accumulating_shows_the_model_small_pieces_and_no_batch_norm_a_single_sample():
    train(*own(), "model.norm=true", "model.journal=seen", "trainer.accumulate=4", "trainer.epochs=1")
    sizes = [len(note["rows"]) for note in mine.notes("seen") if note["stage"] == "train"]
    assert sizes == [4] * 24 + [3, 2]


@under("single", "ddp_cpu", "gloo")
def test_parameter_groups_follow_their_own_schedules_and_resume(strategy):
    words = [*own(), *strategy, "optimizer=adamw", "optimizer.lr=0.01", "optimizer.weight_decay=0.1"]
    words += [f"{GROUPS}.flat.params=*.bias", f"{GROUPS}.flat.weight_decay=0", f"{GROUPS}.head.params=last"]
    words += [f"{GROUPS}.head.lr=0.05", "scheduler=step", "scheduler.step_size=1"]
    run = train(*words, "trainer.epochs=1")
    exptrain.resume(run.dir, "trainer.epochs=2", quiet=True)

    model = plain.fresh(mine.Net)
    groups = [
        {"params": [model.first.weight]},
        {"params": [model.first.bias, model.last.bias], "weight_decay": 0},
        {"params": [model.last.weight], "lr": 0.05},
    ]
    optimizer = torch.optim.AdamW(groups, lr=0.01, weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    plain.fit(model, mine.Points(), optimizer, after_step=lambda step: step % 7 or schedule.step())
    assert_close(run.weights(), model)
    assert run.series("lr/head") == pytest.approx([0.05, 0.005])


def test_under_onecycle_each_group_peaks_at_its_own_rate():
    words = f"{GROUPS}.head.params=last", f"{GROUPS}.head.lr=0.1", "scheduler=onecycle", "strategy=ddp_cpu"
    model = plain.fresh(mine.Net)
    optimizer = torch.optim.SGD([{"params": layer.parameters()} for layer in (model.first, model.last)], momentum=0.9)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.02, 0.1], total_steps=14)
    plain.fit(model, mine.Points(), optimizer, after_step=lambda step: step == 14 or schedule.step())
    assert_close(train(*own(), *words).weights(), model)


@under("ddp_cpu", "single")
def test_a_frozen_trunk_keeps_its_weights_and_statistics_under_a_new_head(strategy):
    trained = mine.Net(outputs=7, norm=True).double()
    trained.norm.running_mean += 0.3
    torch.save({"epoch": 3, "state_dict": {f"module.{k}": v for k, v in trained.state_dict().items()}}, "before.pt")
    words = "trainer.weights=before.pt", "trainer.skip_weights=last", "trainer.freeze=*", "trainer.unfreeze=last"
    run = train(*own(), *strategy, "model.norm=true", *words, "trainer.epochs=1")
    Path("before.pt").unlink()
    exptrain.resume(run.dir, "trainer.epochs=2", quiet=True)

    trained.requires_grad_(False).eval().last = plain.fresh(mine.Net).last
    assert_close(run.weights(), plain.fit(trained, mine.Points()))


def test_a_run_starts_from_the_best_model_of_another():
    first = train(*own())
    model = plain.fresh(mine.Net)
    model.load_state_dict(Run(first.dir).weights("best.pt"))
    assert_close(train(*own(), f"trainer.weights={first.dir}").weights(), plain.fit(model, mine.Points()))


@pytest.mark.parametrize(
    ("words", "told"),
    [
        ("trainer.weights=wide.pt", "last.weight has the shape [7, 20] in the file, and [3, 20] in the model"),
        ("trainer.weights=normed.pt", "the model has no norm.weight. To go without it, add norm to"),
        ("trainer.weights=whole.pt", "no plain state dict"),
        ("trainer.weights=wide.pt trainer.skip_weights=lsat", "Did you mean last?"),
        ("trainer.freeze=frist", "Did you mean first?"),
        ("trainer.freeze=*", "nothing to train"),
        (f"{GROUPS}.head.lr=1", "needs a name and params"),
        (f"{GROUPS}.head.params=last {GROUPS}.head.momentun=0", "Did you mean momentum?"),
        (f"{GROUPS}.head.params=last {GROUPS}.head.lr=-1", "Invalid learning rate"),
        (f"{GROUPS}.all.params=* {GROUPS}.head.params=last", "Put it before them"),
        ("loader.collate=mine.pad", "loader.collate_fn"),
    ],
)
def test_a_mistake_is_named(words, told):
    torch.save(mine.Net(outputs=7).state_dict(), "wide.pt")
    torch.save(mine.Net(norm=True).state_dict(), "normed.pt")
    torch.save(mine.Net(), "whole.pt")
    assert told in refusal(*own(), *words.split())

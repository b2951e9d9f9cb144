"""Compiling a program takes seconds, so the tests share few: most train `Scaled` in batches of 16 on two workers."""

import random
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.modules.module import register_module_forward_hook
from torch.utils.data import TensorDataset

import exptrain
from exptrain.training.speedups.compiled import choice
from tests import mine, plain
from tests.harness import Run, assert_close, killed_and_resumed, own, train

pytestmark = pytest.mark.skipif(not choice.HAS_RECENT_TORCH, reason="the compiled step needs torch 2.14")

SAMPLES, TEMPERATURE = 96, {"now": 1.0}
BATCHES = plain.in_order(SAMPLES)


def points(count=SAMPLES, label=0, at=()):
    data = mine.Points(count)
    data.y[list(at)] = label
    return TensorDataset(data.x, data.y)


def words(model="Scaled", workers=2):
    mine_here = f"model._target_={__name__}.{model}", f"data.train._target_={__name__}.points"
    strategy = "strategy=ddp_cpu", f"strategy.workers={workers}", "strategy.threads=1"
    return *own(), *mine_here, *strategy, "trainer.compile=true"


def notes_of(run):
    return "\n".join(run.summary["notes"])


class Scaled(mine.Net):
    scale = 1.0

    def forward(self, x):
        return self.last(self.dropout(self.norm(self.first(x)).tanh())) * self.scale / TEMPERATURE["now"]


@pytest.mark.timeout(600)
def test_a_compiled_run_equals_the_plain_loop_and_resumes_to_the_bit():
    run = train(*words())
    assert run.summary["compiled"] == "step" and "eager" not in notes_of(run)
    assert_close(run.weights(), plain.fit(plain.fresh(Scaled), mine.Points(SAMPLES), batches=BATCHES))
    assert_close(killed_and_resumed(*words(), "trainer.log_every_steps=3").weights(), run.weights(), 0)


@pytest.mark.parametrize("name", ["Adam", "AdamW", "RMSprop"])
def test_another_optimizer_rate_or_seed_is_no_new_program(name):
    train(*words(), "trainer.epochs=1", "seed=1")
    optimizer = f"optimizer._target_=torch.optim.{name}", "optimizer.momentum=null", "optimizer.weight_decay=0.1"
    schedule = "scheduler._target_=torch.optim.lr_scheduler.ExponentialLR", "scheduler.gamma=0.9"
    more = *optimizer, "optimizer.lr=0.003", *schedule, "scheduler.interval=step", "trainer.clip_grad_norm=0.2"
    run, model = train(*words(), *more), plain.fresh(Scaled)
    assert run.summary["compiled"] == "step" and "Compiled" not in notes_of(run)
    theirs = getattr(torch.optim, name)(model.parameters(), lr=0.003, weight_decay=0.1)
    decay = torch.optim.lr_scheduler.ExponentialLR(theirs, 0.9)
    plain.fit(model, mine.Points(SAMPLES), theirs, BATCHES, clip=0.2, after_step=lambda _: decay.step())
    assert_close(run.weights(), model)
    assert_close(killed_and_resumed(*words(), *more, "trainer.log_every_steps=1").weights(), run.weights(), 0)


def test_ignored_labels_weigh_the_shares_even_where_a_share_has_no_other():
    rows = [*range(16, 24), 50, 51, 52]
    run, data = train(*words(), "data.train.label=-100", f"data.train.at={rows}"), points(label=-100, at=rows)
    assert run.summary["compiled"] == "step"
    data.x, data.y = data.tensors
    assert_close(run.weights(), plain.fit(plain.fresh(Scaled), data, batches=BATCHES))


@pytest.mark.parametrize("label", [3, -1])
def test_a_label_out_of_range_gets_the_eager_error(label):
    with pytest.raises(exptrain.TrainingError, match=f"Target {label} is out of bounds"):
        train(*words(), f"data.train.label={label}", "data.train.at=[40]")


def double_linear(layer, inputs, output):
    return output * 2 if isinstance(layer, nn.Linear) else output


HANDLES = []
CHANGES = {
    "attribute": lambda model: setattr(model, "scale", 0.5),
    "global": lambda model: TEMPERATURE.update(now=3.0),
    "forward hook": lambda model: model.first.register_forward_hook(lambda *passed: passed[2] * 2),
    "hook for all": lambda model: HANDLES.append(register_module_forward_hook(double_linear)),
    "gradient hook": lambda model: model.last.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01)),
    "freezing": lambda model: model.first.requires_grad_(False),
    "layer": lambda model: setattr(model, "dropout", nn.ReLU()),
    "method": lambda model: setattr(model.first, "forward", lambda x: x @ model.first.weight.T),
    "weights": lambda model: model.last.weight.data.mul_(0.5),
}


def change_once(run, how):
    if run.step == 6:
        CHANGES[how](run.model)


@pytest.mark.parametrize("how", CHANGES)
def test_what_a_hook_changes_counts_from_the_next_step(how, monkeypatch):
    monkeypatch.setitem(TEMPERATURE, "now", 1.0)
    hook = f"+hooks.after_validation={{_target_:{__name__}.change_once,how:{how}}}"
    run, model = train(*words(), hook), plain.fresh(Scaled)
    assert run.summary["compiled"] == "step" and ("Step 7 was eager" in notes_of(run)) == (how != "weights")
    plain.fit(model, mine.Points(SAMPLES), batches=BATCHES, after_step=lambda step: step == 6 and CHANGES[how](model))
    while HANDLES:
        HANDLES.pop().remove()
    assert_close(run.weights(), model)


def cooling(step):
    TEMPERATURE["now"] = 1.0 if step < 3 else 2.0
    return 1.0


def test_what_a_schedulers_function_changes_counts_from_the_next_step(monkeypatch):
    monkeypatch.setitem(TEMPERATURE, "now", 1.0)
    schedule = "scheduler._target_=torch.optim.lr_scheduler.LambdaLR", f"scheduler.lr_lambda={__name__}.cooling"
    run = train(*words(), *schedule, "scheduler.interval=step", "trainer.log_every_steps=50")
    assert "Step 4 was eager" in notes_of(run)
    assert_close(
        run.weights(), plain.fit(plain.fresh(Scaled), mine.Points(SAMPLES), batches=BATCHES, after_step=cooling)
    )


@torch.library.custom_op("mine::warmed", mutates_args=())
def warmed(x: torch.Tensor) -> torch.Tensor:
    return x / TEMPERATURE["now"]


warmed.register_fake(torch.empty_like)


@torch.compiler.allow_in_graph
def cooled(x):
    return x * TEMPERATURE["now"]


class Awkward(Scaled):
    def __init__(self, how):
        super().__init__()
        self.how, self.calls = how, 0

    def forward(self, x):
        if self.how == "self.calls += 1":
            self.calls += 1
        elif self.how == "if x.sum()":
            if x.sum() > 1e9:
                x = -x
        elif self.how == "print(":
            print("once more")
        elif self.how == "time.time()":
            x = x + time.time() * 0
        elif self.how == "np.random.rand()":
            x = x + np.random.rand() * 0
        elif self.how == "random.random()":
            x = x + random.random() * 0
        elif self.how == "another generator":
            x = x + random.uniform(0, 0)
        elif self.how == "a shape depends":
            x = x + x[x > 0].mean() * 0
        elif self.how == "warmed":
            x = warmed(x)
        elif self.how == "cooled":
            x = cooled(x)
        return super().forward(x)


@pytest.mark.parametrize(
    "how",
    [
        "self.calls += 1",
        "if x.sum()",
        "print(",
        "time.time()",
        "np.random.rand()",
        "random.random()",
        "another generator",
        "a shape depends",
        "warmed",
        "cooled",
    ],
)
def test_a_step_that_cannot_be_captured_is_eager_and_the_line_is_named(how):
    run = train(*words("Awkward", workers=1), f"model.how='{how}'")
    assert run.summary["compiled"] is False
    assert how in notes_of(run) and f"{__file__}:" in notes_of(run)
    assert_close(run.weights(), plain.fit(plain.fresh(mine.Net), mine.Points(SAMPLES), batches=BATCHES))


class TwoFaced(Scaled):
    def forward(self, x):
        output = super().forward(x)
        return output if torch.compiler.is_compiling() else output * 1.01


@pytest.mark.thorough
def test_a_program_that_differs_from_eager_code_is_not_used():
    run = train(*words("TwoFaced"))
    assert run.summary["compiled"] is False and "compiled and eager code gave different losses" in notes_of(run)
    assert_close(run.weights(), plain.fit(plain.fresh(TwoFaced), mine.Points(SAMPLES), batches=BATCHES))


class Normalised(Scaled):
    def __init__(self):
        super().__init__(norm=True)


@pytest.mark.timeout(600)
@pytest.mark.thorough
def test_batch_norm_spans_unequal_shares():
    run = train(*words("Normalised", workers=3))
    assert run.summary["compiled"] == "step" and "eager" not in notes_of(run) and "alone" not in notes_of(run)
    assert_close(run.weights(), plain.fit(plain.fresh(Normalised), mine.Points(SAMPLES), batches=BATCHES))

    rows = list(range(16, 22))  # All of one share, whose samples still count in the batch's statistics.
    run = train(*words("Normalised", workers=3), "data.train.label=-100", f"data.train.at={rows}")
    data = points(label=-100, at=rows)
    data.x, data.y = data.tensors
    assert run.summary["compiled"] == "step"
    assert_close(run.weights(), plain.fit(plain.fresh(Normalised), data, batches=BATCHES))


class Dropping(Scaled):
    def __init__(self):
        super().__init__(dropout=0.3)


def with_accuracy(model, batch):
    scores = model(batch[0])
    return {"loss": functional.cross_entropy(scores, batch[1]), "right": (scores.argmax(1) == batch[1]).double().mean()}


@pytest.mark.timeout(600)
@pytest.mark.thorough
def test_dropout_an_own_step_and_a_short_last_batch_are_as_in_eager_code():
    run = *words("Dropping", workers=1), "data.train.count=101", f"task.step._target_={__name__}.with_accuracy"
    ours, eager = train(*run, "trainer.shuffle=true"), train(*run, "trainer.shuffle=true", "trainer.compile=false")
    assert ours.summary["compiled"] == "step" and "eager" not in notes_of(ours)
    assert_close(ours.weights(), eager.weights())
    for name in ("train/loss", "train/right"):
        assert ours.series(name) == pytest.approx(eager.series(name), abs=1e-12)


class Forgiving(Scaled):
    """Two features in some later batches are out of range, and it goes on without them."""

    def __init__(self):
        super().__init__(norm=True, dropout=0.3)

    def forward(self, x):
        scores = super().forward(x)
        try:
            classes = functional.one_hot((x[:, 0] > 50).long() * 7, 3)
            return scores + classes * functional.binary_cross_entropy(x[:, 1].sigmoid(), x[:, 1].abs() / 50)
        except RuntimeError:
            return scores


def with_outliers():
    data = points()
    data.tensors[0][40, 0] = data.tensors[0][70, 1] = 60
    return data


@pytest.mark.timeout(600)
@pytest.mark.thorough
def test_a_value_out_of_range_leaves_the_step_to_eager_code_with_buffers_and_generator_untouched():
    run = *words("Forgiving", workers=1), f"data.train._target_={__name__}.with_outliers"
    ours, eager = train(*run), train(*run, "trainer.compile=false")
    assert ours.summary["compiled"] == "step" and "Step 3 was eager" in notes_of(ours)
    assert_close(ours.weights(), eager.weights())


def test_without_a_compiler_the_run_is_eager(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    run = train(*words())
    assert run.summary["compiled"] is False and "needs a C++ compiler" in notes_of(run)


def test_auto_goes_by_the_planned_steps_and_a_resumed_run_keeps_its_choice():
    auto = *words(), "trainer.compile=auto", "trainer.patience=1", "optimizer.lr=0"
    short, long = train(*auto, "trainer.epochs=1"), train(*auto, "trainer.max_steps=1000000")
    assert (short.summary["compiled"], long.summary["compiled"]) == (False, "step")
    assert train(*auto, "trainer.max_steps=1000000", "trainer.max_time=5").summary["compiled"] is False
    assert Run(exptrain.resume(short.dir, "trainer.epochs=200000", quiet=True)["dir"]).summary["compiled"] is False


class Thin(nn.Module):
    def __init__(self):
        super().__init__()
        self.spread, self.last = nn.Linear(6, 48), nn.Linear(20, 3)
        self.first, self.second = nn.Conv2d(2, 7, 3, padding=1), nn.Conv2d(7, 5, (1, 2))

    def forward(self, x):
        pooled = functional.max_pool2d(self.first(self.spread(x).view(-1, 2, 4, 6)).relu(), 2)
        return self.last(self.second(pooled).view(-1, 20))


@pytest.mark.thorough
def test_thin_convolutions_give_the_plain_loops_weights():
    run = train(*words("Thin", workers=1))
    assert run.summary["compiled"] == "step", notes_of(run)
    assert_close(run.weights(), plain.fit(plain.fresh(Thin), mine.Points(SAMPLES), batches=BATCHES))

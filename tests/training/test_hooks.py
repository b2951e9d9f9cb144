"""Hooks, the weight average, and runs that are counted in steps or time."""

import copy
import json
from pathlib import Path

import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image
from torch import nn, optim
from torch.nn.utils import prune

import exptrain
from tests import mine, plain
from tests.harness import STRATEGIES, assert_close, killed_and_resumed, own, refusal, train, under

HERE = __name__
on_1_and_3 = under("single", "ddp_cpu")


class Thawing(mine.Net):
    def __init__(self):
        super().__init__()
        self.first.requires_grad_(False)
        self.temperature = 1.0

    def forward(self, x):
        return super().forward(x) / self.temperature


def thaw(run):
    run.model.temperature = 1 + run.epoch / 4
    if run.epoch == 2:
        run.model.first.requires_grad_(True)


def thaw_into_a_group(run):
    thaw(run)
    if run.epoch == 2:
        run.optimizer.add_param_group({"params": list(run.model.first.parameters()), "lr": 0.005})
        run.optimizer.param_groups[0]["lr"] /= 2


@under("single", "ddp_cpu", "gloo")
@pytest.mark.parametrize("hook", [thaw, thaw_into_a_group])
def test_layers_that_are_unfrozen_before_an_epoch(strategy, hook):
    words = *own(), *strategy, f"model._target_={HERE}.Thawing", f"hooks.before_epoch={HERE}.{hook.__name__}"
    model = plain.fresh(Thawing)
    optimizer = plain.sgd(model if hook is thaw else model.last)
    for epoch in (1, 2):
        hook(type("Run", (), {"model": model, "optimizer": optimizer, "epoch": epoch}))
        plain.fit(model, mine.Points(), optimizer, plain.in_order(epochs=1))
    run = train(*words)
    assert_close(run.weights(), model)
    assert_close(killed_and_resumed(*words).weights(), run.weights(), 0)
    assert "alone" not in str(run.summary["notes"])


class Curriculum(mine.Points):
    latest = None

    def __init__(self, **options):
        super().__init__(**options)
        self.scale, Curriculum.latest = 1.0, self

    def __getitem__(self, row):
        return self.x[row] * self.scale, self.y[row]


def harder_with_resting_statistics(run):
    Curriculum.latest.scale = float(run.epoch)
    run.model.norm.train(run.epoch == 1)


@on_1_and_3
def test_a_hook_changes_the_data_and_a_layers_mode_for_all_workers_and_through_validations(strategy):
    words = *own(), *strategy, "model.norm=true", f"data.train._target_={HERE}.Curriculum"
    words += f"hooks.before_epoch={HERE}.harder_with_resting_statistics", "trainer.validate_every_steps=3"
    model, data = plain.fresh(mine.Net, norm=True), mine.Points()
    plain.fit(model, data, optimizer := plain.sgd(model), plain.in_order(epochs=1))
    model.norm.eval()
    data.x *= 2
    plain.fit(model, data, optimizer, plain.in_order(epochs=1))
    assert_close(killed_and_resumed(*words).weights(), model)


def grow(run):
    if run.epoch == 2:
        run.model.dropout = nn.PReLU().double()
        run.optimizer.add_param_group({"params": run.model.dropout.parameters()})


@on_1_and_3
def test_a_layer_that_a_hook_adds_trains(strategy):
    model = plain.fresh(mine.Net)
    plain.fit(model, mine.Points(), optimizer := plain.sgd(model), plain.in_order(epochs=1))
    grow(type("Run", (), {"model": model, "optimizer": optimizer, "epoch": 2}))
    plain.fit(model, mine.Points(), optimizer, plain.in_order(epochs=1))
    assert_close(train(*own(), *strategy, f"hooks.before_epoch={HERE}.grow", "trainer.ema=0.5").weights(), model)


def prune_late(run):
    if run.epoch == 2:
        prune.l1_unstructured(run.model.first, "weight", 0.5)


@on_1_and_3
def test_a_layer_that_torch_prunes_before_an_epoch(strategy):
    words = *own(), *strategy, f"hooks.before_epoch={HERE}.prune_late", "optimizer=adam"
    model = plain.fresh(mine.Net)
    optimizer = optim.Adam(model.parameters())
    plain.fit(model, mine.Points(), optimizer, plain.in_order(epochs=1))
    prune.l1_unstructured(model.first, "weight", 0.5)
    plain.fit(model, mine.Points(), optimizer, plain.in_order(epochs=1))
    assert_close(killed_and_resumed(*words).weights(), model)
    assert_close(exptrain.load(train(*words, "trainer.best=last").dir).state_dict(), model)
    assert train(*words, "optimizer.lr=0", "trainer.patience=5").summary["status"] == "finished"


@under("single", "ddp_cpu", "gloo", "pool sync")
def test_the_weight_average_is_validated_and_saved_as_the_best(strategy):
    norm = "pool" not in strategy[0]
    words = *own(), *strategy, "trainer.ema=0.8", f"model.norm={norm}", "trainer.best=last"
    model = plain.fresh(mine.Net, norm=norm)
    average = copy.deepcopy(model)

    def update(_):
        for mean, weight in zip(average.parameters(), model.parameters(), strict=True):
            mean.data = 0.8 * mean.data + 0.2 * weight.data

    plain.fit(model, mine.Points(), after_step=update)
    average.load_state_dict(dict(model.named_buffers()), strict=False)
    run, val = train(*words), mine.Points(23, 1)
    assert_close(run.weights(), model)
    assert_close(run.weights("best.pt"), average)
    loss = nn.functional.cross_entropy(average.eval()(val.x), val.y)
    assert run.series("val/loss")[-1] == pytest.approx(loss.item(), abs=1e-9)
    assert_close(killed_and_resumed(*words).weights("best.pt"), run.weights("best.pt"), 0 if norm else 1e-9)


class Journal:
    def __init__(self, kind):
        self.kind, self.calls = kind, 0

    def __call__(self, run):
        self.calls += 1
        whole = [tensor for group in run.optimizer.param_groups for tensor in group["params"]]
        assert set(whole) == set(run.model.parameters())
        gradient = run.model.last.bias.grad
        mine.note("calls", kind=self.kind, calls=self.calls, step=run.step, epoch=run.epoch, metrics=run.metrics)
        assert (gradient is not None) == (self.kind == "after_step")
        torch.randn(3)

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


@on_1_and_3
def test_each_hook_is_called_once_keeps_its_state_and_changes_no_draw(strategy):
    kinds = "before_epoch", "after_step", "after_validation"
    words = *own(), *strategy, "model.dropout=0.2"
    run = killed_and_resumed(*words, *(f"hooks.{kind}={{_target_:{HERE}.Journal,kind:{kind}}}" for kind in kinds))
    calls = {kind: [note for note in mine.notes("calls") if note["kind"] == kind] for kind in kinds}
    assert [(note["calls"], note["step"], note["epoch"]) for note in calls["before_epoch"]] == [(1, 0, 1), (2, 7, 2)]
    assert [(note["calls"], note["step"]) for note in calls["after_step"]] == [
        (n, n) for n in (*range(1, 10), *range(9, 15))
    ]
    assert [note["metrics"]["val/loss"] for note in calls["after_validation"]] == run.series("val/loss")
    losses = [
        note["metrics"]["train/loss"] * len(rows)
        for note, rows in zip(calls["after_step"], plain.in_order(epochs=1), strict=False)
    ]
    assert sum(losses) / 101 == pytest.approx(run.series("train/loss")[0])
    assert_close(run.weights(), train(*words).weights())


def keep_things(run):
    figure = Figure()
    figure.subplots().plot([0, 1])
    run.log("mine/twice", torch.tensor(2.0 * run.step))
    for name, thing in {"one": torch.ones(1, 4, 4), "grid": torch.randn(4, 3, 5, 5), "plot": figure}.items():
        run.save(name, thing)
    run.save("../text", "=é")
    run.save("dict", {"values": torch.arange(2)})


@under("ddp_cpu", "fedavg", "hogwild")
def test_a_hook_logs_and_saves_without_a_validation_part(strategy):
    run = train(*own(), *strategy, "data.val=null", "split.val=0", f"hooks.after_validation={HERE}.keep_things")
    steps = [run.summary["steps_per_epoch"] * epoch for epoch in (1, 2)]
    assert run.series("mine/twice") == [2.0 * step for step in steps]
    files = {path.name.rpartition("-")[0]: path for path in (run.dir / "artifacts").glob(f"*-{steps[1]:09}.*")}
    assert len(list((run.dir / "artifacts").iterdir())) == 10
    assert Image.open(files["one"]).getextrema() == ((255, 255),) * 3
    assert (Image.open(files["grid"]).size, Image.open(files["plot"]).format) == ((16, 16), "PNG")
    assert (files["_text"].read_text(), json.loads(files["dict"].read_text())) == ("=é", {"values": [0, 1]})


@on_1_and_3
def test_functions_from_python_and_a_hook_that_stops_the_run(strategy):
    def step(model, batch, step, epoch, index):
        mine.note("seen", training=model.training, position=[step, epoch, index])
        return nn.functional.cross_entropy(model(batch["x"]), batch["y"])

    def collate(samples):
        return dict(zip("xy", torch.utils.data.default_collate(samples), strict=True))

    functions = {
        "step": step,
        "collate_fn": collate,
        "hooks": {"after_step": [lambda run: run.step == 9 and run.stop()]},
    }
    run = train(
        *own(), *strategy, "split.test=null", "data.test._target_=tests.mine.Points", "data.test.count=5", **functions
    )
    assert_close(run.weights(), plain.fit(plain.fresh(mine.Net), mine.Points(), batches=plain.in_order()[:9]))
    assert (run.summary["status"], run.summary["stopped_by"], len(run.series("val/loss"))) == ("finished", "hook", 2)
    seen = {(note["training"], *note["position"]) for note in mine.notes("seen")}
    assert {(True, n, n // 7 + 1, n % 7) for n in range(9)} | {(False, 7, 1, 1), (False, 9, 2, 0)} <= seen
    assert run.summary["test"]

    with pytest.raises(exptrain.ConfigError, match="Pass it again"):
        exptrain.resume(run.dir, "trainer.epochs=3", step=step, quiet=True)
    assert exptrain.resume(run.dir, "trainer.epochs=3", **functions, quiet=True)["steps"] == 21


@under("single", "ddp_cpu", "loaders", "pool sync")
def test_a_run_that_is_counted_in_steps(strategy):
    words = *own(), *strategy, "trainer.epochs=1", "trainer.validate_every_steps=4", "split.test=null"
    words += "data.test._target_=tests.mine.Points", "data.test.count=5"
    run = train(*words, "trainer.max_steps=17", "scheduler=cosine", "trainer.keep=2")
    model, val, losses = plain.fresh(mine.Net), mine.Points(23, 1), {}
    schedule = optim.lr_scheduler.CosineAnnealingLR(optimizer := plain.sgd(model), 17)

    def after_step(step):
        schedule.step()
        if step in (4, 8, 12, 16, 17):
            losses[step] = nn.functional.cross_entropy(model(val.x), val.y).item(), copy.deepcopy(model)

    plain.fit(model, mine.Points(), optimizer, plain.in_order(epochs=3)[:17], after_step=after_step)
    assert_close(run.weights(), model)
    assert {row["step"]: row["val/loss"] for row in run.rows if "val/loss" in row} == pytest.approx(
        {step: loss for step, (loss, _) in losses.items()}, abs=1e-9
    )
    best = sorted(losses, key=lambda step: losses[step][0])[:2]
    assert (run.summary["best"]["step"], len(list((run.dir / "weights").iterdir()))) == (best[0], 2)
    for step in best:
        assert_close(run.weights(f"weights/step-{step:09}.pt"), losses[step][1])

    words += "scheduler=plateau", "scheduler.patience=0", "scheduler.threshold=0.2"
    longer = train(*words, "trainer.max_steps=5")
    exptrain.resume(longer.dir, "trainer.max_steps=14", quiet=True)
    assert_close(longer.weights(), train(*words, "trainer.max_steps=14").weights())


@under("single", "ddp_cpu", "local_sgd")
def test_a_run_that_is_out_of_time_finishes_and_resumes_to_the_unbroken_bits(strategy):
    words = *own(), *strategy, "scheduler=plateau", "scheduler.patience=0", "scheduler.threshold=0.2"
    words += "trainer.epochs=4", "trainer.patience=3"
    run, unbroken = train(*words, "trainer.max_time=0.001s"), train(*words)
    assert (run.summary["status"], run.summary["stopped_by"]) == ("finished", "max_time")
    assert run.summary["steps"] == run.summary["best"]["step"] < 4
    assert exptrain.resume(run.dir, quiet=True)["stopped_by"] == "max_time"
    exptrain.resume(run.dir, "trainer.max_time=1h", quiet=True)
    assert_close(run.weights(), unbroken.weights(), 0)
    assert_close(run.weights("best.pt"), unbroken.weights("best.pt"), 0)
    assert run.summary["stopped_by"] is None


@pytest.mark.parametrize(
    ("words", "told"),
    [
        (["trainer.max_time=soon"], "such as 45s"),
        (["trainer.keep=some"], "or all"),
        (["hooks.after_stp=x"], "hooks.after_step"),
        (["hooks.after_step=tests.mine.Points"], "needs a function"),
        ([*STRATEGIES["hogwild"], "trainer.max_steps=3"], "cannot train with trainer.max_steps"),
        ([*STRATEGIES["local_sgd"], "trainer.ema=0.9"], "cannot train with trainer.ema"),
        ([*STRATEGIES["fedavg"], f"hooks.before_epoch={HERE}.thaw"], "cannot train with hooks.before_epoch"),
    ],
)
def test_a_mistake_is_named(words, told):
    assert told in refusal(*own(), *words)
    assert not list(Path().rglob("summary.json"))

import math
from pathlib import Path

import pytest
import torch
from torch.optim import lr_scheduler

import exptrain
from tests import mine, plain
from tests.harness import Command, Run, assert_close, own, refusal, train, under

HERE, TORCH = "tests.training.test_schedule", "torch.optim.lr_scheduler"
EACH_STEP = "trainer.log_every_steps=1"
WORKERS = pytest.mark.parametrize("workers", [1, 3])


def at_rates(rates, epochs=2):
    """The plain loop, with a rate for each step. An epoch has 7."""
    model = plain.fresh(mine.Net)
    optimizer = plain.sgd(model, lr=rates[0])

    def set_rate(step):
        optimizer.param_groups[0]["lr"] = rates[min(step, len(rates) - 1)]

    return plain.fit(model, mine.Points(), optimizer, plain.in_order(epochs=epochs), after_step=set_rate)


def rising(steps):
    return [0.02 * step / steps for step in range(1, steps + 1)]


def cosine(steps):
    return [0.01 * (1 + math.cos(math.pi * step / steps)) for step in range(steps)]


def rates_of(make):
    optimizer = plain.sgd(mine.Net())
    scheduler, rates = make(optimizer), []
    for _ in range(14):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return rates


@WORKERS
def test_warm_up_into_cosine_equals_the_plain_loop_also_after_a_kill(workers):
    words = [*own("TroubledNet"), "model.how=die", "trainer.checkpoint_every_steps=2", "trainer.epochs=3"]
    words += ["scheduler=cosine", "scheduler.warmup=9", "strategy=ddp_cpu", f"strategy.workers={workers}"]
    unbroken = train(*words, "model.visit=0")
    assert_close(unbroken.weights(), at_rates(rising(9) + cosine(12), epochs=3))
    for visit in (1, 2):  # Within the warm-up, and just after it.
        Path("visits.jsonl").unlink(missing_ok=True)
        with pytest.raises(exptrain.TrainingError, match="SIGKILL"):
            train(*words, f"model.visit={visit}", f"hydra.run.dir=run{visit}")
        assert_close(Run(exptrain.resume(f"run{visit}", quiet=True)["dir"]).weights(), unbroken.weights(), 0)


@WORKERS
@pytest.mark.parametrize(
    ("words", "rates"),
    [
        ("scheduler.warmup=4", rising(4) + [0.02] * 10),
        ("scheduler=linear", [0.02 * (1 - step / 14) for step in range(14)]),
        ("scheduler=linear scheduler.warmup=0.3", rising(4) + [0.02 * (1 - step / 10) for step in range(10)]),
        ("scheduler=step scheduler.step_size=1 scheduler.warmup=3", rising(3) + [0.02] * 4 + [0.002] * 7),
        ("scheduler=step scheduler.step_size=1 scheduler.warmup=9", rising(9) + [0.02] * 5),
    ],
    ids=["none", "linear", "fraction", "epochs", "over an epoch"],
)
def test_rates_and_weights_are_those_of_the_plain_loop(words, rates, workers):
    run = train(*own(), *words.split(), EACH_STEP, "strategy=ddp_cpu", f"strategy.workers={workers}")
    assert run.series("lr") == pytest.approx(rates)
    assert_close(run.weights(), at_rates(rates))


@under(always=True)
def test_every_strategy_warms_up(strategy):
    run = train(*own(), *strategy, "scheduler=linear", "scheduler.warmup=0.7", "trainer.epochs=3", EACH_STEP)
    steps = run.summary["steps"]
    warmup = round(0.7 * steps)
    rates = rising(warmup) + [0.02 * (1 - step / (steps - warmup)) for step in range(steps - warmup)]
    logged = {row["step"]: row["lr"] for row in run.rows if "lr" in row}
    assert min(logged) < warmup < max(logged)
    assert logged == pytest.approx({step: rates[step - 1] for step in logged})


def test_a_plateau_counts_only_validations_after_the_warm_up_also_when_resumed():
    words = [*own(), "scheduler=plateau", "scheduler.patience=0", "scheduler.threshold=0.99", "scheduler.warmup=16"]
    unbroken = train(*words, "trainer.epochs=5", EACH_STEP)
    assert unbroken.series("lr") == pytest.approx(rising(16) + [0.02] * 12 + [0.002] * 7)
    train(*words, "hydra.run.dir=run")
    for epochs in (4, 5):
        exptrain.resume("run", f"trainer.epochs={epochs}", quiet=True)
    assert_close(Run("run").weights(), unbroken.weights(), 0)


def test_each_parameter_group_warms_up_to_its_own_rate():
    run = train(*own(), "optimizer.param_groups={head:{params:last,lr:0.2}}", "scheduler.warmup=4", EACH_STEP)
    assert run.series("lr") == pytest.approx(rising(4) + [0.02] * 10)
    assert run.series("lr/head") == pytest.approx([10 * rate for rate in run.series("lr")])


def test_a_run_that_ends_within_its_warm_up_says_so():
    command = Command(*own(), "scheduler=cosine", "scheduler.warmup=2e3")
    assert command.wait() == 0
    assert "14 steps end within the 2,000" in command.output


def test_nested_schedulers_equal_torchs():
    def nested(optimizer):
        first = lr_scheduler.LinearLR(optimizer, 0.1, total_iters=4)
        both = [lr_scheduler.CosineAnnealingLR(optimizer, 10), lr_scheduler.ExponentialLR(optimizer, 0.9)]
        return lr_scheduler.ChainedScheduler([lr_scheduler.SequentialLR(optimizer, [first, both[0]], [4]), both[1]])

    members = f"{{_target_:{TORCH}.LinearLR,start_factor:0.1,total_iters:4}},{{_target_:{TORCH}.CosineAnnealingLR}}"
    sequence = f"{{_target_:{TORCH}.SequentialLR,milestones:[4],schedulers:[{members}]}}"
    words = [f"scheduler._target_={TORCH}.ChainedScheduler", "scheduler.interval=step"]
    words += [f"scheduler.schedulers=[{sequence},{{_target_:{TORCH}.ExponentialLR,gamma:0.9}}]"]
    run = train(*own(), *words, "strategy=ddp_cpu", "strategy.workers=3")
    assert_close(run.weights(), at_rates(rates_of(nested)))


def decay(step, total_steps, power=1):
    return (1 - step / total_steps) ** power


def make_decay(power):
    return lambda step: decay(step, 14, power)


@pytest.mark.parametrize(
    ("value", "power"),
    [
        (f"{HERE}.decay", 1),
        (f"[{HERE}.decay]", 1),
        (f"{{_target_:{HERE}.decay,power:2}}", 2),
        (f"{{_target_:{HERE}.decay,_partial_:true,total_steps:14,power:2}}", 2),
        (f"{{_target_:{HERE}.make_decay,power:3}}", 3),
    ],
)
def test_lr_lambda_can_be_named(value, power):
    words = f"scheduler._target_={TORCH}.LambdaLR", "scheduler.interval=step", f"scheduler.lr_lambda={value}"
    expected = rates_of(lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, make_decay(power)))
    assert train(*own(), *words, EACH_STEP).series("lr") == pytest.approx(expected)


SEQUENCE = f"scheduler._target_={TORCH}.SequentialLR scheduler.schedulers="


@pytest.mark.parametrize(
    ("words", "named"),
    [
        *((f"scheduler.warmup={value}", "whole number of steps, or a fraction") for value in (-1, 1.5, "true", "5%")),
        (f"{SEQUENCE}cosine", "scheduler.schedulers should be a list"),
        (f"{SEQUENCE}[{{_target_:{TORCH}.ConstantLR}}] scheduler.milestones=[3]", "scheduler.milestones=[3]"),
        (f"{SEQUENCE}[{{_target_:{TORCH}.StepLR,gama:1}}]", "scheduler.schedulers.0.gama"),
        (f"{SEQUENCE}[{{_target_:{TORCH}.OneCycleLR,max_lr:1,total_steps:1}}]", "schedulers.0.total_steps=1"),
        (f"scheduler._target_={TORCH}.LambdaLR scheduler.lr_lambda=0.5", "should name a function"),
    ],
)
def test_mistakes_are_named(words, named):
    assert named in refusal(*own(), *words.split(), *["scheduler.milestones=[]"] * words.endswith("}]"))

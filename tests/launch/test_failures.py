"""A failure ends the run promptly, with the cause last and nothing left behind."""

import os
import re
import signal
import time
from pathlib import Path

import pytest

from tests import mine
from tests.harness import Command, Run, own, under, wait_until

RUN = "hydra.run.dir=run"


def assert_failed(command, cause, within=5):
    assert command.wait() == 1, command.output
    assert time.time() - float(Path("trouble.at").read_text()) < within
    assert re.search(cause, command.output.splitlines()[-1]), command.output
    summary = Run("run").summary
    assert summary["status"] == "failed"
    assert re.search(cause, summary["error"])
    assert not command.living()


@under()
@pytest.mark.parametrize(
    ("how", "cause"),
    [
        ("raise", r"rank \d: ValueError: my own mistake \(at .*mine.py:\d+, in trouble\)"),
        ("die", r"rank \d was killed by SIGKILL"),
        ("spoil", r"rank \d: the loss is NaN at step \d+"),
    ],
    ids=["exception", "killed", "NaN"],
)
def test_a_rank_goes_wrong(strategy, how, cause):
    assert_failed(Command(*own("TroubledNet"), *strategy, RUN, f"model.how={how}", "model.visit=2"), cause)
    assert all(tensor.isfinite().all() for tensor in Run("run").weights("best.pt").values())


@under()
@pytest.mark.parametrize(
    ("how", "cause"),
    [("raise", r"rank \d: ValueError: my own mistake, reading row 50"), ("exit", r"rank \d exited with status 0")],
    ids=["exception", "exit"],
)
def test_the_data_set_goes_wrong(strategy, how, cause):
    assert_failed(Command(*own(data="Troubled"), *strategy, RUN, f"data.train.how={how}"), cause)


@under()
def test_a_rank_that_hangs_is_named_with_its_line(strategy):
    command = Command(*own(data="Troubled"), *strategy, RUN, "data.train.how=hang", "trainer.timeout=3")
    assert_failed(command, r"rank \d made no progress for 3 s.*mine.py:\d+, in trouble", within=10)


def started(strategy, *words):
    command = Command(
        *own(), *strategy, RUN, "trainer.epochs=100000", "model.journal=seen", "model.pause=0.002", *words
    )
    wait_until(lambda: Run("run").summary["steps"])
    return command


@under("ddp_cpu", "gloo")
def test_a_suspended_rank_is_named(strategy):
    command = started(strategy, "trainer.timeout=3")
    os.kill(next(note["pid"] for note in mine.notes("seen") if note["stage"] == "train"), signal.SIGSTOP)
    assert command.wait(30) == 1
    assert "made no progress" in Run("run").summary["error"]
    assert not command.living()


@under()
@pytest.mark.parametrize(
    ("number", "send"), [(signal.SIGINT, os.killpg), (signal.SIGTERM, os.kill)], ids=["INT", "TERM"]
)
def test_a_signal_stops_the_run_at_a_checkpoint(strategy, number, send):
    command = started(strategy)
    send(command.pid, number)
    assert command.wait(20) == 128 + number
    summary = Run("run").summary
    assert summary["status"] == "interrupted"
    assert Path(f"run/checkpoints/step-{summary['steps']:012}.pt").exists()
    assert not command.living()


def test_a_second_ctrl_c_ends_a_run_that_cannot_stop():
    command = Command(*own(data="Troubled"), RUN, "data.train.how=hang")
    wait_until(Path("trouble.at").exists)
    os.killpg(command.pid, signal.SIGINT)
    wait_until(lambda: "Another Ctrl-C" in command.output)
    time.sleep(0.2)
    os.killpg(command.pid, signal.SIGINT)
    assert command.wait(10) == 130
    assert not command.living()


@under()
def test_workers_end_when_the_runner_is_killed(strategy):
    command = started(strategy)
    os.kill(command.pid, signal.SIGKILL)
    command.wait()
    assert wait_until(lambda: not command.living(), 5)

"""Ways to run exptrain and to look at what it left."""

import contextlib
import json
import multiprocessing
import os
import signal
import sys
import time
import zlib
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch

import exptrain
from exptrain import cli
from exptrain.data.mnist import DEBIAN_FASHION_MNIST
from exptrain.loop import Loop
from exptrain.system.process import redirect_output

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"

needs_fashion_mnist = pytest.mark.skipif(
    not DEBIAN_FASHION_MNIST.is_dir(), reason="Debian's dataset-fashion-mnist is not installed"
)

STRATEGIES = {
    "single": ["strategy=single", "strategy.workers=1"],
    "ddp_cpu": ["strategy=ddp_cpu", "strategy.workers=3"],
    "gloo": ["strategy=ddp_cpu", "strategy.workers=2", "strategy.transport=gloo"],
    "hogwild": ["strategy=hogwild", "strategy.workers=2"],
    "pool": ["strategy=pool", "strategy.workers=2"],
    "pool sync": ["strategy=pool", "strategy.workers=3", "strategy.update=sync"],
    "fedavg": ["strategy=fedavg", "strategy.workers=2", "strategy.clients=3"],
    "local_sgd": ["strategy=local_sgd", "strategy.workers=2", "strategy.local_steps=3"],
    "diloco": ["strategy=diloco", "strategy.workers=3", "strategy.local_steps=2"],
    "prefetch": ["strategy=prefetch", "strategy.workers=1"],
    "loaders": ["strategy=ddp_cpu", "strategy.workers=2", "loader.workers=2", "loader.depth=3"],
}


def under(*names, but=(), always=False):
    """Runs a test with `strategy` set to the overrides of each of these, or of all.

    Of all, unless `always`, a quick test run takes `ddp_cpu` and a third of the others: each test another third.
    """

    def parametrized(test):
        chosen = [name for name in names or STRATEGIES if name not in but]
        turn = zlib.crc32(test.__name__.encode()) % 3
        quick = {"ddp_cpu", *(chosen if names or always else chosen[turn::3])}
        cases = [pytest.param(STRATEGIES[n], id=n, marks=() if n in quick else pytest.mark.thorough) for n in chosen]
        return pytest.mark.parametrize("strategy", cases)(test)

    return parametrized


def own(model="Net", data="Points"):
    """101 training and 23 validation samples of the user's own, in fp64 and in the data's order."""
    return [
        *("model=custom", f"model._target_=tests.mine.{model}"),
        *("data=custom", f"data.train._target_=tests.mine.{data}"),
        *("data.val._target_=tests.mine.Points", "data.val.count=23", "data.val.seed=1", "split.test=0"),
        *("trainer.precision=fp64", "trainer.shuffle=false", "trainer.epochs=2", "trainer.batch_size=16"),
        "tracking.enabled=false",
    ]


class Run:
    def __init__(self, folder):
        self.dir = Path(folder)

    @property
    def summary(self):
        return json.loads((self.dir / "summary.json").read_text())

    @property
    def rows(self):
        return [json.loads(line) for line in (self.dir / "metrics.jsonl").read_text().splitlines()]

    def series(self, name):
        return [row[name] for row in self.rows if name in row]

    def weights(self, name="last.pt"):
        return torch.load(self.dir / name, weights_only=True)


def without_pictures():
    """They take longer than most of these runs. `Command` draws them."""
    return mock.patch.multiple("exptrain.run.runner", draw_curves=mock.DEFAULT, draw_predictions=mock.DEFAULT)


def train(*overrides, **objects):
    with without_pictures():
        return Run(exptrain.train("tracking.enabled=false", *overrides, quiet=True, **objects)["dir"])


def train_aloud(*overrides):
    with without_pictures():
        return Run(exptrain.train("tracking.enabled=false", *overrides)["dir"])


def killed_and_resumed(*overrides, at_step=9):
    """A run whose first worker is killed once, a step after a checkpoint in the middle of an epoch."""
    real = Loop.train

    def train_until_killed(loop, *arguments):
        log = loop.log.losses_if_due

        def log_or_die(**options):
            if loop.progress.step == at_step and loop.worker.leads:
                os.kill(os.getpid(), signal.SIGKILL)
            log(**options)

        loop.log.losses_if_due = log_or_die
        return real(loop, *arguments)

    folder = f"killed-{time.monotonic_ns()}"
    with mock.patch.object(Loop, "train", train_until_killed), pytest.raises(exptrain.TrainingError, match="SIGKILL"):
        train(*overrides, f"trainer.checkpoint_every_steps={at_step - 1}", f"hydra.run.dir={folder}")
    assert Run(folder).summary["steps"] == at_step - 1
    with without_pictures():
        return Run(exptrain.resume(folder, quiet=True)["dir"])


def refusal(*overrides, **objects):
    with pytest.raises(exptrain.ConfigError) as caught:
        train(*overrides, **objects)
    return str(caught.value)


def assert_close(ours, theirs, tolerance=1e-9):
    theirs = theirs.state_dict() if isinstance(theirs, torch.nn.Module) else theirs
    torch.testing.assert_close(dict(ours), dict(theirs), rtol=0, atol=tolerance)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(FileNotFoundError):
            if result := condition():
                return result
        time.sleep(0.02)
    raise TimeoutError(f"Waited {seconds} s in vain")


class Command:
    """The command line in a process group of its own. It is forked, which saves importing torch again."""

    def __init__(self, *words, before=None):
        self.log = Path(f"command-{time.monotonic_ns()}.log").absolute()
        self.process = multiprocessing.get_context("fork").Process(target=self._main, args=(words, before))
        self.process.start()
        self.pid = self.process.pid

    def _main(self, words, before):
        os.setsid()
        redirect_output(self.log)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if before:
            before()
        sys.exit(cli.main([str(word) for word in words]))

    def wait(self, seconds=120):
        try:
            wait_until(lambda: self.process.exitcode is not None, seconds)
        except TimeoutError:
            os.killpg(self.pid, signal.SIGKILL)
            raise
        return self.process.exitcode

    @property
    def output(self):
        return self.log.read_text()

    def living(self):
        """The processes of this command that are still there."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, ProcessLookupError):
                if os.getsid(process.pid) == self.pid and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

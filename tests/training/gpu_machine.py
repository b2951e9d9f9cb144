"""What people do on a machine that has a GPU, be it real or a mock. The cases need a fresh interpreter:

python -m tests.training.gpu_machine CASE…         # one after the other
python -m tests.training.gpu_machine apart CASE…   # each in a process and a folder of its own
"""

import copy
import multiprocessing
import os
import random
import signal
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import exptrain.run.start  # Rich draws a random number as it is imported.
from exptrain import cli
from exptrain.training.device import gpus_hidden
from exptrain.training.torch_internals import load_dynamo
from tests import mine, plain
from tests.harness import Run, assert_close, own, train

ADAM = ["optimizer=adam", "optimizer.lr=0.01"]
GIVEN = [word for word in own() if not word.startswith(("model", "data"))] + ["split.val=0"]
TWO = ["strategy=ddp_cpu", "strategy.workers=2"]
# It asks for a GPU when it is imported, as many modules do, and notes each pass in which CUDA has been started.
ASKING = """
import torch
from tests import mine

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

class Net(mine.Net):
    def forward(self, x):
        mine.note({journal!r}, started=torch.cuda.is_initialized(), available=torch.cuda.is_available(), on=DEVICE)
        return super().forward(x)
"""


class Sequences(mine.Points):
    """Three steps of two features."""

    def __getitem__(self, row):
        return self.x[row].view(3, 2), self.y[row]


def asking():
    Path("asking.py").write_text(ASKING.format(journal=str(Path("passes").absolute())))
    return [*own(), *ADAM, "model._target_=asking.Net"]


def assert_no_pass_saw_a_gpu():
    assert {(one["started"], one["available"], one["on"]) for one in mine.notes("passes")} == {(False, False, "cpu")}


def adams_weights():
    model = plain.fresh(mine.Net)
    return plain.fit(model, mine.Points(), torch.optim.Adam(model.parameters(), 0.01))


def assert_trained_by_adam(*folders):
    """It calls `backward()` and starts CUDA, so it comes last. The mock's log is put aside before."""
    Path("gpu.log").touch()
    Path("gpu.log").rename("until-the-reference.log")
    expected = adams_weights()
    for folder in folders:
        assert_close(Run(folder).weights(), expected)


def trained_here(run):
    return any("trains in this process" in note and "For several workers" in note for note in run.summary["notes"])


def state_of_caller():
    return os.environ | {
        "generators": (torch.get_rng_state().tolist(), str(np.random.get_state()), random.getstate()),
        "handlers": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "torch": (torch.get_num_threads(), torch.backends.cudnn.deterministic, torch.distributed.is_initialized()),
        "cores": os.sched_getaffinity(0),
        "paths": (Path.cwd(), *sys.path),
        "children": psutil.Process().children(),
    }


def assert_left_as(before):
    now = state_of_caller()
    changed = [name for name in now | before if now.get(name) != before.get(name)]
    assert not changed, changed


def commands():
    runs = {"one": [], "two": [*TWO, "trainer.device=auto"]}
    for folder, words in runs.items():
        assert cli.main([*asking(), *words, "split.test=0", f"hydra.run.dir={folder}"]) == 0
    np.save("inputs.npy", mine.Points(5).x.numpy())
    assert cli.main(["predict", "two", "inputs.npy", "-o", "predictions.csv"]) == 0
    assert cli.main(["evaluate", "two", "data.test._target_=tests.mine.Points"]) == 0
    assert_no_pass_saw_a_gpu()
    assert_trained_by_adam(*runs)
    assert torch.cuda.is_available()


def check_and_sweep():
    assert cli.main(["check", *asking(), *TWO]) == 0
    assert cli.main(["-m", *asking(), "strategy=single,auto", "hydra.sweep.dir=sweep"]) == 0
    assert_no_pass_saw_a_gpu()
    assert_trained_by_adam("sweep/0", "sweep/1")


def compiled():
    torch.cuda.is_available()
    run = train(*own("Matrices"), *ADAM, *TWO, "trainer.compile=true", "data.train.count=32", "trainer.epochs=1")
    assert run.summary["compiled"] == "step", run.summary["notes"]
    assert not torch.cuda.is_initialized()


def after_cuda():
    """The workers are still forked."""
    torch.cuda.init()
    assert torch.cuda.is_available() and torch.cuda.device_count()
    run = train(*asking(), *TWO)
    assert (run.summary["workers"], trained_here(run)) == (2, False)
    assert_no_pass_saw_a_gpu()
    assert_trained_by_adam(run.dir)


def after_backward():
    net, calls = plain.fresh(mine.Net, norm=True), []
    net(mine.Points().x).sum().backward()
    untouched, gradient, before = copy.deepcopy(net), net.first.weight.grad, state_of_caller()

    def shrink(_):
        calls.append(1)
        with torch.no_grad():
            net.last.weight.mul_(0.99)  # A closure must reach the model that trains, as it does in a fork.

    objects = {"model": net, "data": mine.Points(), "hooks": {"after_step": shrink}}
    run = train(*GIVEN, *ADAM, *TWO, "loader.workers=1", "trainer.epochs=1", **objects)
    exptrain.resume(run.dir, "trainer.epochs=2", quiet=True, **objects)
    assert (run.summary["workers"], trained_here(run)) == (1, True)
    assert_close(net.state_dict(), untouched, 0)
    assert (net.first.weight.grad is gradient, calls) == (True, [])
    assert_left_as(before)
    assert not torch.cuda.is_initialized()

    plain.fit(net, mine.Points(), torch.optim.Adam(net.parameters(), 0.01), after_step=shrink)
    assert_close(run.weights(), net)
    assert torch.cuda.is_available()


class Noisy(mine.Net):
    def __init__(self):
        super().__init__()
        self.noise, self.is_hooked = torch.Generator().manual_seed(3), False

    def forward(self, x):
        if not self.is_hooked and torch.is_grad_enabled():
            self.last.weight.register_hook(lambda gradient: gradient / 2)
            self.is_hooked = True
        return super().forward(x + torch.randn(x.shape, generator=self.noise))


def own_state_after_backward():
    """The trial steps leave no trace in the model."""
    expected, net = plain.fit(plain.fresh(Noisy), mine.Points()), plain.fresh(Noisy)
    run = train(*GIVEN, "split.test=0", model=net, data=mine.Points())
    assert trained_here(run)
    assert_close(run.weights(), expected)
    assert_close(plain.fit(net, mine.Points()).state_dict(), expected, 0)


def strategies_after_backward():
    """Each gives what its forked workers gave."""
    strategies = ["prefetch", "ddp_gpu", "local_sgd", "fedavg", "pool"]
    words = [[*own(), f"strategy={name}", "strategy.workers=2", "trainer.device=cpu"] for name in strategies]
    words[-1].append("strategy.update=sync")
    forked = [train(*one) for one in words]
    expected = plain.fit(plain.fresh(mine.Net), mine.Points())
    before = state_of_caller()
    for one, theirs in zip(words, forked, strict=True):
        run = train(*one)
        assert (trained_here(run), trained_here(theirs)) == (True, False)
        assert_close(run.weights(), theirs.weights())
    assert_close(train(*own(), "strategy=auto", "trainer.compile=true").weights(), expected)
    assert trained_here(train(*own(), "strategy=hogwild"))
    assert trained_here(train("model=cnn", "trainer.precision=auto", "trainer.epochs=1"))
    assert_left_as(before)


def trouble_after_backward():
    (net := plain.fresh(mine.Net))(mine.Points().x).sum().backward()
    untouched, too_narrow, before = copy.deepcopy(net), torch.nn.Linear(2, 3), state_of_caller()
    with pytest.raises(exptrain.ConfigError, match="mat1 and mat2") as refusal:
        train(*GIVEN, model=too_narrow, data=mine.Points())
    assert "Traceback" in refusal.value.details
    with pytest.raises(exptrain.TrainingError, match=r"my own mistake.*mine\.py"):
        train(*GIVEN, "trainer.check_data=false", model=net, data=mine.Troubled("raise"))

    def press_ctrl_c(run):
        if run.step == 3:
            os.kill(os.getpid(), signal.SIGINT)

    def press_it_until_it_stops(run):
        while True:
            os.kill(os.getpid(), signal.SIGINT)

    for hook in (press_it_until_it_stops, press_ctrl_c):
        objects = {"model": net, "data": mine.Points(), "hooks": {"after_step": hook}}
        with pytest.raises(exptrain.Interrupted):
            train(*GIVEN, f"hydra.run.dir={hook.__name__}", **objects)
    assert Run("press_ctrl_c").summary["steps"] == 3
    exptrain.resume("press_ctrl_c", quiet=True, **objects)
    assert_close(net.state_dict(), untouched, 0)
    assert_left_as(before)
    assert_close(Run("press_ctrl_c").weights(), plain.fit(net, mine.Points()))


def gpu_after_cuda():
    """Only a real GPU can run it."""
    torch.ones(1, device="cuda")
    net = plain.fresh(mine.Net)
    untouched, generator, before = copy.deepcopy(net), torch.cuda.get_rng_state(), state_of_caller()
    runs = {
        name: train(*GIVEN, *ADAM, f"strategy={name}", "trainer.device=cuda", model=net, data=mine.Points())
        for name in ("single", "prefetch", "ddp_gpu")
    }
    assert_left_as(before)
    assert torch.equal(torch.cuda.get_rng_state(), generator)
    assert_close(net.state_dict(), untouched, 0)
    for run in runs.values():
        assert (run.summary["device"], trained_here(run)) == ("cuda", True)
        assert_close(run.weights(), adams_weights(), 1e-7)


def gpu_after_backward():
    torch.ones(1, device="cuda", requires_grad=True).sum().backward()
    gpu_after_cuda()


def cpu_after_backward_on_gpu():
    torch.ones(1, device="cuda", requires_grad=True).sum().backward()
    generator = torch.cuda.get_rng_state()
    run = train(*own(), *ADAM, *TWO)
    assert trained_here(run)
    assert torch.equal(torch.cuda.get_rng_state(), generator)
    assert_trained_by_adam(run.dir)


def use_the_gpu():
    weight = torch.full((3,), 2.0, device="cuda", requires_grad=True)
    weight.square().sum().backward()
    assert weight.grad.tolist() == [4, 4, 4]


def apart(cases):
    def in_own_folder(case):
        Path(case).mkdir()
        os.chdir(case)
        os.environ["FAKE_GPU_LOG"] = str(Path("gpu.log").absolute())
        globals()[case]()

    for case in cases:
        process = multiprocessing.get_context("fork").Process(target=in_own_folder, args=(case,))
        process.start()
        process.join()
        assert process.exitcode == 0, case


if __name__ == "__main__":
    with gpus_hidden():
        load_dynamo()  # Or each run would import it anew.
    if sys.argv[1] == "apart":
        apart(sys.argv[2:])
    else:
        for case in sys.argv[1:]:
            globals()[case]()

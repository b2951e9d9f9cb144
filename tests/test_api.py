"""The Python interface, in fresh interpreters."""

import os
import subprocess
import sys
from pathlib import Path

from jupyter_client import KernelManager

from tests.harness import ROOT

# It has no `__main__` guard, defines its classes in place, and has done threaded work.
PROGRAM = """
import copy, os, signal, threading
import torch
import exptrain

torch.set_num_threads(2)
(torch.randn(600, 600, requires_grad=True) @ torch.randn(600, 600)).sum().backward()
threading.Thread(target=threading.Event().wait, daemon=True).start()
signal.signal(signal.SIGTERM, lambda *_: None)

class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 1, dtype=torch.float64)

class Sums(torch.utils.data.Dataset):
    x = torch.randn(40, 4, dtype=torch.float64)
    def __len__(self):
        return 40
    def __getitem__(self, row):
        return {"x": self.x[row], "y": self.x[row].sum()}

def step(model, batch):
    return (model(batch["x"])[:, 0] - batch["y"]).square().mean()

def state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)]
    streams = torch.get_rng_state().tolist()
    return torch.get_num_threads(), os.sched_getaffinity(0), handlers, os.getcwd(), dict(os.environ), streams

net = Net()
expected, before = copy.deepcopy(net), state()
words = ["task.step=__main__.step", "trainer.precision=fp64", "split.val=0", "split.test=0", "trainer.epochs=1"]
runs = [
    exptrain.train(*words, f"strategy={name}", "tracking.enabled=false", model=net, data=Sums())
    for name in ("ddp_cpu", "single")
]
best = [exptrain.load(run["dir"], model=net) for run in runs]
assert state() == before, [now for now, was in zip(state(), before) if now != was]
assert torch.equal(net.weight, expected.weight)

step(expected, {"x": Sums.x, "y": Sums.x.sum(1)}).backward()
for model in best:
    torch.testing.assert_close(model.weight, expected.weight - 0.02 * expected.weight.grad, rtol=0, atol=1e-12)
torch.randn(600, 600) @ torch.randn(600, 600)
print("all", "is well")
"""
ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT)}


def test_a_script_trains_twice_and_is_left_as_it_was():
    Path("script.py").write_text(PROGRAM)
    ended = subprocess.run([sys.executable, "script.py"], env=ENVIRONMENT, capture_output=True, text=True)
    assert ended.stdout.count("all is well") == 1, ended.stderr


def test_so_does_a_jupyter_kernel():
    kernel, shown = KernelManager(connection_file=str(Path("kernel.json").absolute())), []
    kernel.start_kernel(env=ENVIRONMENT | {"IPYTHONDIR": str(Path.cwd())})
    client = kernel.client()
    try:
        client.start_channels()
        client.wait_for_ready(60)
        reply = client.execute_interactive(PROGRAM, timeout=180, output_hook=lambda told: shown.append(told["content"]))
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
    assert reply["content"]["status"] == "ok", "\n".join(reply["content"]["traceback"])
    assert str(shown).count("all is well") == 1
    assert "samples/s" in str(shown)

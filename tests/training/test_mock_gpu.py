"""Runs on the CPU, where a mock lets torch see a GPU. It logs each process that calls the driver."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.harness import ROOT, SHARED

ON_GPU = SHARED / "cases/gpu-mock/on-gpu"
needs_gpu_mock = pytest.mark.skipif(
    not (ON_GPU.exists() and torch.version.cuda and shutil.which("gcc")),
    reason="The mock needs ../shared, gcc and a CUDA build of torch",
)
pytestmark = needs_gpu_mock


def on_mock(*cases):
    """Each case asserts for itself. They share an interpreter's imports, which take longer than they do."""
    command = [ON_GPU, sys.executable, "-m", "tests.training.gpu_machine", "apart", *cases]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def callers_of_the_driver(case):
    """Until the case's plain reference run, which starts CUDA."""
    return {line.split()[1] for line in Path(case, "until-the-reference.log").read_text().splitlines()}


def test_a_cpu_run_trains_and_touches_no_gpu_whatever_its_caller_has_done():
    can_start_cuda = torch.version.cuda >= "13"  # The mock has the names of that version's functions.
    on_mock("commands", "after_backward", "own_state_after_backward", *["after_cuda"] * can_start_cuda)
    assert not callers_of_the_driver("commands")
    if can_start_cuda:
        assert len(callers_of_the_driver("after_cuda")) == 1  # The caller itself.


@pytest.mark.thorough
def test_so_do_check_sweeps_and_every_strategy_and_errors_are_the_same():
    on_mock("check_and_sweep", "strategies_after_backward", "trouble_after_backward")
    assert not callers_of_the_driver("check_and_sweep")

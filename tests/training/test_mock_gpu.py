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


def on_mock(case):
    """Returns the calls to the driver, as the mock logs them, from before the case's plain reference run."""
    environment = os.environ | {"PYTHONPATH": str(ROOT), "FAKE_GPU_LOG": str(Path("gpu.log").absolute())}
    command = [ON_GPU, sys.executable, "-m", "tests.training.gpu_machine", case]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    log = next(path for path in map(Path, ("until-the-reference.log", "gpu.log")) if path.exists())
    return log.read_text().splitlines()


@pytest.mark.parametrize("case", ["commands", pytest.param("check_and_sweep", marks=pytest.mark.thorough)])
def test_no_process_of_a_cpu_run_touches_the_gpu(case):
    assert on_mock(case) == []


@pytest.mark.parametrize("case", ["after_cuda", pytest.param("compiled", marks=pytest.mark.thorough)])
def test_only_the_caller_does_if_it_had_already(case):
    assert len({call.split()[1] for call in on_mock(case)}) == 1


def test_a_program_that_has_called_backward_trains_and_is_left_as_it_was():
    on_mock("after_backward")


@pytest.mark.thorough
@pytest.mark.parametrize("case", ["strategies_after_backward", "trouble_after_backward"])
def test_such_a_program_gets_the_results_and_errors_of_forked_workers(case):
    on_mock(case)

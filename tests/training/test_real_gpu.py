"""The cases of test_mock_gpu.py on a real GPU, which the caller then goes on to use."""

import pytest

from exptrain.training.speedups.compiled.choice import HAS_RECENT_TORCH
from tests.training.test_gpu import GPUS, python

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not GPUS, reason="There is no GPU")]


@pytest.mark.parametrize(
    "case",
    [
        *("commands", "check_and_sweep", "after_cuda"),
        pytest.param("compiled", marks=pytest.mark.skipif(not HAS_RECENT_TORCH, reason="it needs torch 2.14")),
        *("after_backward", "strategies_after_backward", "trouble_after_backward"),
        *("cpu_after_backward_on_gpu", "gpu_after_cuda", "gpu_after_backward"),
    ],
)
def test_it_trains_and_leaves_cuda_working(case):
    done = python("-m", "tests.training.gpu_machine", case, "use_the_gpu")
    assert done.returncode == 0, done.stderr

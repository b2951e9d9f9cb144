"""How fast this machine multiplies matrices, and how much of that a model needs."""

import time

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.workloads import WORKLOADS

_SIDE, _SAMPLES = 1536, 2


def matrix_rate(dtype: torch.dtype) -> float:
    """Operations a second on all cores: the best of several large products."""
    matrix, seconds = torch.randn(_SIDE, _SIDE, dtype=dtype), []
    for _ in range(8):
        began = time.perf_counter()
        matrix @ matrix
        seconds.append(time.perf_counter() - began)
    return 2 * _SIDE**3 / min(seconds)


def demand(name: str) -> tuple[float, torch.dtype]:
    """The operations in one sample's products and convolutions, forward and backward, as torch counts them."""
    workload = WORKLOADS[name]
    model, (inputs, targets) = workload.model(), workload.preloaded(_SAMPLES).tensors
    torch.backends.mkldnn.enabled = False  # Its LSTM is one operation, which the counter does not know.
    with FlopCounterMode(display=False) as counter:
        workload.loss(model(inputs), targets).backward()
    return counter.get_total_flops() / _SAMPLES, inputs.dtype

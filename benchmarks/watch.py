"""What it costs a step of `ddp_cpu` to watch the model for side effects.

python -m benchmarks.watch
"""

import statistics
import time

import torch
from torch.nn import functional

from benchmarks.peers import BATCH_SIZE
from benchmarks.workloads import WORKLOADS
from exptrain.launch.placement import Placement
from exptrain.training import sync_batch_norm
from exptrain.training.state.watch import StateWatch


def share_of_a_step(name: str, steps: int) -> tuple[float, float]:
    """Seconds, as medians: the watch, and the forward and backward pass of one of two workers."""
    model, images = WORKLOADS[name].model(), torch.randn(BATCH_SIZE // 2, 1, 28, 28)
    watch, labels = (
        StateWatch({"": model}, list(sync_batch_norm.statistics(model).values()), traps=True),
        torch.zeros(len(images)).long(),
    )
    watch.tensors.trap(list(watch.tensors.named))
    watching, computing = [], []
    for _ in range(steps):
        began = time.perf_counter()
        functional.cross_entropy(model(images), labels).backward()
        computed = time.perf_counter()
        if watch.has_changed():
            watch.accept()
        watch.mark()
        watching.append(time.perf_counter() - computed)
        computing.append(computed - began)
        model.zero_grad()
    return statistics.median(watching), statistics.median(computing)


def main() -> None:
    Placement(ranks=1, threads=1, granted=1, pinned=[]).start_rank(0)  # A worker's thread and allocator.
    for name, steps in (("mlp", 1000), ("cnn", 40), ("lstm", 60), ("resnet18", 7)):
        watching, computing = share_of_a_step(name, steps)
        print(f"{name}: {watching * 1e6:,.0f} µs beside {computing * 1e6:,.0f} µs, {watching / computing:.2%}")


if __name__ == "__main__":
    main()

"""Times `loader.autobatch` on two cores, against a plain loop and against the same run without it.

python -m benchmarks.autobatch [trees] [sequences] [graphs] [--repeats N]
"""

import argparse
import functools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from rich.console import Console
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import Dataset

from benchmarks import per_sample, workloads
from benchmarks.speed import Contender, apart, exptrain, measure, on_two_cores, table_of

BATCH_SIZE, RATE = 25, 0.05
JOINED = "exptrain, autobatch"


def _loss(output: Tensor, target: Tensor | int) -> Tensor:
    if isinstance(target, int):
        return functional.cross_entropy(output, torch.tensor(target))
    return functional.mse_loss(output, target)


def plain_loop(
    model_class: Callable[[], nn.Module], data_class: Callable[[int], Dataset], steps: int, threads: int, scratch: Path
) -> float:
    torch.set_num_threads(threads)
    model, data = model_class(), data_class((steps + 1) * BATCH_SIZE)
    optimizer = torch.optim.Adagrad(model.parameters(), RATE)
    for step, rows in enumerate(torch.randperm(len(data)).split(BATCH_SIZE)):
        if step == 1:
            began = time.perf_counter()
        optimizer.zero_grad()
        for inputs, target in map(data.__getitem__, rows.tolist()):
            (_loss(model(inputs), target) / BATCH_SIZE).backward()
        optimizer.step()
    return steps * BATCH_SIZE / (time.perf_counter() - began)


def suite(model: Callable[..., nn.Module], data: Callable[[int], Dataset], plain_steps: int) -> dict[str, Contender]:
    def ours(samples: int, *more: str) -> Contender:
        return exptrain(
            *("model=custom", f"model._target_={model.__module__}.{model.__name__}"),
            *("data=custom", f"data.train._target_={data.__module__}.{data.__name__}", f"data.train.samples={samples}"),
            *("optimizer=adagrad", f"optimizer.lr={RATE}", f"trainer.batch_size={BATCH_SIZE}", "trainer.epochs=1"),
            *("strategy=pool", "strategy.update=sync", "trainer.log_every_steps=5", *more),
        )

    contenders = {JOINED: ours(4000, "loader.autobatch=true")}
    if model is per_sample.tree_lstm:
        contenders["exptrain, sparse embedding"] = ours(1500, "+model.sparse=true")
        contenders["exptrain, autobatch and sparse embedding"] = ours(
            4000, "loader.autobatch=true", "+model.sparse=true"
        )
    else:
        contenders["exptrain"] = ours(2500)
    for threads in (1, 2):
        loop = functools.partial(apart, plain_loop, model, data, plain_steps, threads)
        contenders[f"plain loop, {threads} thread{'s' * (threads > 1)}"] = loop
    return contenders


SUITES = {
    "trees": suite(per_sample.tree_lstm, per_sample.treebank, 4),
    "sequences": suite(workloads.Recurrent, workloads.Sequences, 24),
    "graphs": suite(per_sample.MessagePassing, per_sample.Graphs, 40),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}; default: all")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    on_two_cores()
    with tempfile.TemporaryDirectory() as scratch:
        for title in options.suites or SUITES:
            rates = measure(title, SUITES[title], options.repeats, Path(scratch))
            Console(width=140, markup=False).print(table_of(title, rates))


if __name__ == "__main__":
    main()

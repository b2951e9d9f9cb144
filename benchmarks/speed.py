"""Runs exptrain and its peers in turn on two cores, and prints medians and ratios.

python -m benchmarks.speed [SUITE ...] [--repeats N] [--only TEXT ...]
"""

import argparse
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

ROOT = Path(__file__).parents[1]
BATCH_SIZE, WARM_UP_STEPS = 128, 20

Contender = Callable[[Path], float]
"""Trains once in a scratch folder, and returns its samples a second."""


def python(scratch: Path, *arguments: str) -> str:
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [sys.executable, "-m", *arguments], cwd=scratch, env=environment, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"{' '.join(arguments)} failed:\n{done.stderr}")
    return done.stdout


def peer(name: str, model: str, samples: int, loading: str = "preloaded") -> Contender:
    return lambda scratch: float(python(scratch, "benchmarks.peers", name, model, str(samples), loading).split()[-1])


def exptrain(*overrides: str) -> Contender:
    """By the wall clock of metrics.jsonl, from its first logged loss to its last, with MLflow on."""

    def run(scratch: Path) -> float:
        folder = Path(tempfile.mkdtemp(dir=scratch))
        python(scratch, "exptrain", f"hydra.run.dir={folder}", "split.val=0", "split.test=0", *overrides)
        summary = json.loads((folder / "summary.json").read_text())
        rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
        first, *_, last = (row for row in rows if "train/loss" in row)
        samples_per_step = summary["samples"]["train"] / summary["steps_per_epoch"]
        return (last["step"] - first["step"]) * samples_per_step / (last["time"] - first["time"])

    return run


def images(model: str, samples: int, epochs: int) -> dict[str, Contender]:
    ours = functools.partial(
        exptrain,
        *("model=custom", f"model._target_=benchmarks.workloads.{model}", "strategy.workers=2"),
        f"trainer.epochs={epochs}",
        *(f"trainer.batch_size={BATCH_SIZE}", f"trainer.log_every_steps={WARM_UP_STEPS}"),
    )
    packaged = "data=fashion_mnist", f"split.train={samples}"
    own = "data=custom", f"data.train.samples={samples}"
    return {
        "exptrain ddp_cpu": ours("strategy=ddp_cpu", *packaged),
        "exptrain ddp_cpu, own TensorDataset": ours(
            "strategy=ddp_cpu", *own, "data.train._target_=benchmarks.workloads.preloaded"
        ),
        "exptrain ddp_cpu, own stock Dataset": ours(
            "strategy=ddp_cpu", *own, "data.train._target_=benchmarks.workloads.Stock"
        ),
        "DDP, stock": peer("ddp", model, samples, "stock"),
        "DDP, preloaded": peer("ddp", model, samples),
        "one process, preloaded": peer("one_process", model, samples),
        "expert": peer("expert", model, samples),
        "no-overhead": peer("no_overhead", model, samples),
        "Lightning DDP with MLflow, stock": peer("lightning", model, samples, "stock"),
    }


# exptrain runs long enough for its figure to include checkpoints and deliveries to MLflow.
SUITES = {"mlp": images("mlp", 60_000, epochs=5), "cnn": images("cnn", 12_800, epochs=2)}


def measure(title: str, contenders: dict[str, Contender], repeats: int) -> Table:
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    with tempfile.TemporaryDirectory() as scratch:
        for repeat in range(repeats):
            for name, contender in contenders.items():
                rates[name].append(contender(Path(scratch)))
                print(f"{title} {repeat + 1}/{repeats}  {name}: {rates[name][-1]:,.0f}", file=sys.stderr)
    first = next(iter(rates))
    table = Table(title, "samples/s", "range", f"{first} is", box=box.MARKDOWN)
    for name, values in rates.items():
        median, spread = statistics.median(values), f"{min(values):,.0f} to {max(values):,.0f}"
        table.add_row(name, f"{median:,.0f}", spread, f"{statistics.median(rates[first]) / median:.2f}×")
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}; default: all")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--only", nargs="+", default=[""], help="the contenders whose names end in one of these")
    options = parser.parse_args()
    if unknown := set(options.suites) - SUITES.keys():
        parser.error(f"no suite {unknown.pop()}")
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    for title in options.suites or SUITES:
        chosen = {name: run for name, run in SUITES[title].items() if name.endswith(tuple(options.only))}
        Console(width=140, markup=False).print(measure(title, chosen, options.repeats))


if __name__ == "__main__":
    main()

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
import time
from collections.abc import Callable
from pathlib import Path
from subprocess import PIPE
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

ROOT = Path(__file__).parents[1]
BATCH_SIZE, WARM_UP_STEPS = 128, 20
STEPS = f"trainer.batch_size={BATCH_SIZE}", f"trainer.log_every_steps={WARM_UP_STEPS}"

Contender = Callable[[Path], float]
"""Trains once in a scratch folder, and returns its samples a second."""


def start(scratch: Path, *arguments: str) -> subprocess.Popen[str]:
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    environment.pop("MLFLOW_TRACKING_URI", None)
    command = [sys.executable, "-m", *arguments]
    return subprocess.Popen(command, cwd=scratch, env=environment, stdout=PIPE, stderr=PIPE, text=True)


def python(scratch: Path, *arguments: str) -> str:
    command = start(scratch, *arguments)
    output, complaints = command.communicate()
    if command.returncode:
        sys.exit(f"{' '.join(arguments)} failed:\n{complaints}")
    return output


def peer(name: str, model: str, samples: int, loading: str = "preloaded") -> Contender:
    return lambda scratch: float(python(scratch, "benchmarks.peers", name, model, str(samples), loading).split()[-1])


def run_exptrain(scratch: Path, *overrides: str) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    python(scratch, "exptrain", f"hydra.run.dir={folder}", "split.val=0", "split.test=0", *overrides)
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return json.loads((folder / "summary.json").read_text()), rows


def exptrain(*overrides: str) -> Contender:
    """By the wall clock of metrics.jsonl, from its first logged loss to its last, with MLflow on."""

    def run(scratch: Path) -> float:
        summary, rows = run_exptrain(scratch, *overrides)
        first, *_, last = (row for row in rows if "train/loss" in row)
        samples_per_step = summary["samples"]["train"] / summary["steps_per_epoch"]
        return (last["step"] - first["step"]) * samples_per_step / (last["time"] - first["time"])

    return run


def own_model(model: str) -> tuple[str, ...]:
    return "model=custom", f"model._target_=benchmarks.workloads.{model}"


def own(model: str, data: str, samples: int) -> tuple[str, ...]:
    target = f"data.train._target_=benchmarks.workloads.{data}"
    return *own_model(model), "data=custom", target, f"data.train.samples={samples}"


def images(model: str, samples: int, epochs: int) -> dict[str, Contender]:
    ours = functools.partial(exptrain, *STEPS, "strategy=ddp_cpu", "strategy.workers=2", f"trainer.epochs={epochs}")
    packaged = *own_model(model), "data=fashion_mnist", f"split.train={samples}"
    return {
        "exptrain ddp_cpu": ours(*packaged),
        "exptrain ddp_cpu, own TensorDataset": ours(*own(model, "preloaded", samples)),
        "exptrain ddp_cpu, own stock Dataset": ours(*own(model, "Stock", samples)),
        "DDP, stock": peer("ddp", model, samples, "stock"),
        "DDP, preloaded": peer("ddp", model, samples),
        "one process, preloaded": peer("one_process", model, samples),
        "expert": peer("expert", model, samples),
        "no-overhead": peer("no_overhead", model, samples),
        "Lightning DDP with MLflow, stock": peer("lightning", model, samples, "stock"),
    }


def hogwild() -> dict[str, Contender]:
    words = *own_model("mlp"), "data=fashion_mnist", *STEPS, "trainer.epochs=5"
    # Each of the peer's workers steps on 64 samples, so ours do too.
    ours = exptrain(*words, "strategy=hogwild", "strategy.workers=2", f"trainer.batch_size={BATCH_SIZE // 2}")
    return {"exptrain hogwild": ours, "Hogwild, stock": peer("hogwild", "mlp", 60_000, "stock")}


def scaling(name: str, *overrides: str) -> dict[str, Contender]:
    counts = {"2 workers": 2, "1 worker": 1}
    return {f"{name}, {label}": exptrain(*overrides, f"strategy.workers={n}") for label, n in counts.items()}


def prefetch() -> dict[str, Contender]:
    """Loading a batch is made to take as long as training on it does on one core."""
    words = *STEPS, "trainer.epochs=1"

    @functools.cache
    def seconds_per_sample(scratch: Path) -> float:
        (rank,) = run_exptrain(scratch, *words, *own("cnn", "preloaded", 7680), "strategy.workers=1")[0]["ranks"]
        return rank["compute_s"] / rank["samples"]

    def costly(*strategy: str) -> Contender:
        data = own("cnn", "Costly", 7680)
        return lambda at: exptrain(*words, *data, *strategy, f"data.train.seconds={seconds_per_sample(at)}")(at)

    return {
        "prefetch": costly("strategy=prefetch"),
        "single, 1 thread": costly("strategy=single", "strategy.workers=1"),
        "single, 2 threads": costly("strategy=single", "strategy.workers=2"),
    }


def sweep() -> dict[str, Contender]:
    """Twelve one-core runs on the digits, by the wall clock of the whole commands. Both ways must give one result."""
    results: list[list[Any]] = []

    def timed(commands: Callable[[Path], list[list[str]]]) -> Contender:
        def run(scratch: Path) -> float:
            folder, began = Path(tempfile.mkdtemp(dir=scratch)), time.perf_counter()
            for words in commands(folder):
                python(scratch, "exptrain", *words, "strategy.workers=1")
            seconds = time.perf_counter() - began
            summaries = [json.loads((folder / str(seed) / "summary.json").read_text()) for seed in range(12)]
            results.append([(summary["val"], summary["test"]) for summary in summaries])
            if results[-1] != results[0]:
                sys.exit("The sweep and the separate commands gave different metrics.")
            return sum(summary["ranks"][0]["samples"] for summary in summaries) / seconds

        return run

    return {
        "one sweep": timed(lambda folder: [["-m", "seed=range(12)", f"hydra.sweep.dir={folder}"]]),
        "twelve commands": timed(lambda folder: [[f"seed={n}", f"hydra.run.dir={folder}/{n}"] for n in range(12)]),
    }


# exptrain runs long enough for its figure to include checkpoints and deliveries to MLflow.
SUITES = {
    "mlp": images("mlp", 60_000, epochs=5),
    "cnn": images("cnn", 12_800, epochs=2),
    "hogwild": hogwild(),
    "pool": scaling(
        "pool", *own("Recurrent", "Sequences", 400), "strategy=pool", "trainer.batch_size=8", "trainer.epochs=3"
    ),
    "fedavg": scaling(
        "fedavg", "data=fashion_mnist", "strategy=fedavg", "strategy.clients=4", *STEPS, "trainer.epochs=5"
    ),
    "prefetch": prefetch(),
    "sweep": sweep(),
}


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

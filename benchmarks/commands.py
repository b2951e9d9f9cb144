"""Whole commands, by the wall clock. Prints medians of interleaved runs.

python -m benchmarks.commands start       help, a mistake and the first step, against `import torch`
python -m benchmarks.commands accuracy    Fashion-MNIST to 0.88, against Lightning
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.speed import on_two_cores, own_model, python, start

TARGET = 0.88
RECIPE = {"epochs": 4, "lr": 0.05, "batch_size": 128}


def exits(status: int, *arguments: str) -> Callable[[Path], float]:
    def run(scratch: Path) -> float:
        began = time.perf_counter()
        if subprocess.run([sys.executable, *arguments], cwd=scratch, capture_output=True).returncode != status:
            sys.exit(f"{' '.join(arguments)} did not exit with {status}.")
        return time.perf_counter() - began

    return run


def first_step(scratch: Path) -> float:
    """Until that step's loss is in the folder. MLflow is on, and has yet to make its store."""
    began, metrics = time.perf_counter(), scratch / "run/metrics.jsonl"
    command = start(scratch, "exptrain", "+strategy=ddp_cpu", "trainer.log_every_steps=1", "hydra.run.dir=run")
    while not metrics.exists() and command.poll() is None:
        time.sleep(0.005)
    seconds = time.perf_counter() - began
    complaints = command.communicate()[1]
    return seconds if command.returncode == 0 else sys.exit(complaints)


def to_target(train: Callable[[Path], float]) -> Callable[[Path], float]:
    def run(scratch: Path) -> float:
        began = time.perf_counter()
        if (accuracy := train(scratch)) < TARGET:
            sys.exit(f"The test accuracy is {accuracy:.4f}, below {TARGET}.")
        print(f"test accuracy {accuracy:.4f}", file=sys.stderr)
        return time.perf_counter() - began

    return run


def with_exptrain(scratch: Path) -> float:
    recipe = "trainer.epochs={epochs} optimizer.lr={lr} trainer.batch_size={batch_size}".format(**RECIPE).split()
    words = *own_model("mlp"), "data=fashion_mnist", "scheduler=cosine", "+strategy=ddp_cpu", "hydra.run.dir=run"
    python(scratch, "exptrain", *words, *recipe)
    return json.loads((scratch / "run/summary.json").read_text())["test"]["accuracy"]


def with_lightning(scratch: Path) -> float:
    python(scratch, "benchmarks.lightning_script", json.dumps(RECIPE))
    return float((scratch / "accuracy").read_text())


RACES = {
    "start": {
        "import torch": exits(0, "-c", "import torch"),
        "--help": exits(0, "-m", "exptrain", "--help"),
        "a mistyped key": exits(2, "-m", "exptrain", "trainer.epoch=3"),
        "the first step": first_step,
    },
    "accuracy": {"exptrain": to_target(with_exptrain), "Lightning": to_target(with_lightning)},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("race", choices=RACES)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    on_two_cores()
    seconds: dict[str, list[float]] = {name: [] for name in RACES[options.race]}
    for _ in range(options.repeats):
        for name, contender in RACES[options.race].items():
            with tempfile.TemporaryDirectory() as scratch:
                seconds[name].append(contender(Path(scratch)))
    first = statistics.median(next(iter(seconds.values())))
    for name, values in seconds.items():
        median = statistics.median(values)
        print(f"{name:<16}{median:6.2f} s  ({min(values):.2f} to {max(values):.2f})  {median / first:.2f}×")


if __name__ == "__main__":
    main()

"""NIID-Bench (Li et al., 2022) on Fashion-MNIST, by `+experiment=niid_bench`. A run trains on 30 million samples.

python -m benchmarks.niid --partition dirichlet --seeds 0,1,2     the best test accuracy over the rounds
python -m benchmarks.niid --recipe                                the recipe as it is, and its own test accuracy

The published figure is the best test accuracy of any round. To get it, this trains on all 60,000 training images and
gives the test images as the validation part, which flatters it a little. The recipe validates on held-out training
images, and tests once. Further arguments are overrides. With --folder, the same command goes on where it was stopped.
"""

import argparse
import dataclasses
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from exptrain.data import mnist
from exptrain.data.base import Data, Fitted
from exptrain.data.split import Splitter

LOCAL_EPOCHS = 10
PARTITIONS = {"dirichlet": "dirichlet_capped", "iid": "iid", "classes": "classes"}


def validated_on_test_images(split: Splitter, fitted: Fitted | None = None, **keys: Any) -> Data:
    data = mnist.read(split, fitted=fitted, **keys)
    return dataclasses.replace(data, val=data.test)


def train(run: Path, overrides: list[str]) -> Iterator[dict[str, Any]]:
    """Yields each validation as it comes."""
    words = ["resume", str(run)] if (run / "summary.json").exists() else [*overrides, f"hydra.run.dir={run}"]
    paths = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
    log, metrics, seen, is_running = run.with_suffix(".log"), run / "metrics.jsonl", 0, True
    with log.open("a") as stream:
        command = subprocess.Popen(
            [sys.executable, "-m", "exptrain", *words],
            stdout=stream,
            stderr=stream,
            env=os.environ | {"PYTHONPATH": paths},
        )
    while is_running:
        time.sleep(1)
        is_running = command.poll() is None
        lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
        yield from (row for row in map(json.loads, lines[seen:]) if "val/accuracy" in row)
        seen = len(lines)
    if command.returncode:
        sys.exit(log.read_text())


def measure(options: argparse.Namespace, seed: int, folder: Path) -> float:
    overrides = [
        *("+experiment=niid_bench", "tracking.enabled=false", f"seed={seed}", f"split.seed={seed}"),
        *(f"strategy.partition={PARTITIONS[options.partition]}", f"trainer.epochs={options.rounds * LOCAL_EPOCHS}"),
        *([] if options.recipe else ["data._target_=benchmarks.niid.validated_on_test_images", "split.val=0"]),
        *options.overrides,
    ]
    run = folder / f"{'recipe' if options.recipe else 'benchmark'}-{options.partition}-{seed}"
    part, accuracies = "validation" if options.recipe else "test", []
    for number, row in enumerate(train(run, overrides), 1):
        accuracies.append(100 * row["val/accuracy"])
        print(f"seed {seed}  round {number}  {part} accuracy {accuracies[-1]:.2f}  {row['time']:.0f} s", flush=True)
    summary, best = json.loads((run / "summary.json").read_text()), max(accuracies)
    tested = 100 * float(summary["test"]["accuracy"])
    print(
        f"seed {seed}  best {part} accuracy {best:.2f} in round {accuracies.index(best) + 1}"
        + f", whose test accuracy is {tested:.2f}" * options.recipe
        + f"  {summary['seconds']:.0f} s, {summary['samples_per_s']:,.0f} samples/s on {summary['workers']} workers"
        + f", compiled: {summary['compiled']}",
        flush=True,
    )
    return tested if options.recipe else best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--partition", choices=PARTITIONS, default="dirichlet")
    parser.add_argument("--seeds", type=lambda text: [*map(int, text.split(","))], default=[0], help="such as 0,1,2")
    parser.add_argument("--rounds", type=int, default=50)
    parser.add_argument("--recipe", action="store_true", help="validate on held-out training images")
    parser.add_argument("--folder", type=Path, help="keep the runs here")
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_intermixed_args()
    if not options.recipe:
        print("The test images are the validation part, so the best round is picked on them, as in NIID-Bench.")
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.folder or Path(scratch)).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        results = [measure(options, seed, folder) for seed in options.seeds]
    spread = f" ± {statistics.stdev(results):.2f}" if len(results) > 1 else ""
    print(f"{options.partition}: test accuracy {statistics.mean(results):.2f}{spread}, seeds {options.seeds}")


if __name__ == "__main__":
    main()

"""`exptrain compare` on 1,000 runs, with all its pictures. Exits 1 if a median is over 10 s.

python -m benchmarks.compare [--runs 1000] [--repeats 3]

The runs are copies of one real run, with other settings and results: once as a sweep, and once as separate folders.
"""

import argparse
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

LIMIT = 10
REAL = ("-m", "seed=0", "strategy.workers=1", "tracking.enabled=false", "hydra.sweep.dir=real")


def exptrain(scratch: Path, *words: str) -> tuple[float, float]:
    """The seconds by the wall clock, and those of the CPU."""
    began, used = time.perf_counter(), sum(os.times()[2:4])
    subprocess.run([sys.executable, "-m", "exptrain", *words], cwd=scratch, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - began, sum(os.times()[2:4]) - used


def copy_runs(real: Path, folder: Path, count: int, *, as_sweep: bool) -> None:
    summary, plan = (json.loads((real / name).read_text()) for name in ("0/summary.json", "plans/00000.json"))
    config, membership = yaml.safe_load((real / "0/config.yaml").read_text()), summary.pop("sweep")
    rows = [json.loads(line) for line in (real / "0/metrics.jsonl").read_text().splitlines()]
    rates = (float(f"{1e-4 * 1.4**power:.3g}") for power in itertools.count())
    grid = (
        (lr, *rest) for lr in rates for rest in itertools.product((0, 0.1, 0.2, 0.3, 0.4), (16, 32, 64, 128), (0, 1))
    )
    chance, files = random.Random(0), {}
    for number, (lr, dropout, batch_size, seed) in zip(range(count), grid, strict=False):
        varied = {"optimizer.lr": lr, "model.dropout": dropout, "trainer.batch_size": batch_size, "seed": seed}
        config["optimizer"]["lr"], config["model"]["dropout"] = lr, dropout
        config["trainer"]["batch_size"], config["seed"] = batch_size, seed
        factor = (1 + dropout) * (lr / 0.01 + 0.01 / lr) ** 0.5 * chance.uniform(0.9, 1.1)
        own = summary | {"val": summary["val"] | {"loss": summary["val"]["loss"] * factor}}
        if as_sweep:
            own["sweep"] = membership | {"varied": {key: str(value) for key, value in varied.items()}}
            files[f"plans/{number:05}.json"] = json.dumps(plan | {"number": number, "dir": str(number)}, indent=2)
        scaled = (row | {"val/loss": row["val/loss"] * factor} if "val/loss" in row else row for row in rows)
        files[f"{number}/metrics.jsonl"] = "".join(f"{json.dumps(row)}\n" for row in scaled)
        files[f"{number}/summary.json"] = json.dumps(own, indent=2)
        files[f"{number}/config.yaml"] = yaml.safe_dump(config, sort_keys=False)
    if as_sweep:
        files["sweep.json"] = (real / "sweep.json").read_text()
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=3)
    options, slowest = parser.parse_args(), 0.0
    with tempfile.TemporaryDirectory() as name:
        exptrain(scratch := Path(name), *REAL)
        for kind in ("sweep", "separate"):
            copy_runs(scratch / "real", scratch / kind, options.runs, as_sweep=kind == "sweep")
            times = [exptrain(scratch, "compare", kind, "--output", f"of-{kind}") for _ in range(options.repeats)]
            wall, cpu = map(statistics.median, zip(*times, strict=True))
            pictures = len(list(scratch.glob(f"of-{kind}/*.png")))
            print(f"{kind:<9} {options.runs:,} runs, {pictures} pictures: {wall:.1f} s, and {cpu:.1f} s of CPU")
            slowest = max(slowest, wall)
    return int(slowest > LIMIT)


if __name__ == "__main__":
    sys.exit(main())

"""Trains at one batch size on more and more cores, beside the two ways that plain PyTorch has of using them.

python -m benchmarks.scaling [MODEL ...] [--cores N ...] [--repeats N] [--set OVERRIDE ...]
"""

import argparse
import contextlib
import json
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.table import Table

import exptrain
from benchmarks import peers
from benchmarks.speed import apart, own
from benchmarks.workloads import WORKLOADS

BATCH_SIZE = 512
STEPS_ON_ONE_CORE = {"mlp": 400, "lenet": 60, "cnn": 12, "lstm": 24, "resnet18": 3}
"""Two to four seconds' worth."""
_MOST_STEPS_AN_EPOCH = 60_000 // BATCH_SIZE


def ours(work: peers.Work, scratch: Path, overrides: list[str]) -> float:
    """By the clock of metrics.jsonl, without the steps that a peer takes to warm up."""
    folder, samples = Path(tempfile.mkdtemp(dir=scratch)), min(work.steps, _MOST_STEPS_AN_EPOCH) * BATCH_SIZE
    words = [*own(WORKLOADS[work.name].model.__name__, "preloaded", samples), "strategy=ddp_cpu"]
    words += [f"trainer.batch_size={BATCH_SIZE}", f"trainer.max_steps={work.steps}", "split.val=0", "split.test=0"]
    words += [f"trainer.log_every_steps={work.warm_up_steps}", "tracking.enabled=false", f"hydra.run.dir={folder}"]
    with (scratch / "exptrain.log").open("a") as log, contextlib.redirect_stdout(log):
        exptrain.train(*words, *overrides)
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    first, *_, last = (row for row in rows if "train/loss" in row)
    return (last["step"] - first["step"]) * BATCH_SIZE / (last["time"] - first["time"])


def on_cores(cores: list[int], threads: int, contender: Callable[..., float], *arguments: Any) -> float:
    os.sched_setaffinity(0, cores)
    torch.set_num_threads(threads)
    return contender(*arguments)


def rates_on(cores: list[int], name: str, scratch: Path, overrides: list[str]) -> dict[str, float]:
    steps = round(STEPS_ON_ONE_CORE[name] * len(cores) ** 0.6)
    work = peers.Work(name, steps * BATCH_SIZE, "preloaded", BATCH_SIZE, len(cores))
    briefly = peers.Work(name, min(STEPS_ON_ONE_CORE[name], 100) * BATCH_SIZE, "preloaded", BATCH_SIZE, len(cores))
    return {
        "exptrain ddp_cpu": apart(on_cores, cores, 1, ours, work, scratch, overrides),
        "expert": apart(on_cores, cores, len(cores), peers.run_quietly, "expert", work, scratch),
        "DDP": apart(on_cores, cores, 1, peers.run_quietly, "ddp", briefly, scratch),
    }


def main() -> None:
    available = sorted(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["mlp", "cnn", "resnet18"], help=", ".join(STEPS_ON_ONE_CORE))
    parser.add_argument("--cores", type=int, nargs="+", default=[2**n for n in range(len(available).bit_length())])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--set", nargs="+", default=[], metavar="OVERRIDE", help="for exptrain")
    options = parser.parse_args()
    if max(options.cores) > len(available):
        parser.error(f"this process may use {len(available)} cores")
    os.environ.update(peers.ON_LOOPBACK, CUDA_VISIBLE_DEVICES="")
    for name in options.models:
        table = Table(f"{name}: cores", "exptrain ddp_cpu", "expert", "DDP", "÷ the faster peer", box=box.MARKDOWN)
        for count in options.cores:
            with tempfile.TemporaryDirectory() as scratch:
                runs = [rates_on(available[:count], name, Path(scratch), options.set) for _ in range(options.repeats)]
            print(name, count, runs, file=sys.stderr)
            mine, *theirs = (statistics.median(run[contender] for run in runs) for contender in runs[0])
            table.add_row(str(count), *(f"{rate:,.0f}" for rate in (mine, *theirs)), f"{mine / max(theirs):.2f}")
        Console(width=140, markup=False).print(table)


if __name__ == "__main__":
    main()

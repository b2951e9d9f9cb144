"""Runs exptrain and its peers in turn on two cores, and prints medians and ratios.

python -m benchmarks.speed [SUITE ...] [--repeats N] [--only TEXT ...] [--against COMMIT]
"""

import argparse
import functools
import json
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from subprocess import PIPE
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks import arithmetic, peers
from benchmarks.peers import BATCH_SIZE, ON_LOOPBACK, Work
from benchmarks.workloads import WORKLOADS

ROOT = Path(__file__).parents[1]
STEPS = f"trainer.batch_size={BATCH_SIZE}", "trainer.log_every_steps=20"
# MLflow starts up beside exptrain's first steps. No contender's start-up is counted here: see commands.py.
WARM_UP_SECONDS = 2
IMPORTS = ["benchmarks.peers", "torch._dynamo", "torchvision", "lightning.pytorch", "accelerate", "mlflow"]
AUTO, DDP, NO_OVERHEAD, TUNED = "exptrain auto", "exptrain ddp_cpu", "no-overhead", "expert, tuned"
EAGER, COMPILED = "exptrain ddp_cpu, eager", ("tiny", "mlp", "lenet", "transformer")

Contender = Callable[[Path], float]
"""Trains once in a scratch folder, and returns its samples a second."""


def start(scratch: Path, *arguments: str) -> subprocess.Popen[str]:
    release = scratch / "release"  # There only while another commit is being timed.
    environment = os.environ | {"PYTHONPATH": str(release if release.exists() else ROOT)}
    environment.pop("MLFLOW_TRACKING_URI", None)
    command = [sys.executable, "-m", *arguments]
    return subprocess.Popen(command, cwd=scratch, env=environment, stdout=PIPE, stderr=PIPE, text=True)


def python(scratch: Path, *arguments: str) -> str:
    command = start(scratch, *arguments)
    output, complaints = command.communicate()
    if command.returncode:
        sys.exit(f"{' '.join(arguments)} failed:\n{complaints}")
    return output


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """In a new process, forked from one that has done the imports and nothing else."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(IMPORTS)
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()


def peer(name: str, model: str, steps: int, loading: str = "preloaded") -> Contender:
    return functools.partial(apart, peers.run_quietly, name, Work(model, steps * BATCH_SIZE, loading))


def jax(model: str, steps: int, devices: int) -> Contender:
    return lambda scratch: float(python(scratch, "benchmarks.jax_peer", model, str(steps), str(devices)))


def run_exptrain(scratch: Path, *overrides: str) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    python(scratch, "exptrain", f"hydra.run.dir={folder}", "split.val=0", "split.test=0", *overrides)
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    summary = json.loads((folder / "summary.json").read_text())
    shutil.rmtree(folder)
    return summary, rows


def exptrain(*overrides: str) -> Contender:
    """By the wall clock of metrics.jsonl, from the end of the warm-up to the last loss, with MLflow on."""

    def run(scratch: Path) -> float:
        summary, rows = run_exptrain(scratch, *overrides)
        losses = [row for row in rows if "train/loss" in row]
        warm = min(losses[0]["time"] + WARM_UP_SECONDS, (losses[0]["time"] + losses[-1]["time"]) / 2)
        first, last = [row for row in losses if row["time"] <= warm][-1], losses[-1]
        if summary["layouts"]:
            print(f"    auto took {summary['probe_s']:.1f} s, and chose {summary['layouts'][0]}", file=sys.stderr)
        samples_per_step = summary["samples"]["train"] / summary["steps_per_epoch"]
        return (last["step"] - first["step"]) * samples_per_step / (last["time"] - first["time"])

    return run


def at_commit(commit: str, contender: Contender) -> Contender:
    def run(scratch: Path) -> float:
        (release := scratch / "release").mkdir()
        files = subprocess.run(["git", "archive", commit], cwd=ROOT, stdout=PIPE, check=True).stdout
        subprocess.run(["tar", "-x"], cwd=release, input=files, check=True)
        try:
            return contender(scratch)
        finally:
            shutil.rmtree(release)

    return run


def own_model(model: str) -> tuple[str, ...]:
    return "model=custom", f"model._target_=benchmarks.workloads.{model}"


def own(model: str, data: str, samples: int) -> tuple[str, ...]:
    target = f"data.train._target_=benchmarks.workloads.{data}"
    return *own_model(model), "data=custom", target, f"data.train.samples={samples}"


def against_peers(name: str, samples: int, epochs: int, log_every: int) -> dict[str, Contender]:
    workload = WORKLOADS[name]
    model, steps = workload.model.__name__, workload.steps
    words = [*STEPS, f"trainer.log_every_steps={log_every}", f"trainer.epochs={epochs}"]
    if name == "conv1d":
        usual = [*words, *own(model, "preloaded_signals", samples), "trainer.precision=fp64"]
    elif name in COMPILED:
        usual = [*words, *own(model, workload.preloaded.__name__, samples)]
    else:
        usual = [*words, *own_model(model), "data=fashion_mnist", f"split.train={samples}"]
    # These runs are too short for trainer.compile=auto. Their rate is that of the long runs which it compiles.
    steady = [*usual, "trainer.compile=true"] if name in COMPILED else usual
    ours = {DDP: exptrain(*steady, "strategy=ddp_cpu"), AUTO: exptrain(*steady, "strategy=auto")}
    ours["exptrain single"] = exptrain(*steady, "strategy=single")
    if name in COMPILED:
        shorter = f"trainer.epochs={epochs // 4 if name == 'tiny' else epochs}"
        ours[EAGER] = exptrain(*usual, "strategy=ddp_cpu", "trainer.compile=false", shorter)
    if name == "resnet18":
        ours["exptrain ddp_cpu, BatchNorm by share"] = exptrain(
            *usual, "strategy=ddp_cpu", "strategy.sync_batch_norm=false"
        )
    beyond = {TUNED: peer("tuned", name, steps)}
    if name == "mlp":
        stock = *words, *own(model, "Stock", samples), "strategy=ddp_cpu", "data.cache=true"
        ours["exptrain ddp_cpu, stock with data.cache"] = exptrain(*stock)
        beyond["Lightning DDP with MLflow, preloaded"] = peer("lightning", name, 300)
    slow_steps = min(steps, 100)
    theirs = {
        "expert": peer("expert", name, steps),
        "one process, preloaded": peer("one_process", name, steps),
        NO_OVERHEAD: peer("no_overhead", name, steps),
        "DDP, preloaded": peer("ddp", name, min(steps, 300)),
        "Accelerate, preloaded": peer("accelerate", name, min(steps, 300)),
        "one process, stock": peer("one_process", name, slow_steps, "stock"),
        "DDP, stock": peer("ddp", name, slow_steps, "stock"),
        "Lightning DDP with MLflow, stock": peer("lightning", name, slow_steps, "stock"),
    }
    if name in (*COMPILED, "cnn"):
        jitted = 4 * steps if name == "tiny" else steps
        theirs |= {"JAX, 1 device": jax(name, jitted, 1), "JAX, 2 devices": jax(name, steps, 2)}
    return ours | theirs | beyond


def hogwild() -> dict[str, Contender]:
    words = *own_model("mlp"), "data=fashion_mnist", *STEPS, "trainer.epochs=5"
    # Each of the peer's workers steps on 64 samples, so ours do too.
    ours = exptrain(*words, "strategy=hogwild", "strategy.workers=2", f"trainer.batch_size={BATCH_SIZE // 2}")
    return {"exptrain hogwild": ours, "Hogwild, stock": peer("hogwild", "mlp", 120, "stock")}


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


# exptrain's figures include deliveries to MLflow and, with several epochs, saving the model between them.
SUITES = {
    "tiny": against_peers("tiny", 60_000, epochs=80, log_every=50),
    "mlp": against_peers("mlp", 60_000, epochs=10, log_every=50),
    "lenet": against_peers("lenet", 60_000, epochs=2, log_every=50),
    "transformer": against_peers("transformer", 60_000, epochs=2, log_every=50),
    "cnn": against_peers("cnn", 9_600, epochs=2, log_every=10),
    "lstm": against_peers("lstm", 19_200, epochs=2, log_every=20),
    "conv1d": against_peers("conv1d", 5_120, epochs=2, log_every=5),
    "resnet18": against_peers("resnet18", 3_840, epochs=1, log_every=2),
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


def measure(title: str, contenders: dict[str, Contender], repeats: int, scratch: Path) -> dict[str, list[float]]:
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for repeat in range(repeats):
        for name, contender in contenders.items():
            rates[name].append(contender(scratch))
            print(f"{title} {repeat + 1}/{repeats}  {name}: {rates[name][-1]:,.0f}", file=sys.stderr)
    return rates


def table_of(title: str, rates: dict[str, list[float]]) -> Table:
    first = next(iter(rates))
    table = Table(title, "samples/s", "range", f"{first} is", box=box.MARKDOWN)
    if title in WORKLOADS:
        operations, dtype = apart(arithmetic.demand, title)
        most = apart(arithmetic.matrix_rate, dtype)
        table.add_column(f"of {most / 1e9:.0f} GFLOP/s")
    for name, values in rates.items():
        median, spread = statistics.median(values), f"{min(values):,.0f} to {max(values):,.0f}"
        share = [f"{median * operations / most:.0%}"] if title in WORKLOADS else []
        table.add_row(name, f"{median:,.0f}", spread, f"{statistics.median(rates[first]) / median:.2f}×", *share)
    return table


def lead_of_auto(title: str, rates: dict[str, list[float]]) -> list[float]:
    """Prints it, and returns that over the fastest peer, if both ran. The two yardsticks are no peers."""
    medians = {name: statistics.median(values) for name, values in rates.items()}
    theirs = [
        rate for name, rate in medians.items() if not name.startswith("exptrain") and name not in (NO_OVERHEAD, TUNED)
    ]
    by_hand = [medians[name] for name in (DDP, "exptrain single") if name in medians]
    if AUTO not in medians or not theirs or not by_hand:
        return []
    lead, of_best = medians[AUTO] / max(theirs), medians[AUTO] / max(by_hand)
    print(f"{title}: auto is {lead:.2f}× the fastest peer, and {of_best:.2f}× the best layout set by hand")
    return [lead]


def on_two_cores() -> None:
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}; default: all")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--only", nargs="+", default=[""], help="the contenders whose names end in one of these")
    parser.add_argument("--against", metavar="COMMIT", help="also time that commit's ddp_cpu")
    options = parser.parse_args()
    if unknown := set(options.suites) - SUITES.keys():
        parser.error(f"no suite {unknown.pop()}")
    on_two_cores()
    os.environ.update(ON_LOOPBACK)
    leads = []
    with tempfile.TemporaryDirectory() as scratch:
        for title in options.suites or SUITES:
            chosen = {name: run for name, run in SUITES[title].items() if name.endswith(tuple(options.only))}
            if options.against and DDP in chosen:
                eager = SUITES[title].get(EAGER, chosen[DDP])
                chosen[f"{DDP} at {options.against}"] = at_commit(options.against, eager)
            rates = measure(title, chosen, options.repeats, Path(scratch))
            Console(width=140, markup=False).print(table_of(title, rates))
            leads += lead_of_auto(title, rates)
    if len(leads) > 1:
        print(f"auto is {statistics.geometric_mean(leads):.2f}× the fastest peers, as a geometric mean")


if __name__ == "__main__":
    main()

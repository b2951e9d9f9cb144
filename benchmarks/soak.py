"""Signals runs at random moments, resumes them, and checks that nothing hangs, leaks or is lost.

python -m benchmarks.soak [--moments 100] [--seed 0]
"""

import argparse
import contextlib
import gc
import importlib
import json
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
import torch

from exptrain import cli
from exptrain.system.process import redirect_output
from exptrain.tracking.store import import_mlflow, open_store

RUN = [
    *("model=custom", "model._target_=benchmarks.workloads.Dropping"),
    *("data=custom", "data.train._target_=benchmarks.workloads.Augmented", "scheduler=cosine", "optimizer=adamw"),
    *("trainer.epochs=12", "trainer.batch_size=16", "trainer.checkpoint_every_steps=2", "trainer.log_every_steps=5"),
]
EXACT = {
    "single": ["strategy=single", "strategy.workers=1"],
    "ddp_cpu": ["strategy=ddp_cpu", "strategy.workers=2"],
    "gloo": ["strategy=ddp_cpu", "strategy.workers=2", "strategy.transport=gloo"],
    "fedavg": ["strategy=fedavg", "strategy.workers=2", "strategy.clients=3"],
    "local_sgd": ["strategy=local_sgd", "strategy.workers=2", "strategy.local_steps=3"],
    "diloco": ["strategy=diloco", "strategy.workers=2", "strategy.local_steps=3"],
    "prefetch": ["strategy=prefetch", "strategy.workers=1"],
}
LOCK_FREE = {name: [f"strategy={name}", "strategy.workers=2"] for name in ("hogwild", "pool")}
SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT)
HANG_SECONDS = 90
PRELOADED = (
    *("torch._dynamo", "matplotlib.figure", "matplotlib.backends.backend_agg", "benchmarks.workloads"),
    *("exptrain.run.start", "exptrain.launch.supervisor", "exptrain.tracking.upload_queue"),
)


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise SystemExit(f"FAILED: {complaint}")


class Command:
    """The command line in a session of its own, forked so that it need not import torch again."""

    def __init__(self, *words: str) -> None:
        self.process = multiprocessing.get_context("fork").Process(target=self._main, args=(words,))
        self.process.start()

    def _main(self, words: tuple[str, ...]) -> None:
        os.setsid()
        redirect_output(Path("commands.log"))
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
        sys.exit(cli.main(words))

    def processes(self) -> list[psutil.Process]:
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, ProcessLookupError):
                if os.getsid(process.pid) == self.process.pid and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def end(self) -> int | None:
        self.process.join(HANG_SECONDS)
        deadline = time.monotonic() + 5
        while (left := self.processes()) and time.monotonic() < deadline:
            time.sleep(0.02)
        for process in left:
            process.kill()
        require(self.process.exitcode is not None, "a command hung")
        require(not left, f"{len(left)} processes outlived their command")
        return self.process.exitcode


def strike(command: Command, chance: random.Random, longest: float) -> str | None:
    """Signals the runner, its whole group or one of its children. Returns what it did, unless the run was over."""
    moment, number = chance.uniform(0.01, longest), chance.choice(SIGNALS)
    whom, pick = chance.choice(["runner", "group", "child", "child"]), chance.random()
    command.process.join(moment)
    if not command.process.is_alive():
        return None
    runner = command.process.pid
    children = [process.pid for process in command.processes() if process.pid != runner]
    whom = "runner" if whom == "child" and not children else whom
    try:
        os.kill(
            children[int(pick * len(children))] if whom == "child" else {"runner": runner, "group": -runner}[whom],
            number,
        )
    except ProcessLookupError:
        return None
    return f"{number.name} to {whom}"


def check_readable(folder: Path) -> None:
    for path in folder.glob("*.json"):
        json.loads(path.read_text())
    for path in folder.rglob("*.pt"):
        torch.load(path, weights_only=True)


def check_result(folder: Path, reference: Path, *, exact: bool) -> None:
    summary, expected = (json.loads((run / "summary.json").read_text()) for run in (folder, reference))
    rows, expected_rows = ([json.loads(line) for line in (run / "metrics.jsonl").open()] for run in (folder, reference))
    trained, due = (sum(rank["samples"] for rank in each["ranks"]) for each in (summary, expected))
    require(
        (summary["steps"], trained) == (expected["steps"], due), f"{folder} trained on {trained} samples, not {due}"
    )
    client = open_store(summary["mlflow"]["tracking_uri"])
    require(
        client.get_run(summary["mlflow"]["run_id"]).info.status == "FINISHED", f"{folder} is not finished in MLflow"
    )
    for name in ("train/loss", "val/loss"):
        points = [(row["step"], row[name]) for row in rows if name in row]
        tracked = sorted((p.step, p.value) for p in client.get_metric_history(summary["mlflow"]["run_id"], name))
        require(tracked == points, f"MLflow's {name} differs from that of {folder}")
        require(not exact or points == [(r["step"], r[name]) for r in expected_rows if name in r], f"{folder}: {name}")
    for name in ("last.pt", "best.pt") if exact else ():
        ours, theirs = (torch.load(run / name, weights_only=True) for run in (folder, reference))
        require(all(torch.equal(ours[key], theirs[key]) for key in theirs), f"{folder / name} differs")


def soak(moments: int, seed: int) -> Counter[str]:
    chance, strikes = random.Random(seed), Counter[str]()
    strategies = list((EXACT | LOCK_FREE).items())
    chance.shuffle(strategies)
    seconds: dict[str, float] = {}
    while strikes.total() < moments:
        name, strategy = strategies[(number := len(list(Path().glob("run*")))) % len(strategies)]
        folder, reference = Path(f"run{number}"), Path(f"unbroken-{name}")
        if name not in seconds:
            began = time.monotonic()
            require(Command(*RUN, *strategy, f"hydra.run.dir={reference}").end() == 0, f"{name} fails unbroken")
            seconds[name] = time.monotonic() - began
        status, done = None, []
        while status != 0:
            has_run = (folder / "summary.json").exists()
            command = Command("resume", str(folder)) if has_run else Command(*RUN, *strategy, f"hydra.run.dir={folder}")
            struck = strike(command, chance, 0.6 * seconds[name]) if strikes.total() < moments else None
            status = command.end()
            require(struck or status == 0, f"{folder} ended with {status} unharmed")
            require(status != 2, f"{folder} was refused after {struck}")
            check_readable(folder)
            if struck:
                strikes[struck] += 1
                done.append(struck)
        require(Command("sync", str(folder)).end() == 0, f"{folder} does not sync")  # Its tracker may have been hit.
        check_result(folder, reference, exact=name in EXACT)
        print(f"{name}: right after {len(done)} signals", flush=True)
    return strikes


def named_memory() -> set[Path]:
    """What multiprocessing and torch make. Other programs may be using /dev/shm meanwhile."""
    return {path for pattern in ("sem.*", "psm_*", "torch_*") for path in Path("/dev/shm").glob(pattern)}


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--moments", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(words)
    torch.set_num_threads(1)
    import_mlflow()
    for module in PRELOADED:
        importlib.import_module(module)
    gc.freeze()
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        before = named_memory()
        try:
            strikes = soak(options.moments, options.seed)
        except SystemExit:
            print(Path("commands.log").read_text()[-3000:])
            raise
        left = named_memory() - before
        time.sleep(1)  # Another program may be just between making a semaphore and unlinking it.
        require(not left & named_memory(), "shared memory was left behind")
    print(*(f"{count:4} {what}" for what, count in sorted(strikes.items())), sep="\n")
    print(f"{strikes.total()} signals: no hang, nothing left behind, every run resumed to the right result")


if __name__ == "__main__":
    main()

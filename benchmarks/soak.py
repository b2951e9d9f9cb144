"""Signals runs at random moments, resumes them, and checks that nothing hangs, leaks or is lost.

python -m benchmarks.soak [RUN ...] [--moments 100] [--seed 0] [--jobs 1] [--no-tracking]
"""

import argparse
import contextlib
import gc
import importlib
import itertools
import json
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch

from benchmarks.soak_runs import COMMON, EXACT, RUNS
from exptrain import cli
from exptrain.storage.folder import RunFolder
from exptrain.system.process import redirect_output
from exptrain.tracking.store import import_mlflow, open_store

SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT)
STAGES = {"start-up": 2, "training": 7, "the end": 1}
"""How often each is aimed at. By the clock alone, most signals would come before the first step."""
SIGNALS_A_SERIES = 8
HANG_SECONDS, COMPILING_SECONDS = 90, 600
PRELOADED = (
    *("torch._dynamo", "matplotlib.figure", "matplotlib.backends.backend_agg"),
    *("exptrain.run.start", "exptrain.launch.supervisor"),
)
PRELOADED_TO_COMPILE = ("torch._inductor.compile_fx", "exptrain.training.speedups.compiled.prepare")
FORK = multiprocessing.get_context("fork")

Strikes = Counter[tuple[str, str]]
"""By stage, and by what was sent to whom."""


def require(condition: object, complaint: str, folder: Path | None = None) -> None:
    if not condition:
        printed = f"{_log_of(folder).read_text()[-3000:]}\n{folder}: " if folder else ""
        raise SystemExit(f"{printed}FAILED: {complaint}")


def _log_of(folder: Path) -> Path:
    return folder.with_suffix(".log")


class Command:
    """The command line in a session of its own, forked so that it need not import torch again."""

    def __init__(self, folder: Path, *words: str) -> None:
        self.folder, self.process = folder, FORK.Process(target=self._main, args=(words,))
        _log_of(folder).touch()
        self.process.start()

    def _main(self, words: tuple[str, ...]) -> None:
        os.setsid()
        redirect_output(_log_of(self.folder))
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
        sys.exit(cli.main(words))

    def processes(self) -> list[psutil.Process]:
        found = []
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error, ProcessLookupError):
                if os.getsid(pid) == self.process.pid and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                    found.append(psutil.Process(pid))
        return found

    def saved_step(self) -> int:
        return max((int(path.stem.removeprefix("step-")) for path in RunFolder(self.folder).checkpoints()), default=0)

    def wait_until(self, condition: Callable[[], bool], seconds: float = HANG_SECONDS) -> None:
        """Or until the command has ended."""
        deadline = time.monotonic() + seconds
        while self.process.is_alive() and not condition():
            if time.monotonic() > deadline:
                self.end(0)
            time.sleep(0.004)

    def end(self, seconds: float = HANG_SECONDS) -> int | None:
        self.process.join(seconds)
        status, deadline = self.process.exitcode, time.monotonic() + 5
        while (left := self.processes()) and time.monotonic() < deadline:
            time.sleep(0.02)
        for process in left:
            with contextlib.suppress(psutil.Error):
                process.kill()
        require(status is not None, "a command hung", self.folder)
        require(not left, f"{len(left)} processes outlived their command", self.folder)
        return status


@dataclass(frozen=True)
class Unbroken:
    """A run that nothing has disturbed, and the seconds that it took in each stage."""

    name: str
    words: list[str]
    folder: Path
    steps: int
    seconds: dict[str, float]


def run_unbroken(name: str, tracking: bool) -> Unbroken:
    words = [*COMMON, *RUNS[name], f"tracking.enabled={tracking}"]
    if is_compiled := "trainer.compile=true" in words:  # So that the times below are those of a program on disk.
        first = Command(folder := Path(f"compiling-{name}"), *words, "trainer.epochs=1", f"hydra.run.dir={folder}")
        require(first.end(COMPILING_SECONDS) == 0, "it fails unbroken", folder)
    began, command = time.monotonic(), Command(folder := Path(f"unbroken-{name}"), *words, f"hydra.run.dir={folder}")
    command.wait_until(lambda: command.saved_step() > 0)
    times = [began, time.monotonic()]
    command.wait_until(lambda: bool(RunFolder(folder).summary()["test"]))
    times.append(time.monotonic())
    require(command.end() == 0, "it fails unbroken", folder)
    summary, spans = RunFolder(folder).summary(), itertools.pairwise([*times, time.monotonic()])
    require(summary["compiled"] == (is_compiled and "step"), f"`compiled` is {summary['compiled']}", folder)
    seconds = {stage: end - start for stage, (start, end) in zip(STAGES, spans, strict=True)}
    return Unbroken(name, words, folder, summary["steps"], seconds)


def wait_for_a_moment(command: Command, unbroken: Unbroken, chance: random.Random) -> str:
    """Returns its stage. Training is measured in steps, so that a busy machine does not move all moments forward."""
    stage, saved = chance.choices(list(STAGES), list(STAGES.values()))[0], command.saved_step()
    step = {"start-up": 0, "training": saved + chance.randint(1, unbroken.steps // 6), "the end": unbroken.steps}[stage]
    command.wait_until(lambda: command.saved_step() >= min(step, unbroken.steps))
    longest = unbroken.seconds[stage] * (4 / unbroken.steps if stage == "training" else 1)
    command.process.join(chance.uniform(0, longest))
    now = command.saved_step()
    return "the end" if now == unbroken.steps else "training" if now > saved else "start-up"


def strike(command: Command, chance: random.Random) -> str | None:
    """Signals the runner, its whole group or one of its children. Returns what it did, unless the run was over."""
    number, whom, pick = chance.choice(SIGNALS), chance.choice(["runner", "group", "child", "child"]), chance.random()
    if not command.process.is_alive():
        return None
    runner = command.process.pid or 0
    children = [process.pid for process in command.processes() if process.pid != runner]
    whom = "runner" if whom == "child" and not children else whom
    target = children[int(pick * len(children))] if whom == "child" else {"runner": runner, "group": -runner}[whom]
    try:
        os.kill(target, number)
    except ProcessLookupError:
        return None
    return f"{number.name} to {whom}"


def check_readable(folder: Path) -> None:
    for path in folder.glob("*.json"):
        json.loads(path.read_text())
    for path in folder.rglob("*.pt"):
        torch.load(path, weights_only=True)


def check_result(folder: Path, unbroken: Unbroken) -> None:
    summary, expected = (RunFolder(run).summary() for run in (folder, unbroken.folder))
    trained, due = (sum(rank["samples"] for rank in each["ranks"]) for each in (summary, expected))
    require((summary["steps"], trained) == (expected["steps"], due), f"{trained} samples, not {due}", folder)
    require(summary["status"] == "finished", f"its status is {summary['status']}", folder)
    require(summary["compiled"] == expected["compiled"], f"`compiled` is {summary['compiled']}", folder)
    if unbroken.name not in EXACT:
        return
    for name in ("train/loss", "val/loss", "test/loss", "norm"):
        require(_points(folder, name) == _points(unbroken.folder, name), f"{name} differs", folder)
    ours, theirs = (_saved_files(run) for run in (folder, unbroken.folder))
    require(ours.keys() == theirs.keys(), f"it holds {sorted(ours)}", folder)
    for name in theirs:
        require(ours[name] == theirs[name], f"{name} differs", folder)


def check_tracked(folder: Path) -> None:
    require(Command(folder, "sync", str(folder)).end() == 0, "it does not sync", folder)  # A tracker may have been hit.
    mlflow = RunFolder(folder).summary()["mlflow"]
    client = open_store(mlflow["tracking_uri"])
    require(client.get_run(mlflow["run_id"]).info.status == "FINISHED", "it is not finished in MLflow", folder)
    for name in ("train/loss", "val/loss"):
        tracked = sorted((point.step, point.value) for point in client.get_metric_history(mlflow["run_id"], name))
        require(tracked == _points(folder, name), f"MLflow's {name} differs", folder)


def _points(folder: Path, name: str) -> list[tuple[int, float]]:
    return [(row["step"], row[name]) for row, _ in RunFolder(folder).metrics() if name in row]


def _saved_files(folder: Path) -> dict[str, Any]:
    """The bits of all weights, and of what hooks saved."""
    files: dict[str, Any] = {path.name: path.read_bytes() for path in folder.glob("artifacts/*.png")}
    for path in (*folder.glob("*.pt"), *folder.glob("weights/*.pt")):
        files[path.name] = {key: value.numpy().tobytes() for key, value in torch.load(path, weights_only=True).items()}
    return files


def run_series(unbroken: Unbroken, moments: int, seed: str) -> Strikes:
    """Starts runs and resumes each to its end, until so many signals have been sent."""
    chance, strikes, numbers = random.Random(seed), Strikes(), itertools.count()
    while (before := strikes.total()) < moments:
        folder, status = Path(f"{unbroken.name}-{seed}-{next(numbers)}"), None
        while status != 0:
            words = (
                ["resume", str(folder)] if RunFolder(folder).is_taken else [*unbroken.words, f"hydra.run.dir={folder}"]
            )
            command = Command(folder, *words)
            stage = wait_for_a_moment(command, unbroken, chance) if strikes.total() < moments else None
            struck = stage and strike(command, chance)
            status = command.end()
            require(struck or status == 0, f"it ended with {status} unharmed", folder)
            require(status != 2, f"it was refused after {struck}", folder)
            check_readable(folder)
            if stage and struck:
                strikes[stage, struck] += 1
        check_result(folder, unbroken)
        if "tracking.enabled=True" in unbroken.words:
            check_tracked(folder)
        print(f"{unbroken.name}: right after {strikes.total() - before} signals", flush=True)
    return strikes


def soak(names: list[str], moments: int, seed: int, jobs: int, *, tracking: bool) -> Strikes:
    count = max(-(-moments // SIGNALS_A_SERIES), min(moments, len(names)))
    portions = [len(range(number, moments, count)) for number in range(count)]
    pool = ProcessPoolExecutor(jobs, FORK)
    try:
        # The compiled runs are the slowest, so they go first.
        names = sorted(names[:count], key=lambda name: not name.startswith("compiled"))
        unbroken = list(pool.map(run_unbroken, names, itertools.repeat(tracking)))
        seeds = (f"{seed}-{number}" for number in range(count))
        return sum(pool.map(run_series, itertools.cycle(unbroken), portions, seeds), Strikes())
    finally:
        pool.shutdown(cancel_futures=True)


def named_memory() -> set[Path]:
    """What multiprocessing and torch make. Other programs may be using /dev/shm meanwhile."""
    return {path for pattern in ("sem.*", "psm_*", "torch_*") for path in Path("/dev/shm").glob(pattern)}


def preload(names: list[str], *, tracking: bool) -> None:
    torch.set_num_threads(1)
    modules = [*PRELOADED, *PRELOADED_TO_COMPILE * any(name.startswith("compiled") for name in names)]
    if tracking:
        import_mlflow()
        modules.append("exptrain.tracking.upload_queue")
    for module in modules:
        importlib.import_module(module)
    gc.freeze()


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("runs", nargs="*", default=list(RUNS), help=", ".join(RUNS))
    parser.add_argument("--moments", type=int, default=100, help="how many signals to send")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1, help="how many runs at a time; each keeps two cores busy")
    parser.add_argument("--tracking", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args(words)
    for name in set(options.runs) - RUNS.keys():
        parser.error(f"{name} is none of {', '.join(RUNS)}")
    preload(options.runs, tracking=options.tracking)
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        before = named_memory()
        strikes = soak(options.runs, options.moments, options.seed, options.jobs, tracking=options.tracking)
        left = named_memory() - before
        time.sleep(1)  # Another program may be just between making a semaphore and unlinking it.
        require(not left & named_memory(), "shared memory was left behind")
    for place in (0, 1):
        counts = Counter(strike[place] for strike in strikes.elements())
        print(", ".join(f"{what}: {count}" for what, count in sorted(counts.items())))
    print(f"{strikes.total()} signals: no hang, nothing left behind, every run resumed to the right result")


if __name__ == "__main__":
    main()

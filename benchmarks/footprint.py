"""The memory that a further worker takes, and that a long sweep's launcher takes.

python -m benchmarks.footprint [workers] [launcher]
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.speed import start

MB = 1 << 20


def workers(scratch: Path) -> None:
    """Summed PSS of the whole command after its first epoch, on Fashion-MNIST as 188 MB of the user's own floats."""
    data = "data=custom", "data.train._target_=benchmarks.workloads.preloaded", "data.train.samples=60000"
    totals = {}
    for count in (2, 20):
        summary = scratch / str(count) / "summary.json"
        words = "strategy=ddp_cpu", f"strategy.workers={count}", "trainer.batch_size=1280", "trainer.epochs=1000"
        command = start(scratch, "exptrain", *data, *words, f"hydra.run.dir={count}")
        while not (summary.exists() and json.loads(summary.read_text())["epochs"]):
            _require_alive(command)
        root = psutil.Process(command.pid)
        totals[count] = sum(process.memory_full_info().pss for process in (root, *root.children(recursive=True))) / MB
        command.terminate()
        command.communicate()
        print(f"{count} workers: {totals[count]:,.0f} MB")
    print(f"each further worker: {(totals[20] - totals[2]) / 18:.0f} MB")


def launcher(scratch: Path) -> None:
    """Resident memory of the launcher and of its tracker through 200 tiny runs."""
    words = "seed=range(200)", "strategy.workers=1", "trainer.epochs=1", "split.train=64", "hydra.sweep.dir=sweep"
    command = start(scratch, "exptrain", "-m", *words)
    for number in (10, 50, 100, 150, 195):
        while not (scratch / "sweep" / str(number)).exists():
            _require_alive(command)
        root = psutil.Process(command.pid)
        tracker = min(root.children(), key=psutil.Process.create_time)
        ours, trackers = (process.memory_info().rss / MB for process in (root, tracker))
        print(f"run {number}: launcher {ours:.0f} MB, tracker {trackers:.0f} MB")
    output = "".join(command.communicate()) + (scratch / "sweep" / "logs" / "tracking.log").read_text()
    receipts = [json.loads(path.read_text())["status"] for path in scratch.glob("sweep/*/tracking.json")]
    delivered, locked = receipts.count("finished"), output.count("is locked")
    print(f"exit {command.returncode}, {delivered} runs delivered, {locked} times 'database is locked'")


def _require_alive(command: subprocess.Popen[str]) -> None:
    time.sleep(0.2)
    if command.poll() is not None:
        sys.exit(command.communicate()[1])


if __name__ == "__main__":
    for name in sys.argv[1:] or ("workers", "launcher"):
        with tempfile.TemporaryDirectory() as folder:
            {"workers": workers, "launcher": launcher}[name](Path(folder))

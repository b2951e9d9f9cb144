"""Large models with Adam: peak memory against a plain loop's and against the estimate, and the folder's size.

python -m benchmarks.large [MODEL ...] [--workers 1 2]
"""

import argparse
import contextlib
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks import large_models
from benchmarks.speed import start

MB, GB = 1 << 20, 1 << 30
MOST_OF_PLAIN, MOST_OFF = 1.3, 0.3
MODELS = [*large_models.WIDTHS, *large_models.NETWORKS]


def peak(command: subprocess.Popen[str]) -> int:
    """The largest sum of PSS over a command's processes."""
    root, most = psutil.Process(command.pid), 0
    while command.poll() is None:
        began = time.process_time()
        with contextlib.suppress(psutil.Error):
            processes = {root, *root.children(recursive=True)}
            total = sum(process.memory_full_info().pss for process in processes)
            if processes == {root, *root.children(recursive=True)}:  # A fork or an exit moves shares between them.
                most = max(most, total)
        time.sleep(max(0.01, 3 * (time.process_time() - began)))  # Linux walks all pages for each reading.
    if command.returncode:
        sys.exit(command.communicate()[1])
    return most


def words_for(name: str, workers: int) -> list[str]:
    strategy = "single" if workers == 1 else "ddp_cpu"
    return [
        *("exptrain", "model=custom", "model._target_=benchmarks.large_models.model", f"+model.name={name}"),
        *("data=custom", "data.train._target_=benchmarks.large_models.data", f"+data.train.name={name}"),
        *("split.val=0", "split.test=0", "tracking.enabled=false", "optimizer=adam", "hydra.run.dir=run"),
        *(f"trainer.epochs={large_models.epochs(name)}", f"trainer.batch_size={large_models.BATCH_SIZE}"),
        *("trainer.checkpoint_every_steps=1", f"strategy={strategy}", f"strategy.workers={workers}"),
    ]


def estimate(scratch: Path, words: list[str]) -> float:
    """As a run tells it that is given no room."""
    refusal = start(scratch, *words, "trainer.memory_gb=0.001").communicate()[1]
    found = re.search(r"needs about ([\d.]+) GB", refusal)
    return float(found[1]) * GB if found else sys.exit(refusal)


def files_too_large(folder: Path, plain: Path) -> list[str]:
    """Beside the tensors of the plain loop's file, a checkpoint holds the config, the losses and the like."""
    limits = dict.fromkeys(folder.glob("*st.pt"), (plain / "weights.pt").stat().st_size)
    limits |= dict.fromkeys(sorted(folder.glob("checkpoints/*"))[-2:], (plain / "state.pt").stat().st_size + MB // 8)
    return [f"{path.name} is too large" for path in folder.rglob("*") if _size(path) > limits.get(path, MB)]


def measure(name: str, counts: list[int], scratch: Path) -> list[str]:
    """Returns the targets that were missed."""
    plain, missed = peak(start(scratch, "benchmarks.large_models", name)), []
    weights, state = (_size(scratch / file) for file in ("weights.pt", "state.pt"))
    print(f"{name}: the plain loop takes {plain / MB:,.0f} MB; its files have {weights:,} and {state:,} bytes")
    for workers in counts:
        estimated = estimate(scratch, words := words_for(name, workers))
        ours, folder = peak(start(scratch, *words)), scratch / "run"
        on_disk = sum({path.stat().st_ino: _size(path) for path in folder.rglob("*")}.values())
        checkpoint = max(map(_size, folder.glob("checkpoints/*")))
        print(
            f"  {workers} worker{'s' * (workers > 1)}: {ours / MB:,.0f} MB, {ours / plain:.2f} times that; "
            f"estimated {estimated / MB:,.0f} MB, {estimated / ours - 1:+.0%}; the folder has {on_disk / MB:,.0f} MB, "
            f"last.pt {_size(folder / 'last.pt'):,} bytes, a checkpoint {checkpoint:,}",
            flush=True,
        )
        faults = files_too_large(folder, scratch) + ["the estimate is off"] * (abs(estimated / ours - 1) > MOST_OFF)
        faults += ["it takes too much memory"] * (name == "large" and ours > MOST_OF_PLAIN * plain)
        missed += [f"{name} on {workers}: {fault}" for fault in faults]
        shutil.rmtree(folder)
    return missed


def _size(path: Path) -> int:
    return path.stat().st_size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS, help=", ".join(MODELS))
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2])
    options, missed = parser.parse_args(), []
    for name in options.models:
        with tempfile.TemporaryDirectory() as scratch:
            missed += measure(name, options.workers, Path(scratch))
    sys.exit("\n".join(missed) or None)


if __name__ == "__main__":
    main()

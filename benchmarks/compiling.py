"""What compiling costs a whole `ddp_cpu` command, by the wall clock, and from which length of run it pays.

python -m benchmarks.compiling [MODEL ...] [--batch-size N]
python -m benchmarks.compiling sweep
"""

import argparse
import json
import math
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.speed import COMPILED, apart, on_two_cores, own, python, run_exptrain
from benchmarks.workloads import WORKLOADS
from exptrain.config.compose import Composer
from exptrain.training.job import build_job
from exptrain.training.speedups.compiled.choice import estimate_step

SAMPLES = 59_904  # No short last batch, for which trainer.compile=true would compile a second program.
JUST_ABOVE, SHORT_RUN, SHORT_REPEATS = 1.01, "trainer.max_steps=10", 5


class Timed(NamedTuple):
    seconds: float
    training: float
    """The seconds between the first logged loss and the last."""


def words_for(name: str, batch_size: int) -> tuple[str, ...]:
    data = own(WORKLOADS[name].model.__name__, WORKLOADS[name].preloaded.__name__, SAMPLES)
    return *data, "strategy=ddp_cpu", f"trainer.batch_size={batch_size}", "optimizer.lr=0.002"


def least_steps(words: tuple[str, ...]) -> float:
    estimate = estimate_step(build_job(Composer(None).compose(words).config.settings, {}))
    return estimate.least_steps(programs=1) if estimate else math.inf


def timed(scratch: Path, *words: str, compiled: bool) -> Timed:
    began = time.perf_counter()
    summary, rows = run_exptrain(scratch, *words)
    seconds, times = time.perf_counter() - began, [row["time"] for row in rows if "train/loss" in row]
    if bool(summary["compiled"]) != compiled:
        raise SystemExit(f"compiled is {summary['compiled']}: {summary['notes']}")
    return Timed(seconds, times[-1] - times[0])


def race(name: str, batch_size: int, scratch: Path) -> None:
    words = words_for(name, batch_size)
    steps = math.ceil(JUST_ABOVE * apart(least_steps, words))
    cold = timed(scratch, *words, f"trainer.max_steps={steps}", compiled=True)
    eager = timed(scratch, *words, f"trainer.max_steps={steps}", "trainer.compile=false", compiled=False)
    cost = (cold.seconds - cold.training) - (eager.seconds - eager.training)
    saving = (eager.training - cold.training) / steps
    warm = statistics.median(
        timed(scratch, *words, SHORT_RUN, "trainer.compile=true", compiled=True).seconds
        - timed(scratch, *words, SHORT_RUN, "trainer.compile=false", compiled=False).seconds
        for _ in range(SHORT_REPEATS)
    )
    print(
        f"{name}, {steps:,} steps: {cold.seconds:.0f} s by default with a cold cache, {eager.seconds:.0f} s eagerly, "
        f"{cold.seconds / eager.seconds:.2f}×. Compiling adds {cost:.0f} s cold and {warm:.1f} s warm, and "
        + (f"pays from {cost / saving:,.0f} steps." if saving > 0 else "never pays."),
        flush=True,
    )


def sweep(batch_size: int, scratch: Path) -> None:
    rates = ",".join(str(number / 1000) for number in range(1, 13))
    words = *words_for("tiny", batch_size), "split.val=0", "split.test=0", "strategy.workers=1", "trainer.compile=true"
    python(scratch, "exptrain", "-m", *words, SHORT_RUN, f"optimizer.lr={rates}", "hydra.sweep.dir=sweep")
    summaries = [json.loads(file.read_text()) for file in scratch.glob("sweep/*/summary.json")]
    compiled = sum(summary["compiled"] == "step" for summary in summaries)
    compiling = sum(any(note.startswith("Compiled") for note in summary["notes"]) for summary in summaries)
    print(f"Of a sweep's {len(summaries)} runs, {compiled} took compiled steps, and {compiling} called the compiler.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=[*COMPILED, "sweep"], metavar="MODEL")
    parser.add_argument("--batch-size", type=int, default=64)
    options = parser.parse_args()
    on_two_cores()
    for name in options.names:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{scratch}/cache"
            if name == "sweep":
                sweep(options.batch_size, Path(scratch))
            else:
                race(name, options.batch_size, Path(scratch))


if __name__ == "__main__":
    main()

"""Freezes a real MLflow server for the middle third of a run. Prints each third's speed, and checks the record.

python -m benchmarks.outage
"""

import itertools
import json
import signal
import statistics
import tempfile
import time
from contextlib import chdir
from pathlib import Path

from benchmarks.speed import start
from exptrain.tracking.store import import_mlflow, open_store
from tests.tracking.servers import MlflowServer

EPOCHS = 45


def main() -> None:
    import_mlflow()
    server, summary = MlflowServer("sqlite:///server.db"), Path("run/summary.json")
    words = "data=fashion_mnist", "strategy=ddp_cpu", "trainer.batch_size=128", f"trainer.epochs={EPOCHS}"
    try:
        server.start()
        command = start(Path.cwd(), "exptrain", *words, f"tracking.uri={server.uri}", "hydra.run.dir=run")
        for epoch, number in ((EPOCHS // 3, signal.SIGSTOP), (2 * EPOCHS // 3, signal.SIGCONT)):
            while command.poll() is None and not (
                summary.exists() and json.loads(summary.read_text())["epochs"] >= epoch
            ):
                time.sleep(0.2)
            server.signal(number)
        command.communicate()
        rows = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
        ends = [row["time"] for row in rows if "val/loss" in row]
        seconds = [after - before for before, after in itertools.pairwise(ends)]
        for third, state in enumerate(("up", "frozen", "up again")):
            typical = statistics.fmean(seconds[third * len(seconds) // 3 : (third + 1) * len(seconds) // 3])
            print(f"server {state}: {54_000 / typical:,.0f} samples/s")
        client, run_id = open_store(server.uri), json.loads(summary.read_text())["mlflow"]["run_id"]
        ours = [(name, row["step"], row[name]) for row in rows for name in row.keys() - {"step", "epoch", "time"}]
        theirs = [
            (n, p.step, p.value) for n in {point[0] for point in ours} for p in client.get_metric_history(run_id, n)
        ]
        verdict = "the same, each once" if sorted(ours) == sorted(theirs) else "OTHERS"
        print(f"{len(ours):,} points in the folder; MLflow has {verdict}")
    finally:
        server.stop()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        main()

"""The paths for systems other than Linux, each in a fresh interpreter that has lost Linux's own calls."""

import os
import re
import subprocess
import sys

import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from exptrain.training.speedups.compiled.choice import HAS_RECENT_TORCH
from tests import mine, plain
from tests.harness import ROOT, Run, assert_close, wait_until

TRAINING = """
import threading
from tests.harness import own, train

TWO = "strategy.workers=2", "trainer.device=cpu", "model.norm=true"
train(*own(), *TWO, "strategy=ddp_cpu", "loader.workers=1", "trainer.compile=true", "hydra.run.dir=shm")
train(*own(), *TWO[:2], "strategy=ddp_gpu", "hydra.run.dir=gloo")
train("data=table", "data.path=rows.parquet", "data.targets=y", "trainer.epochs=1", "hydra.run.dir=table")
threading.Thread(target=threading.Event().wait, daemon=True).start()
train(*own(), *TWO, "strategy=ddp_cpu", "hydra.run.dir=threads")
"""
FAMILY = """
import ctypes
from exptrain.system.process import Child

def stuck(channel):
    channel.send("started")
    mutex = ctypes.create_string_buffer(64)
    for _ in range(2):
        ctypes.PyDLL(None).pthread_mutex_lock(mutex)  # No handler in Python runs while it waits for itself.

def with_a_child(channel):
    (grandchild := Child("grandchild", stuck)).expect()
    stuck(channel)

children = [Child("child", work) for work in (with_a_child, stuck)]
print([child.expect() for child in children], flush=True)
input()
"""


def start(script, **options):
    """torch's libraries would start a thread for each core, which a run's supervisor also tells them not to."""
    one_thread = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-c", f"import tests.system.not_linux\n{script}"]
    return subprocess.Popen(command, env=os.environ | one_thread | {"PYTHONPATH": str(ROOT)}, **options)


def test_runs_give_plain_pytorchs_weights_and_no_thread_comes_before_a_fork():
    pq.write_table(pa.table({"x": range(50), "y": [row / 7 for row in range(50)]}), "rows.parquet")
    assert start(TRAINING).wait() == 0
    assert [Run(folder).summary["workers"] for folder in ("shm", "gloo", "threads")] == [2, 2, 1]
    missing = "Linux" if HAS_RECENT_TORCH else "torch 2.14"
    assert f"The step is not compiled: that needs {missing}" in Run("shm").summary["notes"][0]
    assert "trains in this process" in Run("threads").summary["notes"][0]
    assert "trains in this process" not in Run("table").summary["notes"][0]
    for folder, norm in {"shm": True, "gloo": False, "threads": True}.items():
        assert_close(Run(folder).weights(), plain.fit(plain.fresh(mine.Net, norm=norm), mine.Points()))


def test_children_that_are_stuck_in_c_end_with_their_parent():
    with start(FAMILY, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        family = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
    assert len(family) == 3
    wait_until(lambda: not any(one.is_running() and one.status() != psutil.STATUS_ZOMBIE for one in family), 10)


def test_one_module_knows_what_differs():
    linuxs = re.compile(r'sys\.platform|"/proc/|"/sys/|os\.sched_|memfd_create|CDLL\(None\)|c_function\(')
    knowing = [path.name for path in (ROOT / "exptrain").rglob("*.py") if linuxs.search(path.read_text())]
    assert knowing == ["operating_system.py"]

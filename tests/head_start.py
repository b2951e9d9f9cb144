"""Runs fork from the test process, so what is done here once they need not do again.

Tests that start a fresh interpreter show that a run needs none of it.
"""

import contextlib
import ctypes
import gc
import importlib
import io
import sqlite3
import sys
import tempfile
from pathlib import Path

from filelock import FileLock

from exptrain.data.loading.generators import generators_of
from exptrain.system.files import write_atomically
from exptrain.system.operating_system import c_function
from exptrain.tracking import store

_MODULES = (
    *(
        "exptrain.launch.supervisor",
        "exptrain.run.start",
        "exptrain.inference.saved_run",
        "exptrain.tracking.upload_queue",
    ),
    *("exptrain.sweep.start", "exptrain.sweep.scheduler", "exptrain.sweep.search", "exptrain.data.custom"),
    *("exptrain.data.digits", "exptrain.models.mlp", "exptrain.models.cnn", "tests.mine"),
    *(f"exptrain.strategies.{name}" for name in ("synchronous", "hogwild", "pool", "fedavg", "local_sgd")),
    *("mlflow.store.tracking.sqlalchemy_store", "torch.utils.serialization", "pydantic.type_adapter"),
)
_MADV_COLLAPSE = 25
_HUGE_PAGE = 2**21

make_new_store = store._make_sqlite


def warm_up(template):
    """Imports, and the caches that the libraries fill when they are first used."""
    for name in _MODULES:
        importlib.import_module(name)
    from matplotlib.figure import Figure
    from mlflow import MlflowClient
    from mlflow.entities import Metric

    from exptrain.config.compose import Composer
    from tests.harness import STRATEGIES, own

    for strategy in STRATEGIES.values():
        Composer().compose([*own(), *strategy])
    figure = Figure()
    figure.subplots().plot([0, 1])
    figure.savefig(io.BytesIO(), format="png")
    with tempfile.TemporaryDirectory() as scratch:
        copy_store(template, Path(scratch, "mlflow.db"))
        uri = f"sqlite:///{scratch}/mlflow.db"
        client = MlflowClient(uri, registry_uri=uri)
        run_id = client.create_run("0").info.run_id
        client.log_batch(run_id, [Metric("loss", 1.0, 0, 0)])
        client.log_text(run_id, "", "empty.txt")
        client.search_runs(["0"])
    generators_of(None)
    gc.collect()
    gc.freeze()  # A collection would go through a million objects, and in a child copy their pages.


def copy_store(template, path):
    """MLflow's migrations take two seconds and always give the same file, so they run once for all the tests."""
    with FileLock(template.with_suffix(".lock")):
        if not template.exists():
            make_new_store(template)
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        database.deserialize(template.read_bytes())
        with database:
            database.execute("UPDATE experiments SET artifact_location = ?", [(path.parent / "mlartifacts/0").as_uri()])
        write_atomically(path, database.serialize())


def use_huge_pages():
    """A fork copies an entry for each page, and a run forks ten times. Linux before 6.1 ignores the request."""
    if sys.platform != "linux":
        return
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, rights, _, _, _, *name = line.split()
        start, end = (int(address, 16) for address in span.split("-"))
        if rights == "rw-p" and name in ([], ["[heap]"]) and end - start >= _HUGE_PAGE:
            c_function("madvise")(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _MADV_COLLAPSE)

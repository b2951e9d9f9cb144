"""Unpacks what release 0.1.0 wrote, and asks the same questions of it as were asked of that release.

Each file in `archives/` is a project folder: the data, any modules of the user's, the run in `run/`, and in
`expected/` what the release gave for it. Look inside with `tar tf`. They are never regenerated: when a test here
fails, the code has broken somebody's run.
"""

import contextlib
import io
import json
import multiprocessing
import re
import runpy
import shutil
import sqlite3
import tarfile
import zlib
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

# Every command is forked from this process, so what is imported here need not be imported by each.
import h5py  # noqa: F401
import pandas as pd
import pyarrow.parquet  # noqa: F401
import torchvision

import exptrain
from exptrain import cli
from tests.harness import SHARED, Command

HERE = Path(__file__).parent
ARCHIVES = HERE / "archives"
CASES = SHARED / "cases" / "files"
PLACEHOLDER = b"/@PROJECT@"
"""Stands for the project folder's absolute path, in every text file of an archive."""
STORE, STORE_DUMP = Path("outputs/mlflow.db"), Path("outputs/mlflow.sql")
HDF5_TIME = re.compile(rb"(?<=\x12\0\x08\0{5}\x01\0{3}).{4}", re.DOTALL)
"""The modification time that a virtual data set holds, which would change the file's checksum."""


def unpack(name):
    """Into the working directory, as if the project had always been there. Returns `expected/results.json`."""
    with tarfile.open(ARCHIVES / f"{name}.tar.xz") as archive:
        for member in archive:
            path, content = Path(member.name), archive.extractfile(member).read()
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.replace(PLACEHOLDER, bytes(Path.cwd())))
    if STORE_DUMP.exists():
        with contextlib.closing(sqlite3.connect(STORE)) as store:
            store.executescript(STORE_DUMP.read_text())
    return json.loads(Path("expected/results.json").read_text())


def copy_case(name):
    """Puts a shared case's data into the working directory. Returns a checksum of the data that its script made."""
    for file in (CASES / name).rglob("*"):
        if file.is_file():
            copy = file.relative_to(CASES / name)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
    before = files_here()
    if Path("make.py").exists():
        runpy.run_path("make.py")
    for number, part in enumerate(sorted(Path().glob("sales/*/*.parquet"))):  # pyarrow names them at random.
        part.rename(part.with_name(f"part-{number}.parquet"))
    for file in Path().glob("all.h5"):
        file.write_bytes(HDF5_TIME.sub(bytes(4), file.read_bytes()))
    made = sorted(file for file in files_here() - before if file.suffix != ".xlsx")  # A workbook holds its date.
    return zlib.crc32(b"".join(file.read_bytes() for file in made))


def files_here():
    return {path for path in Path().rglob("*") if path.is_file()}


def accept_any_cifar10():
    """torchvision takes only the published files, which have 170 MB."""
    torchvision.datasets.cifar.check_integrity = lambda *_: True


def forked(function, *arguments):
    """Keeps the modules that a project or an exported model brings out of the test process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), accept_any_cifar10) as pool:
        return pool.submit(function, *arguments).result()


def finish(*words):
    command = Command(*words, before=accept_any_cifar10)
    assert command.wait() == 0, command.output


def printed(*words):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert cli.main(list(words)) == 0
    return output.getvalue()


def use_best_model(source, output):
    """Predicts into `output`. Returns the weights that `load` gives, and the metrics that `evaluate` prints."""
    weights = {name: tensor.numpy() for name, tensor in exptrain.load("run").state_dict().items()}
    metrics = json.loads(printed("evaluate", "run"))
    printed("predict", "run", source, "--output", output)
    return weights, metrics


def ranking():
    """The sweep's runs as `compare` orders them, each with its best value."""
    return [[Path(run["dir"]).name, run["best"]["value"]] for run in json.loads(printed("compare", "run", "--json"))]


def served(model, rows):
    import mlflow

    return mlflow.pyfunc.load_model(model).predict(pd.read_csv(rows, dtype=str, keep_default_na=False))


def stored_runs():
    """By MLflow's id: the status, the parent, the history of `val/loss` and the artifacts of each run in the store."""
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{STORE.absolute()}")
    runs = client.search_runs([client.get_experiment_by_name("exptrain").experiment_id])
    return {
        run.info.run_id: {
            "status": run.info.status,
            "parent": run.data.tags.get("mlflow.parentRunId"),
            "val/loss": sorted([m.step, m.value] for m in client.get_metric_history(run.info.run_id, "val/loss")),
            "artifacts": sorted(artifact.path for artifact in client.list_artifacts(run.info.run_id)),
        }
        for run in runs
    }

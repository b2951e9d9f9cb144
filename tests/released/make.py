"""A record of how `archives/` was made, with commit 8e02c1b. Do not run it again.

An archive that later code had written would no longer show that users' runs still work. The command was
`python -m tests.released.make`, in a checkout of that commit.
"""

import contextlib
import io
import json
import os
import pickle
import platform
import re
import shlex
import shutil
import sqlite3
import sys
import tarfile
import tempfile
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import torch
from PIL import Image

from tests import conftest, head_start  # noqa: F401  The tests' environment and imports.
from tests.harness import ROOT, Command, Run
from tests.released import frozen
from tests.released.frozen import ARCHIVES, CASES, HERE, PLACEHOLDER, STORE, STORE_DUMP, finish, forked

COMMON = "trainer.precision=fp64 trainer.epochs=2 trainer.batch_size=8 tracking.enabled=false"
USERS_CODE = """\
import os
import signal

import torch
from torch import nn


class Points(torch.utils.data.Dataset):
    def __init__(self, path, noise=0.0):
        self.y, self.x = torch.load(path)[::-1]
        self.noise = noise

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        return self.x[row] + self.noise * torch.rand(4, dtype=torch.float64), self.y[row]


def tensors(path):
    return torch.utils.data.TensorDataset(*torch.load(path))


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ((x.clone(), int(y)) for x, y in zip(*torch.load("a.pt")))


class Net(nn.Sequential):
    def __init__(self, norm=False, dropout=0.0):
        middle = nn.BatchNorm1d(6) if norm else nn.Identity()
        super().__init__(nn.Linear(4, 6), middle, nn.Tanh(), nn.Dropout(dropout), nn.Linear(6, 3))
        self.calls = 0

    def forward(self, x):
        self.calls += self.training
        if self.calls == 11 and "SIGNAL_TO_SEND" in os.environ:
            os.killpg(0, getattr(signal, os.environ["SIGNAL_TO_SEND"]))
        return super().forward(x)
"""


def random():
    return np.random.default_rng(0)


def images(folder, count, *shape):
    Path(folder).mkdir(parents=True)
    draw = np.random.default_rng(list(folder.encode()))
    for number in range(count):
        Image.fromarray(draw.integers(0, 256, shape, np.uint8)).save(f"{folder}/{number}.png")


def digits():
    images("new", 3, 8, 8)


def mnist():
    images("new", 3, 28, 28)
    Path("mnist").mkdir()
    draw = random()
    for part, count in (("train", 40), ("t10k", 8)):
        pixels = draw.integers(0, 256, (count, 7, 7)).repeat(4, 1).repeat(4, 2)
        for kind, values in (("images-idx3", pixels), ("labels-idx1", np.arange(count) % 2)):
            header = bytes([0, 0, 8, values.ndim]) + np.array(values.shape, ">u4").tobytes()
            Path(f"mnist/{part}-{kind}-ubyte").write_bytes(header + values.astype(np.uint8).tobytes())


def cifar10():
    images("new", 2, 32, 32, 3)
    (folder := Path("cifar-10-batches-py")).mkdir()
    draw = random()
    for name in (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"):
        pixels = draw.integers(0, 256, (4, 192), np.uint8).repeat(16, 1)
        (folder / name).write_bytes(pickle.dumps({"data": pixels, "labels": [0, 1] * 2}))
    (folder / "batches.meta").write_bytes(pickle.dumps({"label_names": ["cat", "ship"]}))


def image_folder():
    for name in ("cat", "dog"):
        images(f"photos/{name}", 15, 8, 8, 3)


def superres():
    images("photos", 10, 16, 16, 3)
    images("new", 2, 6, 6, 3)


def sample_files():
    Path("samples").mkdir()
    for number, signal in enumerate(random().normal(size=(40, 2, 12))):
        np.savez(f"samples/{number}.npz", x=signal, y=signal.mean(1))


def hdf5():
    with h5py.File("rows.h5", "w") as file:
        file["x"], file["y"] = random().normal(size=(50, 5, 3)).astype("f4"), np.arange(50) % 3


def table():
    draw = random()
    rows = pd.DataFrame(
        {
            "day": pd.date_range("2026-01-01", periods=60).strftime("%d.%m.%Y"),
            "weight (kg)": draw.normal(5, 1, 60).round(3),
            "legs": draw.integers(2, 9, 60),
            "colour": draw.choice(["grün", "weiß", "bräunlich", None], 60),
            "kind": draw.choice(["Kätzchen", "Hund", "Möwe"], 60),
        }
    )
    rows.loc[1, "weight (kg)"] = np.nan
    rows.to_csv("rows.csv", index=False)
    rows.to_csv("excel.csv", index=False, sep=";", decimal=",", encoding="cp1252")


def gossip():
    table()
    shutil.copytree(HERE / "gossip", ".", dirs_exist_ok=True)


def timeseries():
    days, draw = pd.date_range("2026-01-01", periods=60), random()
    sites = [pd.DataFrame({"date": days, "site": site, "heat": draw.normal(size=60).round(2)}) for site in "ab"]
    rows = pd.concat(sites)
    rows.assign(load=(rows.heat.cumsum() + 20).round(2)).to_csv("load.csv", index=False)


def trees():
    lines = (f"({n % 3} ({n % 2} Word{n % 5}) (1 (0 café) ({n % 3} w{n % 7})))" for n in range(40))
    Path("trees.txt").write_text("\n".join(lines))


def custom():
    Path("users_code.py").write_text(USERS_CODE)
    draw = random()
    for name, count in (("a", 80), ("b", 30)):
        x = torch.from_numpy(draw.normal(size=(count, 4)))
        torch.save([x, x[:, :3].argmax(1)], f"{name}.pt")
    np.save("new.npy", draw.normal(size=(5, 4)))


CUSTOM = "model=custom model._target_=users_code.Net data=custom"
NOISY = f"{CUSTOM} data.train._target_=users_code.Points data.train.path=a.pt data.train.noise=0.1 model.dropout=0.2"
TABLE = "data=table data.path=rows.csv data.targets=kind model.hidden=4"
RUNS = {  # The data, the overrides, and the input and output of `predict`.
    "digits-mlp-single": (
        digits,
        "model.hidden=[4,4] model.dropout=0.2 split.train=80 strategy.workers=1 scheduler=step scheduler.step_size=1 "
        "scheduler.gamma=0.7 trainer.freeze=hidden.0 optimizer.param_groups.head.params=output "
        "optimizer.param_groups.head.lr=0.1",
        "new predicted.csv",
    ),
    "mnist-cnn-batchnorm-ddp_cpu": (
        mnist,
        "data=mnist data.path=mnist data.augment=[RandomHorizontalFlip] model=cnn model.channels=[2,2] model.hidden=4 "
        "model.batch_norm=true strategy=ddp_cpu strategy.workers=2 optimizer=sgd",
        "new predicted.csv",
    ),
    "cifar10-torchvision-prefetch": (
        cifar10,
        "data=cifar10 data.path=cifar-10-batches-py model=torchvision model.name=mobilenet_v3_small "
        "model.arguments={width_mult:0.05} trainer.freeze=features strategy=prefetch strategy.workers=1",
        "new predicted.csv",
    ),
    "image_folder-cnn-ddp_gpu": (
        image_folder,
        "data=image_folder data.path=photos data.augment=[RandomHorizontalFlip] model=cnn model.channels=[2] "
        "model.hidden=4 strategy=ddp_gpu strategy.workers=2 trainer.device=cpu optimizer=adam",
        "photos/cat predicted.csv",
    ),
    "superres-espcn-local_sgd": (
        superres,
        "data=superres data.path=photos data.scale=2 data.patch=4 model=espcn model.channels=[3,2] "
        "strategy=local_sgd strategy.workers=2 strategy.local_steps=2 optimizer=adam",
        "new predicted",
    ),
    "files-conv1d-diloco": (
        sample_files,
        "data=files data.path=samples model=conv1d model.channels=[3] strategy=diloco strategy.workers=2 "
        "strategy.local_steps=2 optimizer=adamw",
        "samples predicted.csv",
    ),
    "hdf5-rnn-hogwild": (
        hdf5,
        "data=hdf5 data.path=rows.h5 model=rnn model.hidden=3 strategy=hogwild strategy.workers=1 optimizer=adam",
        "rows.h5 predicted.csv",
    ),
    "table-mlp-ddp_cpu-sliced": (
        table,
        "data=table data.path=excel.csv data.targets=kind model.hidden=8 strategy=ddp_cpu strategy.workers=2 "
        "optimizer=adam optimizer.lr=0.01 scheduler=cosine optimizer.param_groups.biases.params=*.bias "
        "optimizer.param_groups.biases.lr=0.05",
        "excel.csv predicted.csv",
    ),
    "table-mlp-gossip": (
        gossip,
        f"{TABLE} +strategy=gossip strategy.workers=3 strategy.local_steps=1",
        "rows.csv predicted.csv",
    ),
    "timeseries-dlinear-auto": (
        timeseries,
        "data=timeseries data.path=load.csv data.time=date data.group=site data.targets=load data.window=6 "
        "data.horizon=2 model=dlinear model.kernel=3 strategy=auto strategy.workers=2 scheduler=plateau "
        "scheduler.patience=0 scheduler.threshold=0.9 scheduler.factor=0.5",
        "load.csv predicted.csv",
    ),
    "trees-tree_lstm-pool": (
        trees,
        "data=trees data.path=trees.txt model=tree_lstm model.embedding=3 model.hidden=3 model.sparse=true "
        "strategy=pool strategy.workers=1 optimizer=adagrad",
        "trees.txt predicted.csv",
    ),
    "list-custom-fedavg": (
        custom,
        f"{CUSTOM} data.train=[{{_target_:users_code.Points,path:a.pt}},{{_target_:users_code.tensors,path:b.pt}}] "
        "strategy=fedavg strategy.workers=2",
        "new.npy predicted.csv",
    ),
    "list-chronological-fedavg": (
        custom,
        f"{CUSTOM} data.train=[{{_target_:users_code.Points,path:a.pt}},{{_target_:users_code.tensors,path:b.pt}}] "
        "split=chronological strategy=fedavg strategy.workers=2",
        "new.npy predicted.csv",
    ),
    "stream-custom-pool-sync": (
        custom,
        f"{CUSTOM} data.train._target_=users_code.Stream strategy=pool strategy.workers=1 strategy.update=sync",
        "new.npy predicted.csv",
    ),
    "interrupted-SIGTERM": (
        custom,
        f"{NOISY} model.norm=true strategy=ddp_cpu strategy.workers=2 optimizer=adamw scheduler=onecycle "
        "trainer.epochs=3",
        "new.npy predicted.csv",
    ),
    "interrupted-SIGKILL": (
        custom,
        f"{NOISY} strategy=ddp_cpu strategy.workers=2 strategy.transport=gloo trainer.checkpoint_every_steps=3 "
        "trainer.clip_grad_norm=0.5 trainer.epochs=3",
        "new.npy predicted.csv",
    ),
}
CASE_INPUTS = {  # The cases that train, and the input of `predict`.
    "category-as-date": "races.csv",
    "decimal-comma-parquet": "train.csv",
    "dim-images": "cells/dim",
    "eval-part": "parts/eval.csv",
    "headerless-wrong-target": "rows.csv",
    "label-full-stop": "parts/b.csv",
    "label-loses-letter": "pupils.csv",
    "partitioned-parquet": "spark/part-0.parquet",
    "trend-default-model": "price.csv",
    "uint8-hdf5": "pixels.h5",
    "virtual-hdf5": "all.h5",
}


def snapshot(leave_out=()):
    """The project's files, without a trace of this machine."""
    files = {}
    for path in sorted(frozen.files_here() - set(leave_out)):
        if path == STORE:
            with contextlib.closing(sqlite3.connect(STORE)) as store:
                files[STORE_DUMP] = "\n".join(store.iterdump()).replace("'root'", "'user'").encode()
        elif path.name not in ("curves.png", "comparison.png") and not re.match(r"command-|.*__pycache__", str(path)):
            files[path] = path.read_bytes()
    for path, content in files.items():
        if path.suffix != ".pt":
            content = content.replace(bytes(Path.cwd()), PLACEHOLDER).replace(platform.platform().encode(), b"Linux")
            files[path] = content = content.replace(os.fsencode(sys.prefix), b"/venv")
        if path.name == ".lock":
            files[path] = content.replace(f'"{platform.node()}"'.encode(), b'"another-machine"')
        traces = (ROOT, Path.home(), sys.prefix, Path.cwd().name)
        assert not [trace for trace in traces if os.fsencode(trace) in content], path
    return files


def pack(name, files, results):
    files = files | {Path("expected/results.json"): json.dumps(results, indent=1).encode()}
    with tarfile.open(ARCHIVES / f"{name}.tar.xz", "x:xz") as archive:
        for path, content in files.items():
            member = tarfile.TarInfo(str(path))
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def freeze_run(name, files, source, output, resume, **results):
    _, metrics = forked(frozen.use_best_model, source, output)
    files |= {"expected" / path: path.read_bytes() for path in frozen.files_here() if path.parts[0] == output}
    finish("resume", "run", *resume)
    files |= {Path("expected", file): Path("run", file).read_bytes() for file in ("best.pt", "last.pt")}
    run = Run("run")
    results |= {"evaluate": metrics, "predict": [source, output], "resume": resume, "steps": run.summary["steps"]}
    pack(name, files, results | {"val/loss": run.series("val/loss")})


def make_run(name):
    make_data, words, predict = RUNS[name]
    make_data()
    words = [*dict(word.split("=", 1) for word in f"{COMMON} {words} hydra.run.dir=run".split()).items()]
    words = [f"{key}={value}" for key, value in words]
    if is_interrupted := name.startswith("interrupted"):
        command = Command(*words, before=lambda: os.environ.update(SIGNAL_TO_SEND=name.split("-")[1]))
        assert command.wait() in (143, -9), command.output
    else:
        finish(*words)
    freeze_run(name, snapshot(), *predict.split(), [] if is_interrupted else ["trainer.epochs=4"])


def make_case(name):
    case = name.removeprefix("case-")
    checksum, data = frozen.copy_case(case), frozen.files_here()
    commands = [shlex.split(command) for command in re.split("&&|;", (CASES / case / "command").read_text())]
    words = next(command[1:] for command in commands if "hydra.run.dir=run" in command)
    words = [word for word in words if not word.startswith("trainer.epochs")]
    finish(*words, "trainer.epochs=2", "trainer.precision=fp64", "model.hidden=4", "strategy.workers=1")
    resume = ["trainer.epochs=4"]
    freeze_run(name, snapshot(data), CASE_INPUTS[case], "predicted.csv", resume, case=case, made=checksum)


def make_sweep(name):
    table()
    words = [*COMMON.split()[:-1], *TABLE.split(), "strategy.workers=1", "hydra.launcher.cores=1"]
    if name == "grid":
        words, resume = [*words, "optimizer=sgd,adam"], ["trainer.epochs=4"]
    else:
        words += ["tracking.enabled=false", "search.trials=2", "optimizer.lr=log(1e-3,1e-1)", "optimizer=sgd,adam"]
        resume = ["search.trials=3"]
    finish("-m", *words, "hydra.sweep.dir=run")
    files, results = snapshot(), {"resume": resume, "compare": forked(frozen.ranking)}
    if name == "grid":
        results["store"] = forked(frozen.stored_runs)
    finish("resume", "run", *resume)
    files |= {Path("expected", path.parent.name, "last.pt"): path.read_bytes() for path in Path().glob("run/*/last.pt")}
    if name == "grid":
        results["store after resuming"] = forked(frozen.stored_runs)
    pack(name, files, results | {"compare after resuming": forked(frozen.ranking)})


def make_export(name):
    table()
    Path("exported_net.py").write_text(
        "import torch\n\n\nclass Net(torch.nn.Linear):\n"
        "    def __init__(self, input_shape):\n        super().__init__(*input_shape, 3)\n"
    )
    model = "model=custom model._target_=exported_net.Net model.input_shape=from_data"
    finish(*COMMON.split(), *TABLE.split()[:-1], *model.split(), "hydra.run.dir=run")
    finish("export", "run", "--output", "model")
    shutil.rmtree("run")
    Path("exported_net.py").unlink()
    files, answer = snapshot(), forked(frozen.served, "model", "rows.csv")
    pack(name, files | {Path("expected/predicted.csv"): answer.to_csv(index=False).encode()}, {})


def make_slurm_job(name):
    from exptrain.sweep.slurm_job import SlurmJob

    job = SlurmJob(Path("run"), 1, ["0"], 100, 120)
    pack(name, {Path("job.pkl"): pickle.dumps(job)}, vars(job) | {"path": "run"})


def main():
    makers = dict.fromkeys(RUNS, make_run) | {f"case-{case}": make_case for case in CASE_INPUTS}
    makers |= {"grid": make_sweep, "search": make_sweep, "export": make_export, "slurm-job": make_slurm_job}
    for module in head_start._MODULES[:-4]:
        if module != "tests.mine":  # An export would carry it along.
            __import__(module)
    for name, make in makers.items():
        if not (ARCHIVES / f"{name}.tar.xz").exists():
            with tempfile.TemporaryDirectory(prefix="project-") as folder, contextlib.chdir(folder):
                make(name)


if __name__ == "__main__":
    main()

"""What a checkpoint takes of memory and of the disk."""

import errno
import os
import re
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import exptrain
from exptrain.storage.folder import RunFolder
from exptrain.training.checkpoint import Checkpointer
from exptrain.training.weights import sharing_with
from tests import mine, plain
from tests.harness import STRATEGIES, Run, assert_close, killed_and_resumed, own, refusal, train, under

BOOKKEEPING = 20_000
"""Bytes, for the config, the losses and the like."""


class Wide(nn.Sequential):
    def __init__(self, width=200, tied=False):
        layers = [nn.Linear(*sizes) for sizes in [(6, width), (width, width), (width, width), (width, 3)]]
        super().__init__(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2], nn.Tanh(), layers[3])
        if tied:
            layers[2].weight = layers[1].weight


def wide(*more):
    return [*own(), f"model._target_={__name__}.Wide", "optimizer=adam", "optimizer.lr=0.001", *more]


def size_in_torchs_file(value):
    with Path("own.pt").open("wb") as file:
        torch.save(value, file)
        return file.tell()


def bytes_on_disk(*folders):
    statuses = [path.stat() for folder in folders for path in Path(folder).rglob("*.pt")]
    return sum({status.st_ino: status.st_size for status in statuses}.values())


@under("single", "ddp_cpu")
def test_the_folder_holds_each_tensor_once_where_it_can(strategy):
    run = train(*wide(*strategy, "+model.tied=true", "trainer.best=last", "trainer.checkpoint_every_steps=7"))
    model = plain.fresh(Wide, tied=True)
    plain.fit(model, mine.Points(), optimizer := torch.optim.Adam(model.parameters(), 0.001))
    weights = size_in_torchs_file(model.state_dict())
    state = size_in_torchs_file([model.state_dict(), optimizer.state_dict()])

    assert_close(run.weights(), model)
    assert (run.dir / "best.pt").samefile(run.dir / "last.pt")
    assert (run.dir / "last.pt").stat().st_size <= weights
    assert [path.stat().st_size < state + BOOKKEEPING for path in RunFolder(run.dir).checkpoints()] == [True, True]
    assert bytes_on_disk(run.dir) < weights + 2 * (state + BOOKKEEPING)
    assert not list(run.dir.rglob("*.tmp"))


def test_a_local_mlflow_store_takes_no_further_room_and_outlives_the_folder():
    from mlflow import MlflowClient

    run = train(*wide("strategy.workers=1", "tracking.enabled=true", "trainer.epochs=1"))
    exptrain.resume(run.dir, "trainer.epochs=2", quiet=True)
    assert bytes_on_disk(".") == bytes_on_disk(run.dir)
    mlflow, weights = run.summary["mlflow"], run.weights()
    shutil.rmtree(run.dir)
    artifacts = Run(MlflowClient(mlflow["tracking_uri"]).download_artifacts(mlflow["run_id"], ""))
    assert_close(artifacts.weights(), weights, 0)
    assert artifacts.weights("checkpoints/last.pt")["step"] == 14


def test_a_file_system_without_hard_links_gets_copies(monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    monkeypatch.setattr(os, "link", refuse)
    run = train(*wide("strategy.workers=1", "trainer.best=last"))
    assert not (run.dir / "best.pt").samefile(run.dir / "last.pt")
    assert_close(run.weights("best.pt"), run.weights(), 0)


def test_only_tensors_of_the_same_bits_are_shared():
    best = {"same": torch.tensor([torch.nan, 1]), "zero": torch.tensor(0.0), "flags": torch.tensor([True]), "text": "a"}
    last = {"same": best["same"].clone(), "zero": torch.tensor(-0.0), "flags": torch.tensor([False]), "text": "b"}
    assert [name for name, value in sharing_with(best, last).items() if value is last[name]] == ["same"]


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="the system tells no peak of memory")
@pytest.mark.parametrize(("name", "copies"), [("single", 0), ("ddp_cpu", 1), ("gloo", 0), ("local_sgd", 1)])
def test_saving_takes_at_most_one_copy_of_the_optimizers_state(monkeypatch, name, copies):
    def peak():
        return int(re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) << 10

    def measured(checkpointer, save=Checkpointer.save):
        Path("/proc/self/clear_refs").write_text("5")
        before = peak()
        save(checkpointer)
        mine.note(journal, growth=peak() - before)

    journal = Path("journal").absolute()
    monkeypatch.setattr(Checkpointer, "save", measured)
    run = train(*wide(*STRATEGIES[name], "+model.width=1500", "trainer.epochs=1", "data.train.count=32"))
    weights = (run.dir / "last.pt").stat().st_size
    assert max(note["growth"] for note in mine.notes(journal)) < (2 * copies + 0.75) * weights


def test_more_kinds_of_optimizer_state_than_workers_resume_to_plain_pytorchs_weights():
    run = killed_and_resumed(*wide("strategy=ddp_cpu", "strategy.workers=2", "+optimizer.amsgrad=true"))
    model = plain.fresh(Wide)
    assert_close(run.weights(), plain.fit(model, mine.Points(), torch.optim.Adam(model.parameters(), amsgrad=True)))


def test_files_that_a_crash_left_half_written_hold_nothing_up():
    run = train(*wide("strategy.workers=1", "trainer.epochs=1"))
    for kind in ("checkpoint", "best.pt", "last.pt"):
        (run.dir / f".{kind}.draft.tmp").write_bytes(b"PK")
    exptrain.resume(run.dir, "trainer.epochs=2", "trainer.timeout=30", quiet=True)
    assert_close(run.weights(), train(*wide("strategy.workers=1")).weights(), 0)
    assert not list(run.dir.rglob("*.tmp"))


def test_a_disk_that_is_too_small_is_refused_before_training(monkeypatch):
    def leave_free(room):
        monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=room))

    usage = shutil.disk_usage(".")
    words = wide("strategy.workers=1", "trainer.checkpoint_every_steps=3")
    left = bytes_on_disk((first := train(*words)).dir)
    leave_free(left)  # The next checkpoint is whole before the oldest goes.
    assert "hydra.run.dir" in refusal(*words, "hydra.run.dir=refused")
    assert not Path("refused").exists()
    assert exptrain.resume(first.dir, "trainer.epochs=3", quiet=True)["epochs"] == 3
    leave_free(2 * left)
    assert train(*words).summary["status"] == "finished"
    assert "hydra.run.dir" in refusal(*words, "strategy=local_sgd", "strategy.learners=4")

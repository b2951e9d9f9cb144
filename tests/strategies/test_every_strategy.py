"""What holds under every strategy."""

import itertools
import multiprocessing
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from torch.utils.data import Dataset

import exptrain
from tests import mine
from tests.harness import own, train, under


def seen(stage):
    return [note for note in mine.notes("seen") if note["stage"] == stage]


@under(always=True)
def test_each_sample_is_trained_on_once_an_epoch_and_validated_once(strategy):
    run = train(*own(), *strategy, "model.journal=seen", "trainer.shuffle=true")
    rows = [row for note in seen("train") for row in note["rows"]]
    assert sorted(rows[:101]) == sorted(rows[101:]) == list(range(101))
    assert sum(rank["samples"] for rank in run.summary["ranks"]) == 202

    # The trial before training validates a few samples too, and `fedavg` validates its clients.
    notes = list(itertools.dropwhile(lambda note: note["stage"] != "train", mine.notes("seen")))
    validated = [row for note in notes if note["stage"] == "eval" for row in note["rows"]]
    assert sorted(validated[-23:]) == list(range(23))
    assert len(validated) == 2 * 23 * (2 if "strategy=fedavg" in strategy else 1)


@under()
def test_the_second_epoch_has_another_order(strategy):
    train(*own(), *strategy, "strategy.workers=1", "model.journal=seen", "trainer.shuffle=true")
    rows = [row for note in seen("train") for row in note["rows"]]
    assert rows[:101] != rows[101:] != sorted(rows[101:])


@under()
def test_augmentation_never_repeats_a_stream_and_does_not_depend_on_the_workers(strategy):
    def draws(*words):
        Path("seen").unlink(missing_ok=True)
        train(*own(data="Drawing"), *words, "model.journal=seen")
        return sorted(draw for note in seen("train") for x in note["x"] for draw in x[1:])

    ours = draws(*strategy)
    assert len(set(ours)) == 2 * 101 * 5
    assert ours == draws("strategy.workers=1")


@under()
def test_the_best_model_is_the_one_that_was_validated_and_tested(strategy):
    words = ["data.test._target_=tests.mine.Points", "data.test.seed=2", "optimizer.lr=0.5", "trainer.epochs=40"]
    run = train(*own(), *strategy, *words, "trainer.patience=2")
    losses, summary = run.series("val/loss"), run.summary
    assert summary["best"]["value"] == min(losses)
    assert summary["best"]["epoch"] == losses.index(min(losses)) + 1 == summary["epochs"] - 2
    model = exptrain.load(run.dir)
    for name, data in (("val", mine.Points(23, 1)), ("test", mine.Points(seed=2))):
        scores = model(data.x)
        assert summary[name]["loss"] == pytest.approx(
            torch.nn.functional.cross_entropy(scores, data.y).item(), abs=1e-9
        )
        assert summary[name]["accuracy"] == pytest.approx((scores.argmax(1) == data.y).double().mean().item())


@under()
def test_a_scheduler_advances_once_an_epoch(strategy):
    run = train(*own(), *strategy, "scheduler=step", "scheduler.step_size=1", "trainer.epochs=3")
    assert run.series("lr") == pytest.approx([0.02, 0.002, 0.0002])


@under()
def test_frozen_unused_and_tied_parameters_and_constant_buffers_stay_so(strategy):
    run = train(*own("Awkward"), *strategy, "optimizer=adamw")
    torch.manual_seed(0)
    before, after = mine.Awkward().double().state_dict(), run.weights()
    changed = {name.partition(".")[0] for name in before if not torch.equal(before[name], after[name])}
    assert changed == {"first", "last", "tied", "twin", "rare"}
    assert torch.equal(after["tied.weight"], after["twin.weight"])


@under()
def test_no_freeze_after_the_parent_has_used_threads(strategy):
    torch.set_num_threads(2)
    try:
        assert (torch.ones(1500, 1500) @ torch.ones(1500, 1500)).exp().sum() > 0
        run = train(
            *own(), *strategy, "strategy.workers=2", "model.width=20000", "trainer.epochs=1", "trainer.timeout=30"
        )
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)
    assert run.summary["status"] == "finished"


class Opened(Dataset):
    """Opens its files before the fork. Seek and read would interleave if processes shared a position."""

    def __init__(self):
        self.hdf5, self.raw = h5py.File("rows.h5"), Path("rows.bin").open("rb", buffering=0)  # noqa: SIM115

    def __len__(self):
        return 400

    def __getitem__(self, row):
        self.raw.seek(8 * row)
        x = self.hdf5["x"][row]
        assert np.frombuffer(self.raw.read(8), np.int64)[0] == x[0] == row
        return x / 1000, row % 3


@under(but=["single"])
def test_each_process_has_its_own_file_handles(strategy):
    np.arange(400).tofile("rows.bin")
    with h5py.File("rows.h5", "w") as file:
        file.create_dataset("x", data=np.arange(400.0).repeat(6).reshape(-1, 6), chunks=(4, 6), compression="gzip")
    run = train(*strategy, "trainer.epochs=2", "split.val=0", "split.test=0", model=mine.Net(), data=Opened())
    assert sum(rank["samples"] for rank in run.summary["ranks"]) == 800


@under("ddp_cpu")
def test_without_usable_dev_shm_the_run_goes_through_gloo(strategy, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(type(multiprocessing.get_context("fork")), "Semaphore", full)
    assert train(*own(), *strategy).summary["transport"] == "gloo"
    with pytest.raises(exptrain.ConfigError, match="shm-size"):
        train(*own(), *strategy, "strategy.transport=shm")

import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests import mine
from tests.harness import Run, own, refusal, train


def test_the_main_command_from_a_fresh_interpreter():
    command = [sys.executable, "-m", "exptrain", "+strategy=ddp_cpu", "strategy.workers=2"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    for shown in ("1,437 train", "50,826 parameters", "2 workers", "epoch 10", "test/accuracy", "wait", "exptrain ui"):
        assert shown in done.stdout
    assert "\x1b" not in done.stdout

    (folder,) = Path("outputs").glob("2*/*")
    summary = Run(folder).summary
    assert summary["test"]["accuracy"] >= 0.95
    expected = {"format": 1, "status": "finished", "error": None, "strategy": "ddp_cpu", "workers": 2, "steps": 230}
    assert expected.items() <= summary.items()
    assert summary["mlflow"]["tracking_uri"] == f"sqlite:///{Path.cwd()}/outputs/mlflow.db"
    assert summary["mlflow"]["run_id"] in done.stdout
    assert {"rank", "samples", "load_s", "compute_s", "wait_s"} == summary["ranks"][1].keys()
    assert yaml.safe_load((folder / "config.yaml").read_text())["strategy"]["workers"] == 2
    assert (folder / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert len(list((folder / "checkpoints").iterdir())) == 2
    assert [log.read_text() for log in (folder / "logs").glob("rank*")] == ["", ""]


def test_best_pt_is_a_plain_compact_state_dict():
    run = train(*own(), "strategy=ddp_cpu", "strategy.workers=2")
    weights = run.weights("best.pt")
    mine.Net().load_state_dict(weights)
    assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in weights.values())


def test_the_logged_loss_is_the_ranks_mean_weighted_by_samples():
    run = train(*own(), "strategy=ddp_cpu", "strategy.workers=2", "trainer.log_every_steps=1")
    rows = [row for row in run.rows if "train/loss" in row]
    assert [row["step"] for row in rows] == list(range(1, 15))
    last = rows[-1]  # Five samples.
    assert last["train/loss"] == pytest.approx((3 * last["rank_loss/0"] + 2 * last["rank_loss/1"]) / 5)


def test_validation_keeps_its_interval_and_the_last_epoch():
    run = train(*own(), "trainer.epochs=5", "trainer.validate_every_epochs=2", "trainer.monitor=val/accuracy")
    assert [row["epoch"] for row in run.rows if "val/loss" in row] == [2, 4, 5]
    assert run.summary["best"]["value"] == max(run.series("val/accuracy"))


def test_what_workers_print_goes_to_their_logs(capfd):
    model = mine.Net()
    model.register_forward_hook(lambda module, *_: print("hello") if module.training else None)
    run = train("trainer.epochs=1", model=model, data=mine.Points())
    assert (run.dir / "logs" / "rank0.log").read_text() == "hello\n" * 2
    assert "hello" not in capfd.readouterr().out


def test_a_folder_with_a_run_or_the_users_own_files_is_never_overwritten():
    before = train(*own(), "hydra.run.dir=run").summary
    assert "already holds a run" in refusal(*own(), "hydra.run.dir=run")
    assert Run("run").summary == before
    Path("config.yaml").write_text("mine")
    assert "would overwrite" in refusal(*own(), "hydra.run.dir=.")
    assert Path("config.yaml").read_text() == "mine"

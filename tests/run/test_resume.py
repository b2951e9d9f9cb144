"""A run that is stopped in any way goes on to the result of one that was not."""

import json
import os
import resource
import shutil
import signal
from pathlib import Path

import pytest
import torch

import exptrain
from benchmarks import soak
from exptrain import cli
from tests import mine
from tests.harness import ROOT, Command, Run, assert_close, own, refusal, train, under, wait_until

RUN = "hydra.run.dir=run"
LOCK_FREE = ["hogwild", "pool", "pool sync"]
RANDOM = ["model.dropout=0.3", "data.train.noise=0.1", "trainer.shuffle=true", "scheduler=onecycle", "optimizer=adamw"]
RANDOM += ["trainer.precision=fp32", "trainer.epochs=3", "trainer.log_every_steps=3", "trainer.batch_size=8"]


def dying(*words, visit=2):
    """A model that kills its process when it next trains on row 50. With `visit=0` it never does."""
    Path("visits.jsonl").unlink(missing_ok=True)
    return [*own("TroubledNet"), "model.how=die", f"model.visit={visit}", "trainer.checkpoint_every_steps=2", *words]


def killed(*words):
    with pytest.raises(exptrain.TrainingError, match="SIGKILL"):
        train(*dying(*words), RUN)
    return Run("run")


def resume(*words, folder="run", **objects):
    return Run(exptrain.resume(folder, *words, quiet=True, **objects)["dir"])


def refused_resume(*words):
    before = {path: path.read_bytes() for path in Path("run").glob("*.*")}
    with pytest.raises(exptrain.ConfigError) as caught:
        resume(*words)
    assert {path: path.read_bytes() for path in Path("run").glob("*.*")} == before
    return str(caught.value)


def timeless(run):
    return [
        {name: value for name, value in row.items() if name not in ("time", "perf/samples_per_s")} for row in run.rows
    ]


@under(but=LOCK_FREE, always=True)
def test_killed_in_the_middle_of_an_epoch_it_resumes_to_the_same_bits(strategy):
    words = [*strategy, *RANDOM, "model.norm=true"]
    unbroken = train(*dying(*words, visit=0))
    assert 0 < killed(*words).summary["steps"] < unbroken.summary["steps"]
    resumed = resume()
    for name in ("last.pt", "best.pt"):
        assert_close(resumed.weights(name), unbroken.weights(name), 0)
    assert timeless(resumed) == timeless(unbroken)
    for key in ("status", "error", "steps", "best", "val"):
        assert resumed.summary[key] == unbroken.summary[key]


@under()
def test_stopped_by_a_signal_it_trains_on_each_sample_once_an_epoch(strategy):
    command = Command(
        *own("TroubledNet"), *strategy, RUN, "model.how=stop", "model.journal=seen", "trainer.batch_size=2"
    )
    assert command.wait() == 143
    assert command.output.splitlines()[-1].endswith("exptrain resume run")
    if "strategy=fedavg" in strategy:  # It goes back to the last average.
        Path("seen").unlink()
    summary = resume("strategy.workers=3" if "strategy=prefetch" not in strategy else "strategy.workers=1").summary
    rows = [row for note in mine.notes("seen") if note["stage"] == "train" for row in note["rows"]]
    assert sorted(rows) == sorted([*range(101)] * 2)
    assert sum(rank["samples"] for rank in summary["ranks"]) == 202


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (["strategy=ddp_cpu", "strategy.workers=2"], ["strategy.workers=3"]),
        (["strategy=ddp_cpu", "strategy.workers=3"], ["strategy.workers=1"]),
        (["strategy=ddp_cpu", "strategy.workers=2", "strategy.transport=gloo"], ["strategy.transport=shm"]),
        (["strategy=fedavg", "strategy.workers=2"], ["strategy.workers=3"]),
        (["strategy=diloco", "strategy.workers=3", "strategy.local_steps=2"], ["strategy.workers=2"]),
    ],
    ids=["2 to 3", "3 to 1", "gloo to shm", "fedavg", "diloco"],
)
def test_it_resumes_on_another_number_of_workers(before, after):
    words = [*before, "optimizer=adamw", "scheduler=cosine", "trainer.shuffle=true"]
    unbroken = train(*dying(*words, visit=0))
    killed(*words)
    resumed = resume(*after)
    assert_close(resumed.weights(), unbroken.weights())
    assert resumed.series("train/loss") == pytest.approx(unbroken.series("train/loss"))


def test_channels_last_state_moves_between_numbers_of_workers():
    words = ["model=cnn", "model.channels=[4,8]", "optimizer=adam", "strategy=ddp_cpu", "split.train=200"]
    unbroken = train(*words, "trainer.epochs=3", "strategy.workers=1")
    train(*words, "trainer.epochs=1", "strategy.workers=2", RUN)
    resume("trainer.epochs=2", "strategy.workers=1")
    assert_close(resume("trainer.epochs=3", "strategy.workers=3").weights(), unbroken.weights(), 1e-4)


def test_more_epochs_remember_the_best_the_patience_and_the_plateau():
    words = [*own(), "optimizer.lr=0.5", "scheduler=plateau", "scheduler.patience=1", "trainer.patience=4"]
    unbroken = train(*words, "trainer.epochs=40")
    assert unbroken.summary["stopped_early"]
    train(*words, f"trainer.epochs={unbroken.summary['epochs'] - 1}", RUN)
    resumed = resume("trainer.epochs=40")
    for key in ("epochs", "best"):
        assert resumed.summary[key] == unbroken.summary[key]
    assert_close(resumed.weights(), unbroken.weights(), 0)
    rows = resumed.rows
    assert resume().rows == rows


def test_a_stop_during_validation_is_prompt_and_the_validation_is_made_up():
    class Slow(mine.Net):
        def forward(self, x):
            if not torch.is_grad_enabled() and Path("run/metrics.jsonl").exists() and not Path("sent").exists():
                Path("sent").touch()
                os.kill(os.getpid(), signal.SIGINT)
            return super().forward(x)

    model, words = Slow(), ["trainer.epochs=2", "trainer.batch_size=2", RUN]
    with pytest.raises(exptrain.Interrupted, match=r"exptrain.resume\('run', model=…, data=…\)"):
        train(*words, model=model, data=mine.Points())
    assert Run("run").series("val/loss") == []
    assert "Pass it again" in refused_resume()
    assert len(resume(model=model, data=mine.Points()).series("val/loss")) == 2


@pytest.mark.parametrize(
    ("word", "named"),
    [
        ("optimizer.lr=0.1", "optimizer.lr cannot change from 0.02 to 0.1"),
        ("trainer.batch_size=4", "trainer.batch_size"),
        ("seed=1", "seed"),
        ("model.width=5", "model.width"),
        ("data.train.count=50", "data.train.count"),
        ("trainer.epochs=1", "can only grow"),
        ("+strategy=hogwild", "strategy=hogwild"),
        ("strategy.worker=2", "Did you mean workers?"),
    ],
)
def test_a_change_of_meaning_is_refused_by_name(word, named):
    killed()
    assert named in refused_resume(word)


def test_a_config_that_was_edited_is_refused():
    config = killed().dir / "config.yaml"
    config.write_text(config.read_text().replace("momentum: 0.9", "momentum: 0.5"))
    assert "optimizer.momentum" in refused_resume()


@pytest.mark.parametrize("kind", ["Loaded", "OnDemand"])
def test_data_that_changed_is_refused_and_data_that_moved_is_not(kind):
    Path("rows").mkdir()
    for row, sample in enumerate(mine.Points()):
        torch.save([tensor.clone() for tensor in sample], f"rows/{row:03}.pt")
    words = [f"data.train._target_=tests.mine.{kind}", "data.train.root=rows"]
    unbroken = train(*dying(*words, visit=0))
    killed(*words)
    shutil.copytree("rows", "moved")
    x, y = torch.load("rows/077.pt")
    torch.save([x + 0.01, y], "rows/077.pt")
    assert "The data has changed" in refused_resume()
    Path("rows/077.pt").rename("rows/077b.pt")
    assert "The data has changed" in refused_resume()
    assert_close(resume("data.train.root=moved").weights(), unbroken.weights(), 0)


def test_a_run_that_is_alive_is_refused_and_one_that_was_killed_is_marked(capsys):
    command = Command(*own(), RUN, "trainer.epochs=100000", "data.test._target_=tests.mine.Points")
    wait_until(lambda: Run("run").summary["epochs"])
    assert cli.main(["resume", "run"]) == 2
    assert "still alive" in capsys.readouterr().err
    os.kill(command.pid, signal.SIGKILL)
    wait_until(lambda: not command.living())
    assert Run("run").summary["status"] == "running"
    assert cli.main(["evaluate", "run"]) == 0
    assert Run("run").summary["status"] == "interrupted"


@pytest.mark.parametrize(
    "damage", [lambda b: b[: len(b) // 2], lambda b: b[:9000] + bytes(64) + b[9064:], lambda b: b""]
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(damage):
    words = ["model.width=500"]
    unbroken = train(*dying(*words, visit=0))
    older, newer = sorted((killed(*words).dir / "checkpoints").iterdir())
    whole = older.read_bytes()
    for path in (older, newer):
        path.write_bytes(damage(path.read_bytes()))
    assert "Every checkpoint" in refused_resume()
    older.write_bytes(whole)
    with Path("run/metrics.jsonl").open("a") as file:
        file.write('{"step": 99, "ep')
    resumed = resume()
    assert f"{newer.name} is damaged" in resumed.summary["notes"][0]
    assert_close(resumed.weights(), unbroken.weights(), 0)
    assert timeless(resumed) == timeless(unbroken)


@under("single", "ddp_cpu", "hogwild", "fedavg")
def test_a_full_disk_fails_the_run_and_the_checkpoint_before_it_resumes(strategy):
    train(*own(), *strategy, RUN, "model.width=1000")
    command = Command(
        "resume", "run", "trainer.epochs=4", before=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (84_000,) * 2)
    )
    assert command.wait() == 1
    assert "cannot write" in command.output.splitlines()[-1]
    assert not command.living()
    assert resume().summary["epochs"] == 4
    assert not list(Path("run").rglob("*.tmp"))


@under()
def test_the_runner_restarts_after_a_death_but_not_for_ever(strategy):
    run = train(*dying(*strategy), "trainer.max_restarts=1")
    assert (run.summary["status"], run.summary["restarts"], run.summary["epochs"]) == ("finished", 1, 2)
    if not {"strategy=hogwild", "strategy=pool"} & set(strategy):
        assert_close(run.weights(), train(*dying(*strategy, visit=0)).weights(), 0)
    with pytest.raises(exptrain.TrainingError, match="SIGKILL"):
        train(*own(data="Troubled"), *strategy, "data.train.how=die", "trainer.max_restarts=1")


@pytest.mark.parametrize("variable", ["SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT"])
def test_the_same_command_resumes_only_when_it_was_requeued(variable, monkeypatch):
    words = [*dying(), RUN]
    identity = killed().summary["id"]
    monkeypatch.setenv(variable, "0")
    assert "exptrain resume" in refusal(*words)
    monkeypatch.setenv(variable, "1")
    assert {"id": identity, "status": "finished"}.items() <= train(*words).summary.items()


def test_a_run_of_format_1_from_another_machine_loads_and_resumes():
    """tests/released/format1 was written by the first release. It is never regenerated."""
    shutil.copytree(ROOT / "tests" / "released" / "format1", "run")
    assert exptrain.load("run")(torch.zeros(1, 1, 8, 8)).shape == (1, 10)
    assert (Run("run").summary["status"], Run("run").summary["steps"] % 10) == ("interrupted", 6)
    resumed = resume("strategy.workers=3", "tracking.enabled=true")
    words = ["model.hidden=4", "split.train=160", "trainer.batch_size=16", "trainer.epochs=3", "trainer.precision=fp64"]
    unbroken = train(*words, "optimizer=adamw", "scheduler=cosine")
    # Initial weights and pixels are fp32, whose last bit may differ between processors.
    assert_close(resumed.weights(), unbroken.weights(), 1e-6)
    assert resumed.series("val/loss") == pytest.approx(unbroken.series("val/loss"))
    assert resumed.summary["mlflow"]["run_id"]


def test_a_checkpoint_of_format_2_resumes():
    """tests/released/format2 was stopped by `max_time` in its first epoch. It is never regenerated."""
    shutil.copytree(ROOT / "tests" / "released" / "format2", "run")
    assert torch.load(next(Path("run/checkpoints").iterdir()), weights_only=True)["format"] == 2
    resumed = resume("strategy.workers=3", "trainer.max_time=null")
    words = ["model=cnn", "model.channels=[2]", "model.hidden=4", "model.batch_norm=true", "split.train=160"]
    words += ["trainer.batch_size=16", "trainer.max_steps=25", "trainer.precision=fp64", "trainer.ema=0.9"]
    unbroken = train(*words, "optimizer=sgd", "scheduler=cosine", "scheduler.warmup=3")
    for name in ("last.pt", "best.pt"):  # The initial weights are fp32, as above.
        assert_close(resumed.weights(name), unbroken.weights(name), 1e-6)


def test_a_later_format_is_refused():
    summary = killed().dir / "summary.json"
    summary.write_text(json.dumps(json.loads(summary.read_text()) | {"format": 99}))
    assert "format 99" in refused_resume()


@pytest.mark.timeout(240)
@pytest.mark.parametrize(
    "words",
    [
        "hooks --moments 4",
        pytest.param("phases local_sgd hogwild --moments 8 --jobs 2 --no-tracking", marks=pytest.mark.thorough),
    ],
)
def test_a_short_soak(words):
    soak.main(words.split())


def test_a_run_without_its_checkpoints_keeps_its_best_model():
    shutil.rmtree(killed().dir / "checkpoints")
    assert "lost its checkpoints" in refused_resume()


def test_a_seed_from_the_environment_is_kept(monkeypatch):
    unbroken = train(*dying("seed=1234567", "model.dropout=0.3", visit=0))
    monkeypatch.setenv("JOB", "1234567")
    killed("seed=${oc.env:JOB}", "model.dropout=0.3")
    monkeypatch.setenv("JOB", "7654321")
    assert_close(resume().weights(), unbroken.weights(), 0)

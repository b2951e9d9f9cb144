import csv
import json
import os
import pty
import shlex
import shutil
import signal
import statistics
from pathlib import Path

import pytest
from mlflow import MlflowClient

from exptrain import cli
from exptrain.storage.folder import SweepFolder
from tests import mine
from tests.harness import Command, Run, assert_close, own, train, wait_until

ANY_LAUNCHER = ["-m", *own(), "hydra.sweep.dir=sweep", "strategy.workers=1"]
SWEEP, UNDER_BASIC = [*ANY_LAUNCHER, "hydra.launcher.cores=2"], [*ANY_LAUNCHER, "hydra/launcher=basic"]


def runs():
    return [Run(path.parent) for path in sorted(Path("sweep").glob("*/summary.json"))]


def table(folder="sweep"):
    with Path(folder, "comparison.csv").open() as file:
        rows = list(csv.DictReader(file))
    varying = "seconds", "samples_per_s", "best dir"
    return [{key: value for key, value in row.items() if not key.startswith(varying)} for row in rows]


def finish(*words, status=0):
    command = Command(*words)
    assert command.wait(200) == status, command.output
    assert not command.living()
    return command.output


def test_a_sweep_is_a_parent_with_named_children_and_gives_the_numbers_of_separate_runs(capsys):
    words = ["+strategy=single,ddp_cpu", "optimizer.lr=0.01,0.05", "seed=0,1", "tracking.enabled=true"]
    output = finish(*SWEEP, *words)
    alone = train(*own(), "strategy.workers=1", "optimizer.lr=0.05", "seed=1")
    assert_close(Run("sweep/7").weights(), alone.weights(), 0)

    parent = json.loads(Path("sweep/sweep.json").read_text())["mlflow"]
    client = MlflowClient(parent["tracking_uri"])
    children = client.search_runs(["1"], f"tags.mlflow.parentRunId = '{parent['run_id']}'")
    assert len(client.search_runs(["1"])) == 1 + len(children) == 9
    assert {child.info.run_id for child in children} == {run.summary["mlflow"]["run_id"] for run in runs()}
    (child,) = (child for child in children if child.info.run_name == "7 ddp_cpu lr=0.05 seed=1")
    assert (child.data.params["strategy"], child.info.status) == ("ddp_cpu", "FINISHED")
    assert child.data.metrics["best/val_loss"] == Run("sweep/7").summary["best"]["value"]
    assert "best.pt" in [file.path for file in client.list_artifacts(child.info.run_id)]
    held = {file.path for file in client.list_artifacts(parent["run_id"])}
    assert held == {path.name for path in Path("sweep").glob("comparison*")} >= {"comparison.csv", "comparison.png"}

    rows, losses = table(), [Run(f"sweep/{number}").summary["val"]["loss"] for number in (2, 3)]
    assert list(rows[0])[:4] == ["rank", "strategy", "optimizer.lr", "runs"]
    assert [float(row["val/loss"]) for row in rows] == sorted(float(row["val/loss"]) for row in rows)
    (row,) = (row for row in rows if (row["strategy"], row["optimizer.lr"]) == ("single", "0.05"))
    assert float(row["val/loss"]) == pytest.approx(statistics.mean(losses))
    assert float(row["val/loss deviation"]) == pytest.approx(statistics.stdev(losses))
    assert "±" in output
    assert "best.pt" in output

    assert cli.main(["compare", "sweep", "--json"]) == 0
    listed = json.loads(capsys.readouterr().out)
    assert [entry["best"]["value"] for entry in listed] == sorted(run.summary["best"]["value"] for run in runs())
    assert listed[0] == {"dir": listed[0]["dir"]} | Run(listed[0]["dir"]).summary


@pytest.mark.parametrize(("workers", "at_once"), [(1, 2), (2, 1)])
def test_runs_are_packed_by_their_workers(workers, at_once):
    finish(*SWEEP, "strategy=ddp_cpu", f"strategy.workers={workers}", "seed=0,1,2,3", "model.pause=0.05")
    spans = [(run.summary["started"], run.summary["started"] + run.summary["seconds"]) for run in runs()]
    assert max(sum(start <= moment < end for start, end in spans) for moment, _ in spans) == at_once


@pytest.mark.parametrize(
    ("word", "named"),
    [
        ("trainer.epochs=1,2,0", "epochs=0: trainer.epochs=0"),
        ("strategy=single,ddp_cup", "Did you mean ddp_cpu?"),
        ("optimizer.lr=0.1,-1", "Invalid learning rate"),
        ("model._target_=tests.mine.Net,tests.mine.Nett", "Did you mean Net?"),
        ("data.train.cuont=1,2", "Did you mean count?"),
        ("optimizer.lr=interval(0.1,1)", "search.trials=N"),
        ("seed=range(1000000)", "over 10,000"),
        ("tracking.experiment=a,b", "cannot vary"),
        ("search.trails=3", "Did you mean trials?"),
        ("hydra.sweep.subdir=same seed=0,1", "the same folder"),
        ("search.trials=3 model.dropout=log(0,1)", "from above 0"),
        ("search.trials=3 trainer.batch_size=int(interval(0,8))", "trainer.batch_size=0"),
    ],
)
def test_all_configs_are_checked_before_the_first_run(word, named):
    assert named in finish(*SWEEP, *word.split(), status=2)
    assert not Path("sweep").exists()


def test_a_failed_run_stops_no_other_and_each_failure_is_listed():
    words = ["data.train._target_=tests.mine.Troubled", "data.train.how=raise,die,none", "model.outputs=3,1"]
    output = finish(*SWEEP, *words, status=1)
    assert [run.summary["status"] for run in runs()] == ["failed"] * 4 + ["finished", "failed"]
    listed = output.split("5 of 6 runs failed:")[1].strip().splitlines()
    causes = ["my own mistake", "a score for each class", "SIGKILL", "a score for each", "a score for each"]
    assert all(cause in line for cause, line in zip(causes, listed, strict=True))
    assert [row["status"] for row in table()] == ["finished"] + ["failed"] * 5


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_sweep_that_is_stopped_halfway_resumes_to_the_same_table(number):
    words = [*SWEEP, "optimizer.lr=0.01,0.05,0.1", "seed=0,1", "model.dropout=0.2", "trainer.checkpoint_every_steps=2"]
    finish(*words, "hydra.sweep.dir=unbroken")
    command = Command(*words, "model.pause=0.06")
    wait_until(lambda: Run("sweep/2").summary["steps"])
    (os.killpg if number == signal.SIGINT else os.kill)(command.pid, number)
    assert command.wait() == (-number if number == signal.SIGKILL else 128 + number)
    assert number == signal.SIGKILL or command.output.splitlines()[-1].endswith("exptrain resume sweep")
    wait_until(lambda: not command.living(), 5)
    finished = (run.dir for run in runs() if run.summary["status"] == "finished")
    done = {path: path.stat().st_mtime_ns for folder in finished for path in folder.glob("*.pt")}
    assert 0 < len(done) < 12

    assert "optimizer.momentum" in finish("resume", "sweep", "optimizer.momentum=0", status=2)
    finish("resume", "sweep")
    assert table() == table("unbroken")
    assert {path: path.stat().st_mtime_ns for path in done} == done


def test_a_sweep_is_never_overwritten_and_trains_further_on_request():
    finish(*SWEEP, "seed=0,1")
    assert "exptrain resume" in finish(*SWEEP, "seed=0,1", status=2)
    finish("resume", "sweep", "trainer.epochs=3")
    assert [run.summary["epochs"] for run in runs()] == [3, 3]
    finish("sync", "sweep")
    assert all(run.summary["mlflow"]["run_id"] for run in runs())


def test_five_folds_validate_each_sample_once_and_are_folded_into_a_mean():
    words = "split=kfold", "split.folds=5", "split.fold=0,1,2,3,4", "data.val=null", "split.test=null"
    finish(*SWEEP, *words, "trainer.epochs=1", "model.journal=seen${split.fold}")
    folds = [mine.notes(f"seen{fold}") for fold in range(5)]
    # The trial before training validates three samples too.
    validated = [[row for note in notes if note["stage"] == "eval" for row in note["rows"]][3:] for notes in folds]
    assert sorted(row for rows in validated for row in rows) == list(range(101))
    (row,) = table()
    assert float(row["val/loss"]) == pytest.approx(statistics.mean(run.summary["val"]["loss"] for run in runs()))


def test_a_search_that_validates_by_steps_prunes_within_the_first_epoch():
    words = "search.trials=2", "search.startup_trials=1", "optimizer.lr=log(1e-5,1)", "search.seed=2"
    length = "trainer.batch_size=1", "trainer.max_steps=100", "trainer.validate_every_steps=20", "model.pause=0.02"
    output = finish(*ANY_LAUNCHER, "hydra.launcher.cores=1", *words, *length)

    import optuna
    from optuna.storages.journal import JournalFileBackend, JournalStorage

    storage = JournalStorage(JournalFileBackend("sweep/study.log"))
    first, second = optuna.load_study(study_name="search", storage=storage).trials
    assert first.intermediate_values == dict(zip(range(20, 101, 20), runs()[0].series("val/loss"), strict=True))
    assert second.state.name == "PRUNED"
    assert 40 <= runs()[1].summary["steps"] < 100
    assert "step 100 " in output


def test_a_search_prunes_weak_trials_and_resumes():
    Path("conf/experiment").mkdir(parents=True)
    space = "{optimizer.lr: 'log(1e-7,1e-1)', model: {width: 'int(interval(4,40))'}, optimizer.nesterov: [true, false]}"
    Path("conf/experiment/tune.yaml").write_text(f"# @package _global_\nsearch:\n  trials: 8\n  space: {space}\n")
    words = "+experiment=tune", "search.startup_trials=2", "trainer.epochs=12", "model.pause=0.01"
    command = Command(*SWEEP, "--config-dir", "conf", *words)
    wait_until(lambda: Run("sweep/3").summary["steps"])
    os.kill(command.pid, signal.SIGKILL)
    wait_until(lambda: not command.living())
    names = [run.summary["sweep"]["run_name"] for run in runs()]
    finish("resume", "sweep", "search.trials=10")

    import optuna
    from optuna.storages.journal import JournalFileBackend, JournalStorage

    storage = JournalStorage(JournalFileBackend("sweep/study.log"))
    trials = optuna.load_study(study_name="search", storage=storage).trials
    summaries = [run.summary for run in runs()]
    assert [summary["sweep"]["run_name"] for summary in summaries[: len(names)]] == names
    assert len({trial.params["optimizer.lr"] for trial in trials}) == len(summaries) == 10
    assert all(4 <= trial.params["model.width"] <= 40 for trial in trials)
    for trial, summary in zip(trials, summaries, strict=True):
        if summary.get("pruned"):
            assert (trial.state.name, summary["test"]) == ("PRUNED", {})
        else:
            assert (trial.state.name, trial.value) == ("COMPLETE", summary["best"]["value"])
    assert any(summary.get("pruned") and summary["epochs"] < 12 for summary in summaries)


def test_with_one_seed_it_gives_the_command_that_adds_more():
    output = finish(*SWEEP, "seed=4", "optimizer.lr=0.01,0.1")
    words = shlex.split(output.partition("To measure it: exptrain ")[2].splitlines()[0])
    assert words == [
        *(word for word in SWEEP if word != "hydra.sweep.dir=sweep"),
        "optimizer.lr=0.01,0.1",
        "seed=0,1,2",
    ]


def test_hydras_own_launcher_and_keys():
    finish(*UNDER_BASIC, "seed=range(2)", "hydra.sweep.subdir=seed${seed}")
    assert [(run.dir.name, run.summary["status"]) for run in runs()] == [("seed0", "finished"), ("seed1", "finished")]


def test_a_terminal_gets_one_live_table():
    screen, terminal = pty.openpty()

    def on_a_terminal():
        os.dup2(terminal, 1)
        os.environ["TERM"] = "xterm"

    command, shown = Command(*SWEEP, "seed=0,1,2", "model.pause=0.1", before=on_a_terminal), b""
    while b"comparison.png" not in shown:
        shown += os.read(screen, 65536)
    assert command.wait() == 0
    assert b"2 running, 1 queued" in shown


def test_compare_shows_only_what_was_set_and_keeps_text_as_text(capsys):
    train(*own(), "strategy=pool", "strategy.workers=1", "model.journal='=1+[b]$x_$'")
    train(*own(), "strategy=hogwild", "strategy.workers=1", "optimizer=adam", "model.journal=seen")
    assert cli.main(["compare", "outputs"]) == 0
    assert "=1+[b]$x_$" in capsys.readouterr().out
    rows = table("outputs")
    assert list(rows[0])[:5] == ["rank", "strategy", "optimizer", "model.journal", "runs"]
    assert {row["model.journal"] for row in rows} == {"'=1+[b]$x_$", "seen"}
    assert cli.main(["compare", "absent"]) == 2


def test_a_sweep_leaves_other_folders_alone():
    before = train(*own(), "hydra.run.dir=sweep/0").summary
    assert "holds a run" in finish(*SWEEP, "search.trials=2", "seed=0,1", status=2)
    assert Run("sweep/0").summary == before


def test_a_resumed_sweep_does_not_mix_data_or_spoil_finished_runs():
    Path("rows.csv").write_text("x,y\n" + "".join(f"{row},{row % 7 / 3}\n" for row in range(50)))
    words = ["-m", "data=table", "data.path=rows.csv", "data.targets=y", "tracking.enabled=false", "seed=0,1"]
    finish(*words, "hydra.sweep.dir=sweep", "trainer.epochs=1")
    shutil.rmtree("sweep/1")
    Path("rows.csv").write_text(Path("rows.csv").read_text().replace("\n7,", "\n8,"))
    assert finish("resume", "sweep", "trainer.epochs=2", status=1).split("runs failed")[1].count("has changed") == 2
    assert [run.summary["status"] for run in runs()] == ["finished", "failed"]
    assert "varies" in finish("resume", "sweep", "seed=3", status=2)


@pytest.mark.parametrize(
    ("old", "new", "named"), [("0.3", "0.4", "optimizer.momentum"), ("2]", "2, 3]", "search.space")]
)
def test_a_search_whose_recipe_was_edited_is_refused(old, new, named):
    (recipe := Path("conf/experiment/tune.yaml")).parent.mkdir(parents=True)
    recipe.write_text("# @package _global_\noptimizer: {momentum: 0.3}\nsearch: {trials: 1, space: {seed: [1, 2]}}\n")
    finish(*SWEEP, "--config-dir", "conf", "+experiment=tune")
    assert "trainer.epochs" in finish("resume", "sweep", "trainer.epochs=5", status=2)
    recipe.write_text(recipe.read_text().replace(old, new))
    assert named in finish("resume", "sweep", "search.trials=2", status=2)


def test_ctrl_c_stops_a_sweep_under_hydras_own_launcher():
    command = Command(*UNDER_BASIC, "seed=0,1,2", "trainer.epochs=10000")
    wait_until(lambda: Run("sweep/0").summary["steps"])
    os.killpg(command.pid, signal.SIGINT)
    assert command.wait(20) == 130
    assert [run.summary["status"] for run in runs()] == ["interrupted"]


def test_a_sweep_that_is_killed_while_it_writes_its_plans_resumes():
    def die_at_the_second_plan():
        def write_plan(folder, plan, real=SweepFolder.write_plan):
            os.kill(os.getpid(), signal.SIGKILL) if plan["number"] else real(folder, plan)

        SweepFolder.write_plan = write_plan

    for words in ([*SWEEP, "seed=0,1,2"], ["resume", "sweep", "trainer.epochs=3"]):
        assert Command(*words, before=die_at_the_second_plan).wait() == -signal.SIGKILL
        assert len(list(Path("sweep/plans").iterdir())) == 1
    finish("resume", "sweep")
    assert [(run.summary["status"], run.summary["epochs"]) for run in runs()] == [("finished", 3)] * 3
    assert len(list(Path("sweep/plans").iterdir())) == 3
    assert "unwritten_plans" not in json.loads(Path("sweep/sweep.json").read_text())

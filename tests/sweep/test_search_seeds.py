import json
import os
import signal
import statistics
from pathlib import Path

import optuna
import pytest
import yaml
from optuna.storages.journal import JournalFileBackend, JournalStorage

from exptrain import cli
from tests.harness import Command, Run, assert_close, own, train, wait_until

SEARCH = ["-m", *own(), "hydra.sweep.dir=sweep", "strategy.workers=1", "search.seeds=3", "seed=5"]


def trials():
    return optuna.load_study(study_name="search", storage=JournalStorage(JournalFileBackend("sweep/study.log"))).trials


def finish(*words, status=0):
    command = Command(*words)
    assert command.wait() == status, command.output
    return command.output


def test_a_trials_value_is_the_mean_over_its_seeds_also_after_a_kill():
    command = Command(*SEARCH, "search.trials=2", "optimizer.lr=log(1e-3,1e-1)", "hydra.launcher.cores=1")
    wait_until(lambda: Run("sweep/2").summary)
    os.kill(command.pid, signal.SIGKILL)
    wait_until(lambda: not command.living())
    assert "search.seeds cannot change" in finish("resume", "sweep", "search.seeds=2", status=2)
    finish("resume", "sweep", "hydra.launcher.cores=2")

    assert len(trials()) == 2
    for trial in trials():
        runs = [Run(f"sweep/{3 * trial.number + repeat}") for repeat in range(3)]
        configs = [yaml.safe_load((run.dir / "config.yaml").read_text()) for run in runs]
        assert [config["seed"] for config in configs] == [5, 6, 7]
        [rate] = {config["optimizer"]["lr"] for config in configs}
        assert rate == pytest.approx(trial.params["optimizer.lr"], rel=1e-3)
        assert trial.value == pytest.approx(statistics.fmean(min(run.series("val/loss")) for run in runs))
    assert_close(runs[2].weights(), train(*own(), "strategy.workers=1", f"optimizer.lr={rate}", "seed=7").weights(), 0)
    best = json.loads(Path("sweep/sweep.json").read_text())["best"]["dir"]
    assert int(best) // 3 == min(trials(), key=lambda trial: trial.value).number


def test_a_pruned_trial_takes_no_further_seeds():
    words = "search.trials=2", "search.startup_trials=1", "optimizer.lr=log(1e-5,1)", "search.seed=2", "seed=0"
    length = "trainer.batch_size=1", "trainer.max_steps=100", "trainer.validate_every_steps=20", "model.pause=0.02"
    finish(*SEARCH, "search.seeds=2", "hydra.launcher.cores=1", *words, *length)
    assert [trial.state.name for trial in trials()] == ["COMPLETE", "PRUNED"]
    assert sorted(path.parent.name for path in Path("sweep").glob("*/summary.json")) == ["0", "1", "2"]
    assert json.loads(Path("sweep/sweep.json").read_text())["status"] == "finished"


def test_a_search_from_before_options_won_goes_on_with_its_own_optimizer():
    """The old rule is in force where sweep.json does not speak of seeds."""
    (recipe := Path("conf/experiment/mine.yaml")).parent.mkdir(parents=True)
    recipe.write_text("# @package _global_\noptimizer: {_target_: torch.optim.RMSprop}")
    finish(*SEARCH, "search.seeds=1", "+experiment=mine", "search.trials=1", "optimizer.lr=log(1e-3,1e-1)")
    summary = json.loads(Path("sweep/sweep.json").read_text())
    del summary["search"]["seeds"]
    summary["command"] += ["optimizer=sgd", "hydra.job.env_set.OMP_NUM_THREADS=1"]
    Path("sweep/sweep.json").write_text(json.dumps(summary))
    finish("resume", "sweep", "search.trials=2")
    assert "RMSprop" in Path("sweep/1/config.yaml").read_text()


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("search.seeds=2", "-m seed=0,1,2"),
        ("-m search.seeds=2 optimizer=sgd,adam", "In a grid, write seed=0,1,2"),
        ("-m search.seeds=2 search.trials=3 seed=0,1", "seed cannot be searched too"),
        ("-m search.seeds=0 search.trials=3 optimizer=sgd,adam", "search.seeds=0"),
        ("-m search.seeds=5 search.trials=3000 optimizer=sgd,adam", "15,000 runs"),
    ],
)
def test_mistakes_are_refused(words, said, capsys):
    assert cli.main(words.split()) == 2
    assert said in capsys.readouterr().err

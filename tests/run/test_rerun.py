import contextlib
import json
from pathlib import Path
from unittest import mock

import pytest
import yaml

from exptrain import cli
from exptrain.config.compose import Composer
from exptrain.run.record import write_first_files
from exptrain.run.rerun import composer_for
from exptrain.storage.folder import RunFolder
from exptrain.system.cores import limit_cores
from tests import mine
from tests.harness import Command, Run, assert_close, own, train, under

USERS_MODEL = """
from torch import nn

class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(1, 4), nn.Dropout(0.2), nn.Linear(4, 1))
"""


def rerun(*words, status=0, before=None):
    with mock.patch("exptrain.run.runner.draw_curves"):
        command = Command("rerun", *words, before=before)
    assert command.wait() == status, command.output
    return command.output


def config(folder):
    return yaml.safe_load(Path(folder, "config.yaml").read_text())


def table():
    Path("rows.csv").write_text("x,y\n" + "".join(f"{n},{n * n / 7}\n" for n in range(60)))
    return ["data=table", "data.path=rows.csv", "data.targets=y", "trainer.epochs=2", "strategy.workers=1"]


@under(but=("hogwild", "pool", "pool sync"))
def test_with_no_override_it_reaches_the_same_bits(strategy):
    first = train(*own(), *strategy, "trainer.shuffle=true", "trainer.precision=fp32", "seed=3", "optimizer=adam")
    rerun(first.dir, "hydra.run.dir=again")
    assert_close(Run("again").weights(), first.weights(), 0)
    assert config("again") == config(first.dir)
    assert Run("again").summary["id"] != first.summary["id"]


def test_it_repeats_from_another_directory_without_the_recipe():
    Path("own_net.py").write_text(USERS_MODEL)
    (recipe := Path("conf/experiment/mine.yaml")).parent.mkdir(parents=True)
    recipe.write_text("# @package _global_\ndefaults: [{override /model: custom}]\nmodel: {_target_: own_net.Net}")
    first = train(*table(), "+experiment=mine")
    recipe.unlink()
    Path("elsewhere").mkdir()
    with contextlib.chdir("elsewhere"):
        rerun(first.dir)
        [again] = map(Run, Path("outputs").glob("*/*"))
        assert_close(again.weights(), first.weights(), 0)
        assert again.summary["command"][:2] == ["rerun", str(first.dir)]

        Path("few.csv").write_text("".join(Path("../rows.csv").read_text().splitlines(keepends=True)[:31]))
        rerun(first.dir, "-m", "data.path=few.csv", "seed=0,1", "hydra.sweep.dir=sweep")
        assert sum(Run("sweep/1").summary["samples"].values()) == 30


def test_it_keeps_the_cores_and_what_was_chosen_by_timing():
    words = [*own(), "strategy=local_sgd", "trainer.precision=auto", "hydra.run.dir=first"]
    with mock.patch("exptrain.launch.auto.fastest_precision", return_value=("bf16", "it was quick")):
        assert Command(*words, before=lambda: limit_cores(1)).wait() == 0
    with mock.patch("exptrain.launch.auto.fastest_precision", return_value=("fp32", "it was slow")):
        rerun("first", "hydra.run.dir=again")
    assert (Run("again").summary["precision"], Run("again").summary["workers"]) == ("bf16", 1)
    assert_close(Run("again").weights(), Run("first").weights(), 0)


def test_other_data_is_refused_unless_that_is_meant():
    first = train(*table())
    with Path("rows.csv").open("a") as file:
        file.write("100,5.5\n")
    assert "The data has changed" in rerun(first.dir, "hydra.run.dir=again", status=2)
    assert not Path("again").exists()
    rerun(first.dir, "hydra.run.dir=again", "trainer.check_data=false")
    assert sum(Run("again").summary["samples"].values()) == 61


OWN_OPTIONS = {
    "trainer/quick": "epochs: 1",
    "trainer/patient": "patience: 9",
    "debug/adam": "# @package _global_\ndefaults: [override /optimizer: adam]\nhydra: {job: {env_set: {A: b}}}",
    "task/smooth": "kind: classification\nloss: {_target_: torch.nn.CrossEntropyLoss, label_smoothing: 0.1}",
    "split/tiny": "kind: random\nval: 0.05",
    "model/big": "# @package _global_\nmodel: {_target_: a.B}\ntrainer: {batch_size: 8}\noptimizer: {lr: 0.0001}",
}


@pytest.mark.parametrize(
    ("before", "change", "together"),
    [
        ("optimizer.momentum=0.5", "optimizer.lr=0.1 seed=2", "optimizer.momentum=0.5 optimizer.lr=0.1 seed=2"),
        ("optimizer.momentum=0.5", "optimizer=adam optimizer.eps=0.1", "optimizer=adam optimizer.eps=0.1"),
        ("optimizer.momentum=0.5", "optimizer=sgd", "optimizer.momentum=0.5"),
        ("optimizer._target_=torch.optim.Adam", "optimizer=sgd", ""),
        ("", "optimizer._target_=torch.optim.Adam", "optimizer._target_=torch.optim.Adam"),
        ("model.dropout=0.5", "model=cnn", "model=cnn"),
        ("strategy=prefetch", "strategy=pool", "strategy=pool"),
        ("strategy=pool", "strategy=prefetch loader.workers=2", "strategy=prefetch loader.workers=2"),
        ("split=kfold split.test=0.2", "split=random", "split=random split.test=0.2"),
        ("trainer.patience=3 model.dropout=0.1", "~trainer.patience ~model.dropout", "~model.dropout"),
        ("trainer.patience=3", "+trainer=quick", "trainer.patience=3 +trainer=quick"),
        ("hydra.job.env_set.A=1", "hydra.job.env_set.B=b hydra.job.chdir=true", None),
        ("", "hydra/job_logging=stdout", None),
        ("scheduler=onecycle", "optimizer.lr=0.1", None),
        ("name=a tracking.run_name=${hydra:runtime.cwd}/${name}", "name=b", None),
        ("name=a tracking.run_name=${hydra:job.name}-${name}", "name=b", None),
        ("optimizer.momentum=0.5", "optimizer={lr:0.5}", None),
        ("optimizer.momentum=0.5", "+debug=adam", "+debug=adam"),
        ("task=smooth", "task=classification", "task=classification"),
        ("split=tiny", "split=random", "split=random"),
        ("model=big", "model=mlp", "model=mlp"),
        ("optimizer.lr=0.3", "model=big", None),
        ("+trainer=quick", "trainer=patient", "+trainer=patient"),
        ("data=custom data.train._target_=a.B", "data.train.path=imdb", None),
        ("width=3 model.hidden=[${width},${seed}] trainer.epochs=${width}", "width=4 seed=2", None),
    ],
)
def test_overrides_give_the_config_that_the_whole_command_would(before, change, together):
    for name, text in OWN_OPTIONS.items():
        (path := Path(f"conf/{name}.yaml")).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    write_first_files(RunFolder.create(Path("run"), renumber=False), Composer().compose(before.split()).config, None)
    expected = Composer().compose((f"{before} {change}" if together is None else together).split())
    assert composer_for("run", None).compose(change.split()).config.stored == expected.config.stored


def test_a_run_that_recorded_no_interpolations_gets_the_packaged_ones_back():
    for words, peak in [([], 0.1), (["scheduler.max_lr=0.5"], 0.5)]:
        config = Composer().compose(["scheduler=onecycle", *words]).config
        write_first_files(folder := RunFolder.create(Path("run"), renumber=True), config, None, links=None)
        assert (
            composer_for(folder.path, None).compose(["optimizer.lr=0.1"]).config.stored["scheduler"]["max_lr"] == peak
        )


def test_a_search_starts_from_a_run_and_resumes_without_it():
    first = train(*own(), "strategy.workers=1", "optimizer.momentum=0.3")
    rerun(first.dir, "-m", "search.trials=1", "optimizer.lr=log(0.001,0.1)", "hydra.sweep.dir=sweep")
    (first.dir / "config.yaml").unlink()
    assert Command("resume", "sweep", "search.trials=2").wait() == 0
    lr = config("sweep/1")["optimizer"]["lr"]
    alone = train(*own(), "strategy.workers=1", "optimizer.momentum=0.3", f"optimizer.lr={lr}")
    assert_close(Run("sweep/1").weights(), alone.weights(), 0)
    assert Run("sweep/0").summary["command"][:3] == ["rerun", str(first.dir), "-m"]
    assert "Name one of its runs, such as its best, sweep/" in rerun("sweep", status=2)


def test_a_run_records_its_command_without_logins():
    words = [*own(), "strategy.workers=1", "tracking.uri=postgresql://bob:qxzjkvw@localhost/runs"]
    summary = train(*words).summary
    assert summary["command"][1:-1] == words[:-1]
    assert "qxzjkvw" not in json.dumps(summary)


def test_what_cannot_be_rerun_is_refused(capsys):
    run = train(*[word for word in own() if not word.startswith("model")], "strategy.workers=1", model=mine.Net())
    for words, said in [
        ([], "got its model from Python"),
        (["model=mlp", "+experiment=trees"], "takes the place of a recipe"),
        (["model=mlp", "trainer.epoch=3"], "Did you mean trainer.epochs?"),
        (["model=mlp", "seed=1,2"], "-m"),
        (["model=mlp", "~seed=7"], "the value of seed is 0"),
        (["model=null"], "null is no option"),
    ]:
        assert cli.main(["rerun", str(run.dir), *words]) == 2
        assert said in capsys.readouterr().err

import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from exptrain import cli
from exptrain.config.amend import amend
from exptrain.config.compose import Composer
from exptrain.config.groups import packaged_options
from exptrain.config.overrides import Override


def settings(*words, config_dir=None):
    return Composer(config_dir).compose(words).config.settings


def test_a_plus_is_optional_everywhere():
    assert settings("+strategy=ddp_cpu", "+trainer.epochs=3") == settings("strategy=ddp_cpu", "trainer.epochs=3")
    assert settings("model=custom", "model._target_=a.B", "model.width=3").model == {"_target_": "a.B", "width": 3}


@pytest.mark.parametrize("name", packaged_options("experiment"))
def test_every_recipe_composes(name):
    assert settings(f"+experiment={name}").choices["experiment"] == name


def test_a_recipes_values_do_not_leak_into_another_option():
    Path("conf/experiment").mkdir(parents=True)
    recipe = "# @package _global_\ndefaults:\n  - override /strategy: ddp_cpu\nstrategy:\n  transport: gloo\nseed: 7\n"
    Path("conf/experiment/mine.yaml").write_text(recipe)
    assert settings("+experiment=mine", "strategy=ddp_cpu", config_dir="conf").strategy.transport == "gloo"
    other = settings("+experiment=mine", "+strategy=single", "strategy.workers=3", config_dir="conf")
    assert (other.strategy.transport, other.strategy.workers, other.seed) == ("auto", 3, 7)


def write(files):
    for name, text in files.items():
        (path := Path(f"conf/{name}.yaml")).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("# @package _global_\n" * name.startswith("experiment") + text)


@pytest.mark.parametrize(
    ("in_file", "picked", "alone"),
    [
        ("optimizer: {_target_: torch.optim.RMSprop, alpha: 0.5}", "optimizer=sgd optimizer.lr=0.3", None),
        ("scheduler: {_target_: torch.optim.lr_scheduler.ExponentialLR, gamma: 0.5}", "scheduler=none", None),
        ("model: {_target_: mine.Net, width: 3}", "model=mlp", None),
        ("strategy: {_target_: mine.Gossip}", "strategy=single", None),
        ("data: {_target_: mine.read}", "data=digits", None),
        ("task: {kind: regression, outputs: probabilities}", "task=auto", "task.outputs=probabilities"),
        ("split: {kind: kfold, folds: 3, fold: 1, test: 0.2}", "split=random", "split=random split.test=0.2"),
        (
            "defaults: [/trainer: quick]\ntrainer: {epochs: 7, patience: 2}",
            "trainer=long",
            "trainer=long trainer.patience=2",
        ),
        ("defaults: [/model/head: a]\nmodel: {head: {width: 2}}", "model/head=b model=custom model._target_=a.B", None),
        ("split: {kind: kfold, folds: 10}", "split=kfold", "split=kfold split.folds=10"),
        ("width: 3\nmodel: {hidden: ['${width}']}", "model=cnn", None),
        ("width: 3\nmodel: {hidden: ['${width}']}", "model.hidden=[8]", None),
        ("optimizer: {lr: 0.5}", "optimizer=sgd", "optimizer.lr=0.5"),
        (
            "defaults: [override /model: custom]\nmodel: {_target_: a.B}",
            "model=custom",
            "model=custom model._target_=a.B",
        ),
        (
            "optimizer: {_target_: a.B, lr: 0.5}",
            "optimizer=sgd optimizer._target_=a.C",
            "optimizer._target_=a.C optimizer.lr=0.5",
        ),
    ],
)
def test_an_option_that_the_command_picks_wins(in_file, picked, alone):
    write({"experiment/mine": in_file, "trainer/quick": "epochs: 1", "trainer/long": "epochs: 10"})
    write({"model/head/a": "_target_: a.A", "model/head/b": "_target_: a.B"})
    ours, expected = settings("+experiment=mine", *picked.split()), settings(*(alone or picked).split())
    assert ours.model_dump(exclude={"choices"}) == expected.model_dump(exclude={"choices"})


@pytest.mark.parametrize("recipes", ["+experiment=[rms,seed]", "+experiment=seed +debug=rms"])
def test_an_option_wins_over_a_class_that_any_file_names(recipes):
    rms = "optimizer: {_target_: torch.optim.RMSprop}"
    write({"experiment/rms": rms, "experiment/seed": "seed: 3", "debug/rms": f"# @package _global_\n{rms}"})
    assert settings(*recipes.split()).optimizer["_target_"] == "torch.optim.RMSprop"
    ours = settings(*recipes.split(), "optimizer=sgd")
    assert (ours.optimizer, ours.seed) == (settings().optimizer, 3)


def test_a_recipe_or_a_single_key_turns_logging_on():
    write({"experiment/mine": "defaults: [override /hydra/job_logging: default]"})
    usual = settings("hydra/job_logging=default").hydra.job_logging
    assert settings("+experiment=mine").hydra.job_logging == usual
    loggers = {"loggers": {"mine": {"level": "DEBUG"}}}
    assert settings("hydra.job_logging.loggers.mine.level=DEBUG").hydra.job_logging == usual | loggers


def test_neither_a_copied_variable_nor_an_unused_key_is_stored(monkeypatch):
    monkeypatch.setenv("TOKEN", "qxzjkvw-qxzjkvw")
    write({"experiment/mine": "db: {host: near, password: qxzjkvw}\ntracking: {experiment: '${db.host}'}"})
    words = ["+experiment=mine", "hydra.job.env_copy=[TOKEN]", "tracking.run_name=${hydra:job.env_set.TOKEN}"]
    config = Composer().compose(words).config
    assert (config.settings.tracking.experiment, config.settings.tracking.run_name) == ("near", "qxzjkvw-qxzjkvw")
    assert "qxzjkvw" not in str([config.stored, config.origin])


@pytest.mark.parametrize(("key", "value"), [("_convert_", "none"), ("_recursive_", False)])
def test_a_way_of_building_applies_only_to_a_run_that_was_trained_with_it(key, value):
    stored = Composer().compose([f"model.{key}={value}"]).config.stored
    assert amend(stored, []).settings.model[key] == value
    del stored["hydra"]  # As in a run of format 1, whose class got plain containers and built parts.
    assert key not in amend(stored, []).settings.model


def test_an_older_search_composes_its_trials_as_it_began():
    words = ["tracking.run_name=${hydra:sweep.dir}", "hydra.sweep.dir=there"]
    assert Composer(as_before=True).compose(words, number=0).config.stored["tracking"]["run_name"] == "there"


def test_a_note_names_the_values_that_an_option_replaces():
    write({"experiment/mine": "optimizer: {_target_: torch.optim.RMSprop, alpha: 0.5}"})
    notes = Composer().compose(["+experiment=mine", "optimizer=sgd", "model=cnn"]).notes
    assert notes == ["optimizer=sgd replaces the recipe's optimizer._target_, optimizer.alpha."]


def test_resuming_takes_the_path_of_the_weights_as_it_was_typed():
    stored = Composer().compose(["trainer.weights=first/best.pt"]).config.stored
    assert amend(stored, ["trainer.weights=first/best.pt"]).stored == stored


def test_a_note_names_the_arguments_that_another_class_inherits():
    write({"experiment/mine": "optimizer: {_target_: torch.optim.RMSprop, lr: 0.02}"})
    composed = Composer().compose(["+experiment=mine"])
    assert composed.config.settings.optimizer["momentum"] == 0.9
    assert [note.partition(". ")[0] for note in composed.notes] == [
        "torch.optim.RMSprop inherits momentum=0.9 from optimizer=sgd"
    ]
    assert not Composer().compose(["+experiment=mine", "optimizer.momentum=0"]).notes


def test_the_runs_of_a_sweep_share_the_time():
    composer = Composer()
    assert len({composer.compose(["tracking.run_name=${now:%f}"]).config.settings.tracking.run_name for _ in "ab"}) == 1


@pytest.mark.parametrize(
    ("words", "in_file", "model"),
    [
        ([], "seed: 1", "forecaster"),
        (["model=mlp"], "seed: 1", "mlp"),
        (["model.hidden=[256,128]"], "seed: 1", "mlp"),
        (["trainer.weights=best.pt"], "seed: 1", "mlp"),
        ([], "model:\n  dropout: 0.0", "mlp"),
        ([], "defaults:\n  - override /model: mlp", "mlp"),
    ],
)
def test_a_series_gets_its_own_model_only_if_nothing_is_said_of_the_model(words, in_file, model):
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/mine.yaml").write_text(f"# @package _global_\n{in_file}\n")
    chosen = settings("+experiment=mine", "data=timeseries", "data.path=a.csv", *words, config_dir="conf")
    assert chosen.choices["model"] == chosen.model["_target_"].split(".")[2] == model


def test_the_users_files_win_over_the_packaged_ones():
    Path("conf/optimizer").mkdir(parents=True)
    Path("conf/optimizer/sgd.yaml").write_text("_target_: torch.optim.SGD\nlr: 0.123\n")
    assert settings(config_dir="conf").optimizer["lr"] == 0.123


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        ("CO(GT)", "CO(GT)"),
        ("Température", "Température"),
        ("[CO(GT), fixed acidity,PM2.5]", ["CO(GT)", "fixed acidity", "PM2.5"]),
        ("~/it's here/a=b", "~/it's here/a=b"),
        ("'a,b'", "a,b"),
        ("Flow [m³/s]", "Flow [m³/s]"),
        ("[[1,2],[-200,null]]", [[1, 2], [-200, None]]),
        ("[{a:1,b:2}]", [{"a": 1, "b": 2}]),
        ("${seed}", 0),
        ("${hydra:job.name}", "exptrain"),
    ],
)
def test_values_need_no_quoting(typed, value):
    assert settings("model=custom", "model._target_=a.B", f"model.x={typed}").model["x"] == value


@given(st.text("abé ()'\\/=#&;", max_size=12))
def test_any_name_survives_hydras_grammar(middle):
    from hydra.core.override_parser.overrides_parser import OverridesParser

    name = f"é{middle}".strip()
    assert OverridesParser.create().parse_override(Override("key", name).for_hydra()).value() == name


def test_cfg_job_prints_the_config_and_does_not_train(capsys):
    assert cli.main(["--cfg", "job", "+strategy=ddp_cpu", "optimizer.lr=0.5"]) == 0
    assert yaml.safe_load(capsys.readouterr().out)["optimizer"]["lr"] == 0.5
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("flags", "shown"), [("--cfg hydra", "sweeper"), ("--info defaults", "data/digits"), ("--hydra-help", "--multirun")]
)
def test_hydras_other_flags(flags, shown, capsys):
    assert cli.main(flags.split()) == 0
    assert shown in capsys.readouterr().out


@pytest.mark.parametrize("word", ["--help", "trainer.epoch=1"])
def test_help_and_mistyped_keys_are_answered_without_torch(word):
    code = f"import sys; from exptrain.cli import main; main([{word!r}]); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


def test_nothing_stays_from_an_earlier_composition():
    (recipe := Path("conf/experiment/mine.yaml")).parent.mkdir(parents=True)
    for seed, words, epochs in [(1, ["trainer.epochs=3"], 3), (1, [], 10), (2, ["trainer.epochs=4"], 4), (2, [], 10)]:
        recipe.write_text(f"# @package _global_\nseed: {seed}\n")
        settings = Composer("conf").compose(["experiment=mine", *words]).config.settings
        assert (settings.seed, settings.trainer.epochs) == (seed, epochs)


def test_composing_needs_none_of_the_private_names_that_speed_it_up(monkeypatch):
    expected = settings("model=cnn")
    monkeypatch.delattr("hydra.plugins.config_source.ConfigSource._normalize_file_name")
    loader = Composer().loader
    monkeypatch.undo()  # This release of Hydra calls it itself.
    monkeypatch.setattr("exptrain.config.files.config_loader", lambda *_: loader)
    assert type(loader).__name__ == "ConfigLoaderImpl"
    assert settings("model=cnn") == expected


def test_a_folder_is_named_by_the_time_of_its_own_composition():
    for _ in range(2):
        Composer().compose([])
    time.sleep(1.05 - time.time() % 1)
    before = time.strftime("outputs/%Y-%m-%d/%H-%M-%S")
    assert str(Composer().compose([]).run_dir) >= before

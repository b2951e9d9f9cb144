"""Each idiom of Hydra's manual, typed alike to exptrain and to a plain `@hydra.main` program on the same files."""

import json
import multiprocessing
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import hydra
import pytest
import yaml

import exptrain
from exptrain import cli
from exptrain.config.compose import Composer
from exptrain.config.groups import PACKAGED
from tests.harness import Command, Run, train

PROBES = "tests.config.probes"
RECIPE = f"""
defaults:
  - override /model: custom
  - override /hydra/launcher: basic
model:
  _target_: {PROBES}.Net
trainer: {{epochs: 1, batch_size: 1000}}
strategy: {{workers: 1}}
tracking: {{enabled: false}}
hydra:
  run: {{dir: out}}
  sweep: {{dir: out}}
"""


@pytest.fixture(autouse=True)
def project(monkeypatch):
    monkeypatch.setenv("PROBE_FILE", str(Path("probe.jsonl").absolute()))
    write("experiment/base", RECIPE, is_global=True)
    write("experiment/mine", "defaults: [base]", is_global=True)


def write(name, text, is_global=False):
    (path := Path(f"conf/{name}.yaml")).parent.mkdir(parents=True, exist_ok=True)
    path.write_text("# @package _global_\n" * is_global + text)


def recipe(text, defaults=""):
    write("experiment/mine", f"defaults: [base, {defaults}]\n{text}", is_global=True)


def noted():
    lines = Path("probe.jsonl").read_text().splitlines()
    Path("probe.jsonl").unlink()
    return [json.loads(line) for line in lines]


def plain_program(words):
    def main(config):
        hydra.utils.instantiate(config.model)

    main.__code__ = main.__code__.replace(co_filename="exptrain.py")  # Hydra names the job after the file.
    main.__module__ = None
    sys.argv = ["exptrain.py", "--config-dir", "conf", *words]
    hydra.main(str(PACKAGED), "exptrain", version_base="1.3")(main)()


def under_hydra(*words):
    process = multiprocessing.get_context("fork").Process(target=plain_program, args=([*words, "experiment=mine"],))
    process.start()
    process.join()
    assert process.exitcode == 0
    shutil.move("out", "hydras")
    return noted()


def without_pictures():
    mock.patch("exptrain.run.runner.draw_curves").start()
    mock.patch("exptrain.sweep.scheduler.report").start()


def under_exptrain(*words):
    command = Command(*words, "experiment=mine", before=without_pictures)
    assert command.wait() == 0, command.output
    return noted()


def assert_alike(*words):
    """Returns what both saw."""
    theirs = under_hydra(*words)
    assert under_exptrain(*words) == theirs
    return theirs


def refusal(capsys, *words):
    assert cli.main([*words, "experiment=mine"]) == 2
    assert not Path("out").exists()
    return capsys.readouterr().err


def test_a_recipe_can_be_a_sweep():
    recipe("hydra:\n  mode: MULTIRUN\n  sweeper:\n    params:\n      +model.a: 1,2\n      +model.b: range(2)")
    seen = assert_alike("+model.b=5,6")
    assert [(one["a"], one["b"]) for one in seen] == [(1, 5), (1, 6), (2, 5), (2, 6)]


def test_the_command_overrides_the_recipes_mode():
    recipe("hydra:\n  mode: MULTIRUN\n  sweeper:\n    params:\n      +model.a: 1,2")
    with pytest.raises(exptrain.ConfigError, match=r"hydra\.mode=RUN"):
        train("experiment=mine")
    assert len(assert_alike("hydra.mode=RUN")) == 1


def test_the_environment_is_set_and_copied(monkeypatch):
    monkeypatch.setenv("SEEN_TOKEN", "open-sesame")
    recipe(
        "model: {look_at: surroundings, a: '${oc.env:SEEN_RANK}'}\n"
        "hydra:\n  job:\n    env_set: {SEEN_RANK: 'r${hydra:job.num}', SEEN_N: 3}\n    env_copy: [SEEN_TOKEN]"
    )
    seen = assert_alike("-m", "seed=0,1")
    assert seen[1]["environment"] == {"SEEN_RANK": "r1", "SEEN_N": "3", "SEEN_TOKEN": "open-sesame"}
    assert not [path for path in Path("out").rglob("*.*") if b"open-sesame" in path.read_bytes()]

    exptrain.load("out/1")
    exptrain.resume("out/1", "trainer.epochs=2", quiet=True)
    assert noted() == [seen[1]] * 2
    assert "SEEN_N" not in os.environ
    monkeypatch.delenv("SEEN_TOKEN")
    with pytest.raises(exptrain.ConfigError, match="env_copy names SEEN_TOKEN"):
        exptrain.resume("out/1", "trainer.epochs=3")


@pytest.mark.parametrize("sweep", [[], ["-m"]])
def test_the_job_changes_into_its_folder(sweep):
    [seen] = assert_alike(*sweep, "hydra.job.chdir=true", "+model.look_at=surroundings")
    assert (seen["cwd"], seen["file"]) == (str(Path("out", "0" * len(sweep)).absolute()), str(Path("a.csv").absolute()))


def test_exptrains_own_paths_and_the_users_modules_are_found_after_a_change_of_folder(capsys):
    Path("rows.csv").write_text("x,y\n" + "".join(f"{n},{2 * n + 0.5}\n" for n in range(40)))
    Path("beside.py").write_text("from pathlib import Path\n\ndef mark(run):\n    Path('mark').touch()\n")
    words = ["data=table", "data.path=rows.csv", "data.targets=y", "hooks.before_epoch=beside.mark"]
    run = train(*words, "hydra.job.chdir=true", "trainer.epochs=1")
    assert (run.dir / "mark").exists()
    assert cli.main(["evaluate", str(run.dir)]) == 0
    assert json.loads(capsys.readouterr().out)["mse"] == pytest.approx(run.summary["test"]["mse"])


CALLBACKS = f"""
hydra:
  callbacks:
    first: {{_target_: {PROBES}.Listener, name: first}}
    second: {{_target_: {PROBES}.Listener, name: '${{hydra.job.name}}-${{trainer.epochs}}'}}
"""


@pytest.mark.parametrize("words", [["seed=4"], ["-m", "seed=4,5"]])
def test_callbacks_are_called_in_hydras_order(words):
    recipe(CALLBACKS.replace("${hydra.job.name}", "second"))
    assert len(assert_alike(*words)) == (9 if len(words) == 1 else 14)


def test_callbacks_hear_of_runs_on_other_cores_and_of_failures():
    recipe(CALLBACKS)
    words = ["-m", "hydra/launcher=cores", "+model._args_=[]", "trainer.monitor=val/loss,val/absent", "experiment=mine"]
    assert Command(*words, before=without_pictures).wait() == 1
    heard = [event[1:3] for event in noted() if isinstance(event, list) and event[0] == "exptrain-1"]
    assert (heard[0][0], heard[-1]) == ("multirun starts", ["multirun ends"])
    assert sorted(status for event, status in heard[1:-1] if event == "job ends") == ["COMPLETED", "FAILED"]


VALUES = ["runtime.output_dir", "runtime.cwd", "runtime.choices.model", "runtime.version", "job.name", "mode"]


@pytest.mark.parametrize(
    ("words", "more"),
    [([], ["run.dir", "job.config_name"]), (["-m", "seed=3,4"], ["sweep.dir", "sweep.subdir", "job.num", "job.id"])],
)
def test_hydras_values_are_interpolated_and_can_be_asked_for(words, more):
    values = {key.replace(".", "_"): f"<${{hydra:{key}}}>" for key in VALUES + more}
    recipe(yaml.safe_dump({"model": values | {"look_at": "HydraConfig"}}))
    seen = assert_alike(*words, "hydra.job.name=mine")
    assert seen[-1]["runtime_output_dir"] == f"<{Path('out', '1' if words else '').absolute()}>"


def test_the_output_dir_is_the_folder_that_the_run_is_in():
    recipe("model: {folder: '${hydra:runtime.output_dir}/cache'}\nhydra: {run: {dir: 'out/${now:%Y}'}}")
    first, second = train("experiment=mine").dir, train("experiment=mine").dir
    second.rename("moved")
    exptrain.resume("moved", "trainer.epochs=2", quiet=True)
    assert Command("rerun", first, "hydra.run.dir=again", before=without_pictures).wait() == 0
    folders = [first, second, Path("moved").absolute(), Path("again").absolute()]
    assert [seen["folder"] for seen in noted()] == [f"{folder}/cache" for folder in folders]


def test_the_store_may_lie_in_the_sweeps_folder():
    words = ["-m", "tracking.enabled=true", "tracking.uri=sqlite:///${hydra:sweep.dir}/mlflow.db"]
    under_exptrain(*words)
    assert Run("out/0").summary["mlflow"]["tracking_uri"] == f"sqlite:///{Path('out/mlflow.db').absolute()}"


def test_folders_are_named_by_the_overrides():
    recipe("hydra:\n  sweep: {subdir: '${hydra.job.override_dirname}'}\n  job:\n    config:\n      override_dirname:\n"
           "        {exclude_keys: [experiment], item_sep: _, kv_sep: '-'}")  # fmt: skip
    assert_alike("-m", "seed=1,2", "optimizer.lr=0.1")
    for folder in ("out", "hydras"):
        assert sorted(path.name for path in Path(folder).glob("*seed*")) == [
            f"optimizer.lr-0.1_seed-{n}" for n in (1, 2)
        ]


def own_groups():
    write("trainer/quick", "epochs: 2\npatience: 7")
    write("trainer/slow", "epochs: 3")
    write("model/encoder/small", f"_target_: {PROBES}.Part\nwidth: 2")
    write("model/encoder/wide", "defaults: [small, _self_]\nwidth: 9\nepochs: ${trainer.epochs}")
    write("debug/loud", "model: {loud: true}", is_global=True)
    write("debug/seeded", "seed: 8\nmodel: {seed: '${seed}'}", is_global=True)
    write("paths/here", "root: ${oc.env:PROBE_FILE}\ncache: ${paths.root}/cache\nunused: ${oc.env:ABSENT}")


@pytest.mark.parametrize(
    "words",
    [
        ["+trainer=quick", "+model/encoder=wide"],
        ["+model/encoder=small", "model.encoder.width=5", "+model/encoder@model.decoder=wide"],
        ["+debug=[loud,seeded]", "+model.a={b:[1,2]}", "++model.a.c=3", "~model.a.b"],
        ["+paths=here", "+model.cache=${paths.cache}", "+width=4", "+model.width=${width}"],
        ["-m", "+model/encoder=glob(*)", "+trainer=quick,slow"],
    ],
    ids=["groups", "packages", "several", "variables", "swept"],
)
def test_the_users_own_groups(words):
    own_groups()
    assert_alike(*words, "+model._convert_=all", "+model.epochs=${trainer.epochs}")


def test_a_group_of_the_recipe_is_overridden_and_deleted():
    own_groups()
    recipe(
        "model: {_convert_: all, epochs: '${trainer.epochs}'}",
        "/trainer: quick, /model/encoder: small, optional /no: x",
    )
    [seen] = assert_alike("trainer=slow", "~model/encoder")
    assert (seen["epochs"], "encoder" in seen) == (3, False)
    assert Composer().compose(["experiment=mine", "+trainer=slow"]).config.settings.choices["trainer"] == "slow"


def test_a_variable_from_the_environment_is_read_again_on_resuming(monkeypatch):
    own_groups()
    run = train("experiment=mine", "paths=here", "model.cache=${paths.cache}")
    assert os.environ["PROBE_FILE"] not in (run.dir / "config.yaml").read_text()
    exptrain.resume(run.dir, "trainer.epochs=2", quiet=True)
    assert [seen["cache"] for seen in noted()] == [f"{os.environ['PROBE_FILE']}/cache"] * 2


def test_the_search_path_is_extended():
    Path("elsewhere/model/size").mkdir(parents=True)
    Path("elsewhere/model/size/big.yaml").write_text("# @package model\nwidth: 11")
    [seen] = assert_alike(f"hydra.searchpath=[file://{Path('elsewhere').absolute()}]", "+model/size=big")
    assert seen["width"] == 11


NESTED = f"""
  a: {{b: [1, {{c: 2}}], part: {{_target_: {PROBES}.Part, _args_: [[1], {{d: 1}}], e: [2]}}}}
  part: {{_target_: {PROBES}.Part, f: {{g: 1}}, inner: {{_target_: {PROBES}.Part, h: [1], _convert_: all}}}}
  later: {{_target_: {PROBES}.Part, _partial_: true, _args_: [1], i: 2}}
  lazy: {{_target_: {PROBES}.Part, _recursive_: false, unbuilt: {{_target_: absent.Thing}}}}
  kind: {{_target_: hydra.utils.get_class, path: torch.nn.ReLU}}
  _args_: [{{_target_: {PROBES}.Part}}, [3]]
"""


@pytest.mark.parametrize("conversion", ["none", "partial", "object", "all"])
def test_arguments_are_built_and_converted(conversion):
    recipe(f"model:\n  _convert_: {conversion}{NESTED}")
    assert_alike()


def test_a_model_may_build_its_own_parts():
    recipe(f"model:\n  _recursive_: false{NESTED}")
    [seen] = assert_alike("-m")
    assert seen["part"][0] == "DictConfig"


def test_without_convert_the_arguments_are_plain():
    recipe(f"model:{NESTED}")
    [seen] = under_exptrain()
    assert seen["a"][1]["b"] == ["list", [1, ["dict", {"c": 2}]]]


def test_a_partial_optimizer_and_scheduler_train_as_the_whole_ones_do():
    words = ["optimizer=adam", "scheduler=cosine", "trainer.epochs=1", "strategy.workers=1"]
    keys = [f"{group}.{key}" for group in ("optimizer", "scheduler") for key in ("_partial_=true", "_convert_=all")]
    assert train(*words, *keys, "model._recursive_=true").series("val/loss") == train(*words).series("val/loss")


@pytest.mark.parametrize("verbose", ["false", PROBES])
def test_logging_goes_to_the_jobs_file(verbose):
    assert_alike("hydra/job_logging=default", f"hydra.verbose={verbose}", "+model.look_at=logging")
    ours, theirs = (
        [line.partition("]")[2] for line in Path(folder, "exptrain.log").read_text().splitlines() if PROBES in line]
        for folder in ("out", "hydras")
    )
    assert ours == theirs
    assert len(ours) == (1 if verbose == "false" else 2)


def test_the_output_subdir_holds_hydras_three_files():
    assert_alike("hydra.output_subdir=.hydra", "seed=3")
    ours, theirs = (
        {p.stem: yaml.safe_load(p.read_text()) for p in Path(f, ".hydra").iterdir()} for f in ("out", "hydras")
    )
    assert (ours["overrides"], ours["config"]["model"]) == (theirs["overrides"], theirs["config"]["model"])
    assert ours["hydra"]["hydra"]["runtime"]["output_dir"] == theirs["hydra"]["hydra"]["runtime"]["output_dir"]


def test_a_calling_hydra_application_keeps_its_own_config():
    def application(_):
        train("experiment=mine", "model.look_at=HydraConfig")

    def run():
        sys.argv = ["outer.py", "hydra.job.name=outer", "+model=custom"]
        hydra.main(str(PACKAGED), version_base="1.3")(application)()

    (process := multiprocessing.get_context("fork").Process(target=run)).start()
    process.join()
    assert [seen["name"] for seen in noted()] == ["outer"]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--config-name=other", "+experiment=NAME"),
        ("-cp other", "--config-dir"),
        ("--experimental-rerun out/config.pickle", "exptrain rerun"),
        ("-m hydra/sweeper=optuna", "search.trials"),
        ("-m hydra.sweeper.n_trials=3", "search.trials"),
        ("-m hydra.sweeper.max_batch_size=2", "hydra.launcher.cores"),
        ("hydra.help.header=hello", "--help of its own"),
        ("hydra.job.env_set.OMP_NUM_THREADS=4", "strategy.threads"),
        ("hydra.job.env_copy=[ABSENT]", "ABSENT, which is not set"),
        ("hydra.job.chdri=true", "Did you mean chdir?"),
        ("hydra.runtime.output_dir=a", "cannot be set"),
        ("hydra.output_subdir=.", "would overwrite"),
        ("hydra.callbacks.a._target_=absent.Thing", "hydra.callbacks.a._target_=absent.Thing: there is no module"),
        ("~trainer.epochs=7", "is 1 and not 7"),
        ("+trainer=quack", "Did you mean quick?"),
        ("+width=3", "allowed if an interpolation uses it"),
        ("+paths=here model.a=${paths.cache} paths.rot=a", "paths.rot would have no effect"),
        ("model._convert_=some", "should be one of none, partial"),
        ("model._recursive_=never", "should be true or false"),
        ("model._args_=3", "should be a list"),
    ],
)
def test_what_does_not_work_is_refused_with_the_way_to_do_it(words, said, capsys):
    own_groups()
    assert said in refusal(capsys, *words.split())

"""What a link opens on. The stored view is put to the store as the UI would put it."""

import json
import re
import shutil
from pathlib import Path
from unittest.mock import MagicMock

import pytest
from mlflow import MlflowClient

from exptrain import ConfigError, cli
from exptrain.storage.folder import RunFolder, SweepFolder, open_any
from exptrain.tracking.names import run_name
from exptrain.tracking.pages import find_pages
from exptrain.tracking.view import store_view, sweep_view
from tests.harness import Command, own, train

SMALL = ["trainer.epochs=1", "strategy.workers=1"]
BY_ACCURACY = "trainer.monitor=val/accuracy"


def client():
    return MlflowClient(f"sqlite:///{Path('outputs/mlflow.db').absolute()}")


def opened(path=None):
    """The runs in their order, and the columns, that `exptrain ui [DIR]` shows."""
    page, _ = find_pages(client(), ["1"], path and open_any(path))
    key = re.search(r"viewStateShareKey=(\w+)", page)[1]
    view = json.loads(client().get_experiment("1").tags[f"mlflow.sharedViewState.{key}"])
    order = f"{view['orderByKey']} {'ASC' if view['orderByAsc'] else 'DESC'}"
    return client().search_runs(["1"], view.get("searchFilter", ""), order_by=[order]), view["selectedColumns"]


def numbers(runs):
    return [run.info.run_name.split()[0] for run in runs]


def test_a_sweep_is_shown_apart_from_other_runs_and_failures_come_last():
    train(*SMALL, "tracking.enabled=true", "hydra.run.dir=alone")
    words = ["-m", *SMALL, BY_ACCURACY, "optimizer.lr=1e30,1e-6,0.05", "tracking.enabled=false"]
    assert Command(*words, "hydra.sweep.dir=my sweep").wait() == 1
    with pytest.raises(ConfigError, match="exptrain sync"):
        opened("my sweep")
    Path("my sweep/comparison_heat_map.png").touch()
    assert cli.main(["sync", "my sweep"]) == 0
    (parent,) = client().search_runs(["1"], "attributes.run_name = 'sweep over lr'")
    assert "comparison_heat_map.png" in [file.path for file in client().list_artifacts(parent.info.run_id)]
    for path in (None, "my sweep", "my sweep/1"):
        runs, columns = opened(path)
        assert numbers(runs) == ["2", "1", "0"]
        assert columns[:3] == ["metrics.`best/val_accuracy`", "params.`optimizer.lr`", "metrics.`best/val_loss`"]
    assert len(opened("alone")[0]) == 5
    (own_page,) = find_pages(client(), ["1"], open_any("alone"))[1].values()
    assert f"/runs/{open_any('alone').summary()['mlflow']['run_id']}?" in own_page

    shutil.rmtree("my sweep")
    assert opened()[1] == columns
    client().delete_experiment_tag("1", f"mlflow.sharedViewState.{parent.info.run_id}")  # As in an older store.
    runs, columns = opened()
    assert numbers(runs) == ["2", "1", "0"]
    assert columns[:2] == ["metrics.`best/val_loss`", "params.`optimizer.lr`"]


def test_single_runs_are_ranked_with_the_keys_in_which_they_differ():
    good = train(*own(), "tracking.enabled=true", "optimizer.lr=0.05")
    train(*own(), "tracking.enabled=true", "optimizer.lr=0.0", "tracking.run_name=my own")
    runs, columns = opened()
    assert [run.info.run_name for run in runs] == [f"{good.dir.name} single custom custom", "my own"]
    assert columns[0] == "metrics.`best/val_loss`"
    assert [column for column in columns if column.startswith("params")] == ["params.`optimizer.lr`"]


@pytest.mark.parametrize(("count", "mode"), [(99, "min"), (100, None)])
def test_single_runs_that_fill_a_page_stay_newest_first(count, mode):
    store = MagicMock()
    store.search_runs.return_value = [MagicMock()] * count
    assert store_view(store, "1", None, None).mode == mode


def test_each_kind_of_varied_key_finds_its_columns():
    config = {"choices": {"optimizer": "sgd"}, "optimizer": {"lr": 1}, "model": {"sizes": [1], "a`b'": 1}}
    config["data"] = {"fill": {"x": 0, "y": 1}, "filled": 1}
    varied = dict.fromkeys(["optimizer", "model.sizes.0", "model.a`b'", "data.fill"], "")
    Path("sweep").mkdir()
    SweepFolder("sweep").write_plan({"number": 0, "dir": "0", "varied": varied, "config": config})
    sweep_view(SweepFolder("sweep"), "abc").share(store := MagicMock(), "1")
    columns = json.loads(store.set_experiment_tag.call_args.args[2])["selectedColumns"]
    names = ["optimizer", "model.sizes", "model.a_b_", "data.fill.x", "data.fill.y"]
    assert [column for column in columns if column.startswith("params")] == [f"params.`{name}`" for name in names]


@pytest.mark.parametrize(("path", "lead"), [("sweep/12", "12"), ("sweep/lr=1", "beef"), ("sweep/lr=1/12", "beef")])
def test_a_name_begins_with_what_no_other_run_has(path, lead):
    Path("sweep").mkdir()
    Path("sweep/sweep.json").touch()
    summary = {"id": "beef0123", "sweep": {"run_name": "lr=1"}}
    assert run_name(RunFolder(path), {"choices": {}}, summary) == f"{lead} lr=1"


def test_a_key_of_the_users_own_is_a_column_and_a_folder_is_filled_in():
    words = ["-m", *SMALL, "+width=8,16", "model.hidden=[${width}]", "tracking.experiment=${hydra:sweep.dir}"]
    assert Command(*words, "hydra.sweep.dir=widths").wait() == 0
    runs, columns = opened()
    assert "params.`width`" in columns
    assert sorted(run.data.params["width"] for run in runs) == ["16", "8"]
    assert client().get_experiment("1").name == "widths"

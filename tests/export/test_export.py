import json
import os
import shutil
import signal
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from exptrain import cli
from exptrain.system.process import isolated
from tests import mine
from tests.harness import Command, own, train, wait_until
from tests.tracking.servers import free_port

RANDOM = np.random.default_rng(0)
ROWS = pd.DataFrame(
    {
        "id": range(90),
        "day": pd.date_range("2026-01-01", periods=90).strftime("%d.%m.%Y"),
        "weight (kg)": RANDOM.normal(5, 1, 90).round(3),
        "legs": RANDOM.integers(2, 9, 90),
        "colour": RANDOM.choice(["red", "green", None], 90),
        "kind": RANDOM.choice(["cat", "dog", "owl"], 90),
    }
)
ROWS.loc[1, "weight (kg)"] = np.nan
TABLE = "data.path=rows.csv", "trainer.epochs=1"


def finish(*words):
    command = Command(*words)
    assert command.wait() == 0, command.output
    return command.output


def served(model, request, store=None):
    """In a process of its own, since loading a model changes the path."""

    def ask():
        import mlflow

        mlflow.set_tracking_uri(store)
        return mlflow.pyfunc.load_model(str(model)).predict(request)

    return isolated(ask)


def predicted(run, source):
    finish("predict", run.dir, source, "--output", "answers.parquet")
    return pd.read_parquet("answers.parquet")


def assert_served_as_predicted(run, request, source, left_out):
    finish("export", run.dir)
    assert_same(served(run.dir / "model", request), predicted(run, source).drop(columns=left_out))


def assert_same(ours, theirs):
    assert len(ours) == len(theirs) > 0
    for name in theirs:
        is_float = theirs[name].dtype.kind == "f"
        assert list(ours[name]) == (pytest.approx(list(theirs[name]), abs=1e-6) if is_float else list(theirs[name]))


@pytest.mark.timeout(300)
def test_a_model_with_the_users_code_answers_over_http_when_all_else_is_gone():
    Path("project/parts").mkdir(parents=True)
    os.chdir("project")
    ROWS.to_csv("rows.csv", sep=";", decimal=",", index=False)
    Path("parts/__init__.py").touch()
    Path("parts/private.py").write_text("PASSWORD = 'never imported'\n")
    Path("parts/late.py").write_text("GAIN = 2\n")
    Path("net.py").write_text(
        "import torch\nclass Net(torch.nn.Linear):\n"
        "    def __init__(self, input_shape): super().__init__(*input_shape, 3)\n"
        "    def forward(self, x):\n        from parts.late import GAIN\n        return GAIN * super().forward(x)\n"
    )
    model = "model=custom", "model._target_=net.Net", "model.input_shape=from_data"
    run = train("data=table", *TABLE, "data.targets=kind", *model)
    written = predicted(run, "rows.csv").drop(columns=["row", "part"])
    finish("export", run.dir, "--output", "../model")
    as_text = pd.read_csv("rows.csv", sep=";", dtype=str)
    os.chdir("..")
    shutil.rmtree("project")
    assert sorted(path.name for path in Path("model/code/parts").glob("*.py")) == ["__init__.py", "late.py"]
    Path("net.py").write_text("raise ImportError('This is another module of that name.')")

    address = f"http://127.0.0.1:{(port := free_port())}"
    command = [sys.executable, "-P", "-m", "mlflow", "models", "serve", "-m", "model", "--env-manager=local"]
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    server = subprocess.Popen([*command, f"--port={port}"], env=environment, start_new_session=True)

    def post(rows):
        body = f'{{"dataframe_records": {rows.to_json(orient="records")}}}'.encode()
        request = urllib.request.Request(f"{address}/invocations", body, {"Content-Type": "application/json"})
        return pd.DataFrame(json.load(urllib.request.urlopen(request))["predictions"])

    def is_up():
        assert server.poll() is None
        try:
            return urllib.request.urlopen(f"{address}/ping")
        except OSError:
            return None

    try:
        wait_until(is_up, 200)
        assert_same(post(ROWS), written)
        assert_same(post(as_text), written)
        assert_same(post(ROWS[1:2]), written[1:2])
        with pytest.raises(urllib.error.HTTPError) as refused:
            post(ROWS.assign(legs="many"))
        assert "row 1, column legs: 'many' is not a number" in json.load(refused.value)["message"]
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def test_each_registered_version_keeps_its_own_weights():
    run, points = train(*own(), "tracking.enabled=true", "trainer.epochs=1"), mine.Points().x
    expected = []
    for version in (1, 2):
        assert f"models:/points/{version}" in finish("export", run.dir, "--register", "points")
        (model := mine.Net().double()).load_state_dict(run.weights("best.pt"))
        expected.append(model(points).softmax(1).detach())
        finish("resume", run.dir, "trainer.epochs=3")
    assert not torch.allclose(*expected)
    for version, chances in enumerate(expected, 1):
        given = served(f"models:/points/{version}", points.numpy(), run.summary["mlflow"]["tracking_uri"])
        np.testing.assert_allclose(given["probabilities"], chances, atol=1e-12)
        assert given["prediction"].tolist() == chances.argmax(1).tolist()


def test_a_forecast():
    ROWS[["day", "legs"]].to_csv("rows.csv", index=False)
    run = train("data=timeseries", *TABLE, "data.time=DAY", "data.window=4", "data.horizon=2")
    assert_served_as_predicted(run, pd.read_csv("rows.csv"), "rows.csv", "part")


def test_images():
    Path("photos").mkdir()
    for number in range(3):
        Image.fromarray(RANDOM.integers(0, 256, (20, 20), np.uint8)).save(f"photos/{number}.jpg")
    run, images = train("trainer.epochs=1"), [file.read_bytes() for file in sorted(Path("photos").iterdir())]
    assert_served_as_predicted(run, pd.DataFrame({"image": images}), "photos", "file")


@pytest.mark.parametrize("reader", ["exptrain.data.trees", "my_reader"])
def test_trees_also_from_a_users_reader(reader):
    Path("my_reader.py").write_text("from exptrain.data.trees import REQUEST_FORMAT, read, read_queries")
    trees = [f"({n % 2} (0 a{n % 3}) (1 b))" for n in range(20)]
    Path("trees.txt").write_text("\n".join(trees))
    run = train(
        "data=trees", "data.path=trees.txt", f"data._target_={reader}.read", "model=tree_lstm", "trainer.epochs=1"
    )
    assert_served_as_predicted(run, pd.DataFrame({"tree": trees}), "trees.txt", "line")


def test_what_cannot_be_exported_is_refused_and_nothing_is_overwritten(capsys):
    Path("mine").mkdir()
    Path("mine/notes.txt").touch()
    assert cli.main(["export", str(train(*own()).dir), "--output", "mine"]) == 2
    assert "is in use" in capsys.readouterr().err
    assert cli.main(["export", str(train("trainer.epochs=1", model=mine.Net(), data=mine.Points()).dir)]) == 2
    assert "model=custom" in capsys.readouterr().err


def fit(model, batch):
    return model(batch[0]).square().mean()


def test_outputs_are_not_silently_taken_for_classes_nor_a_collate_function_left_out():
    run = train(*own(), f"task.step={__name__}.fit", "loader.collate_fn=torch.utils.data.default_collate")
    refused = Command("export", run.dir)
    assert refused.wait() == 2
    assert "add loader.collate_fn=null" in refused.output
    assert "add task.kind=regression" in finish("export", run.dir, "loader.collate_fn=null")
    finish("export", run.dir, "loader.collate_fn=null", "task.kind=regression")
    (model := mine.Net().double()).load_state_dict(run.weights("best.pt"))
    points = mine.Points().x
    np.testing.assert_allclose(served(run.dir / "model", points.numpy())["prediction"], model(points).detach())

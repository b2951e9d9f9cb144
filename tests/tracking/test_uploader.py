"""What the store fails to take holds back nothing else. The store is a mock."""

from pathlib import Path
from unittest.mock import MagicMock

import pytest
from mlflow.exceptions import MlflowException

from exptrain.storage.folder import RunFolder
from exptrain.tracking.uploader import RunUploader

NOTES = ["a-000000001.txt", "b-000000001.txt"]


class Store:
    def __init__(self):
        self.points, self.files, self.errors, self.largest_batch = [], [], {}, 1000
        self.tags = {}
        self.client = MagicMock(log_batch=self.log_batch, log_artifact=self.log_artifact)
        self.client.get_experiment_by_name.return_value.name = "exptrain"
        self.client.get_experiment_by_name.return_value.lifecycle_stage = "active"
        self.client.create_run.return_value.info.run_id = "1"
        self.client.get_run.return_value.info.artifact_uri = "s3://bucket"
        self.client.get_run.return_value.data.params = {}

    def log_batch(self, run_id, metrics=(), params=(), tags=(), synchronous=True):
        if len([*metrics, *params, *tags]) > self.largest_batch:
            raise MlflowException("API request to endpoint log-batch failed with error code 413 != 200.")
        self.points += [point.step for point in metrics]
        self.tags |= {tag.key: tag.value for tag in tags}

    def log_artifact(self, run_id, path, folder):
        if error := self.errors.get(Path(path).name):
            raise error
        self.files.append(Path(path).name)

    def status(self):
        return self.client.set_terminated.call_args.args[1]


@pytest.fixture
def store():
    return Store()


@pytest.fixture
def uploader(store):
    Path("run/artifacts").mkdir(parents=True)
    for name in ("curves.png", "best.pt", *(f"artifacts/{note}" for note in NOTES)):
        Path("run", name).touch()
    folder = MagicMock(RunFolder, path=Path("run"))
    folder.config.return_value = {"choices": {}, "tracking": {"experiment": "exptrain", "run_name": "x"}}
    summary = {"id": "1", "status": "finished", "started": 0, "seconds": 1, "error": None, "mlflow": {}}
    summary["command"] = ["model=cnn", "seed=1"]
    folder.summary.return_value, folder.checkpoints.return_value = summary, []
    rows = [({"step": step, "time": 0, "loss": 1.0}, step + 1) for step in range(7)]
    folder.metrics = lambda offset: iter(rows[offset:])
    return RunUploader(folder, store.client, "http://127.0.0.1")


def test_a_file_that_fails_is_put_off_alone(store, uploader):
    store.errors = dict.fromkeys([NOTES[0], "curves.png"], ConnectionError("500"))
    uploader.upload()
    assert (store.files, store.status()) == ([NOTES[1], "best.pt"], "FINISHED")
    assert uploader.artifacts.take_error() is store.errors.pop("curves.png")
    store.errors.clear()
    uploader.upload()
    assert store.files[2:] == [NOTES[0], "curves.png"]
    assert not uploader.artifacts.take_error()


def test_a_run_brings_its_pictures_and_its_command(store, uploader):
    for name in ("confusion_matrix.png", "predictions.png"):
        Path("run", name).touch()
    uploader.upload()
    assert {"confusion_matrix.png", "predictions.png"} <= set(store.files)
    assert store.tags["command"] == "model=cnn seed=1"


def test_a_refusal_by_s3_is_named(store, uploader):
    denied, wrapped = Exception(), Exception()
    denied.response = {"Error": {"Code": "AccessDenied"}, "ResponseMetadata": {"HTTPStatusCode": 403}}
    wrapped.__context__ = denied
    store.errors = {"curves.png": denied, "best.pt": wrapped}
    uploader.upload()
    assert uploader.artifacts.refused == {"curves.png": "403 AccessDenied", "best.pt": "403 AccessDenied"}


def test_a_batch_that_is_too_large_is_halved(store, uploader):
    store.largest_batch = 1
    uploader.upload()
    assert (store.points, store.status()) == (list(range(7)), "FINISHED")


def test_the_status_arrives_even_if_no_batch_does(store, uploader):
    store.largest_batch = 0
    with pytest.raises(MlflowException, match="413"):
        uploader.upload()
    assert store.status() == "FINISHED"

import os
import re
import signal
from pathlib import Path

import numpy as np
import torch
from mlflow import MlflowClient
from PIL import Image

import exptrain
from exptrain import cli
from exptrain.storage.folder import RunFolder
from exptrain.tracking.upload_queue import UploadQueue
from tests.harness import Command, Run, own, train, wait_until


def save(run, step):
    (folder := run.dir / "artifacts").mkdir(exist_ok=True)
    for name in ("fakes", "größe"):
        Image.new("L", (4, 4), step).save(folder / f"{name}-{step:09}.png")
    (folder / f"poem-{step:09}.txt").write_text(f"verse {step}")
    (folder / f".poem-{step + 1:09}.txt.7.tmp").write_text("half")


def test_what_hooks_save_arrives_once_and_images_by_step(monkeypatch):
    run = train(*own(), "tracking.enabled=true")
    uri, run_id = run.summary["mlflow"]["tracking_uri"], run.summary["mlflow"]["run_id"]
    client, uploads = MlflowClient(uri), UploadQueue(uri)

    def images():
        files = [file.path for file in client.list_artifacts(run_id, "images") if file.path.endswith(".png")]
        return sorted((*re.match(r"images/(.+)\+step\+(\d+)", file).groups(), file) for file in files)

    (run.dir / "weights").mkdir()
    (run.dir / "weights/step-000000007.pt").touch()
    uploads.watch(RunFolder.open(run.dir), is_over=False)
    assert uploads.upload() is None
    save(run, 3)

    def lose_the_answer(*arguments, **options):
        raise ConnectionError

    with monkeypatch.context() as patch:
        patch.setattr(MlflowClient, "set_tag", lose_the_answer)
        assert isinstance(uploads.upload(), ConnectionError)
    assert uploads.upload() is None
    assert len(images()) == 2

    save(run, 5)
    exptrain.resume(run.dir, "trainer.epochs=3", quiet=True)
    save(run, 7)
    (run.dir / "tracking.json").unlink()
    assert cli.main(["sync", str(run.dir)]) == 0
    assert [found[:2] for found in images()] == [(key, step) for key in ("fakes", "gr_f6_dfe") for step in "357"]
    for _, step, file in images():
        assert (np.array(Image.open(client.download_artifacts(run_id, file, "."))) == int(step)).all()
    assert client.get_run(run_id).data.tags["mlflow.loggedImages"] == "True"
    texts = [file.path for file in client.list_artifacts(run_id, "artifacts")]
    assert [Path(client.download_artifacts(run_id, t, ".")).read_text() for t in texts] == [f"verse {n}" for n in "357"]
    assert "weights" not in [file.path for file in client.list_artifacts(run_id)]


def draw(run):
    if run.epoch == 1:
        run.save("noise", torch.rand(4, 1, 8, 8))


def test_an_image_arrives_while_the_run_goes_on():
    endless = "tracking.enabled=true", "hydra.run.dir=run", "trainer.epochs=100000", "model.pause=0.01"
    command = Command(*own(), *endless, f"hooks.after_validation={__name__}.draw")
    try:
        run_id = wait_until(lambda: Run("run").summary["mlflow"]["run_id"])
        client = MlflowClient(Run("run").summary["mlflow"]["tracking_uri"])
        assert wait_until(lambda: client.list_artifacts(run_id, "images"))[0].path.startswith("images/noise+step+7+")
        assert Run("run").summary["status"] == "running"
    finally:
        os.kill(command.pid, signal.SIGINT)
        command.wait()

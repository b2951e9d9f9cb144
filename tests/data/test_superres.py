import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import exptrain
from exptrain import cli
from exptrain.config.settings import Split
from exptrain.data import superres
from exptrain.data.split import Splitter
from tests.harness import SHARED, refusal, train, under

OURS = ["data=superres", "data.path=photos", "data.scale=2", "data.patch=12", "model=espcn", "model.channels=[8]"]
FAST = ["optimizer=adam", "optimizer.lr=0.003", "trainer.batch_size=8", "trainer.epochs=2"]


def write_photos(folder="photos", count=6):
    Path(folder).mkdir()
    for index in range(count):
        coarse = np.random.default_rng(index).integers(60, 200, (13, 13 + index, 3), np.uint8)
        Image.fromarray(coarse).resize((39 + 3 * index, 39), Image.NEAREST).save(f"{folder}/{index}.png")


def read(path="photos", val=1, test=1, **keys):
    split = Splitter(Split(kind="chronological", train=None, val=val, test=test, seed=0))
    return superres.read(split, str(path), **keys)


def luma(file):
    return (16 + np.asarray(Image.open(file), float) @ [65.481, 128.553, 24.966] / 255).round()


def resized(values, width, height):
    return np.array(Image.fromarray(values.astype(np.float32)).resize((width, height), Image.BICUBIC))


def decibels(ours, truth, border):
    return 10 * np.log10(255**2 / np.square(ours.round() - truth)[border:-border, border:-border].mean())


def test_the_model_and_the_baseline_are_scored_as_pillow_and_numpy_score_them():
    write_photos()
    run = train(*OURS, *FAST, "split=chronological", "split.val=1", "split.test=2", "data.shave=4")
    bicubic, model = [], []
    for truth in (luma("photos/4.png")[:38, :50], luma("photos/5.png")[:38, :54]):
        small = resized(truth, truth.shape[1] // 2, 19)
        bicubic.append(decibels(resized(small, truth.shape[1], 38), truth, 4))
        answer = exptrain.load(run.dir)(torch.from_numpy(small / 255))
        model.append(decibels(answer[0, 0].detach().numpy() * 255, truth, 4))
    assert run.summary["baselines"]["bicubic"]["psnr"] == pytest.approx(np.mean(bicubic), abs=1e-3)
    assert run.summary["test"]["psnr"] == pytest.approx(np.mean(model), abs=1e-3)


def test_patches_are_aligned_in_eight_views_and_come_from_training_images_alone():
    write_photos(count=3)
    patches = read(scale=3, patch=8).train.dataset
    small, large = patches.batch(torch.arange(len(patches)))
    assert len(patches) == 2 * 2 * 8
    assert len(large.unique(dim=0)) == len(patches)
    np.testing.assert_allclose(large[-8, 0] * 255, luma("photos/0.png")[-24:, -24:], atol=1e-3)
    for given, wanted in zip(small[:, 0].numpy(), large[:, 0].numpy(), strict=True):
        np.testing.assert_allclose(given[2:-2, 2:-2], resized(wanted, 8, 8)[2:-2, 2:-2], atol=1e-5)


@under(but=["gloo", "loaders"])
def test_it_beats_bicubic_under_every_strategy(strategy):
    write_photos()
    summary = train(*OURS, *FAST, *strategy).summary
    assert summary["test"]["psnr"] > summary["baselines"]["bicubic"]["psnr"] + 0.05


def test_predict_enlarges_images_and_evaluate_repeats_the_summary(capsys):
    write_photos()
    write_photos("new", 1)
    run = train(*OURS, *FAST, "data.test_path=new")
    assert cli.main(["evaluate", str(run.dir)]) == 0
    assert json.loads(capsys.readouterr().out) == pytest.approx(run.summary["test"], rel=1e-4)
    Image.open("new/0.png").crop((0, 0, 38, 38)).resize((19, 19), Image.BICUBIC).save("small.bmp")
    assert cli.main(["predict", str(run.dir), "small.bmp", "-o", "large.png"]) == 0
    psnr = decibels(luma("large.png"), luma("new/0.png")[:38, :38], 2)
    assert psnr == pytest.approx(run.summary["test"]["psnr"], abs=0.03)
    assert cli.main(["predict", str(run.dir), "photos", "-o", "enlarged"]) == 0
    assert Image.open("enlarged/5.png").size == (108, 78)
    assert cli.main(["predict", str(run.dir), "photos/0.png", "-o", "photos"]) == 2
    assert "would overwrite" in capsys.readouterr().err


def test_mistakes_are_named():
    assert "github.com/tegg89/SRCNN-Tensorflow" in refusal("+experiment=image_superres")
    write_photos()
    assert "Lower data.patch" in refusal(*OURS, "data.patch=20")
    assert "too small to be scored" in refusal(*OURS, "data.shave=19")
    Path("photos/3.png").write_bytes(Path("photos/3.png").read_bytes()[:200])
    assert "photos/3.png" in refusal(*OURS)


@pytest.mark.skipif(not (SHARED / "data/set5").is_dir(), reason="Set5 is absent")
def test_bicubic_gives_the_published_figure_on_set5():
    data = read(SHARED / "data/set5", val=0, test=None, test_path=str(SHARED / "data/set5"))
    assert round(data.baselines["bicubic"]["psnr"], 2) == 30.39

"""Whole-numbered images reach a built-in model scaled and laid out, and a user's model untouched."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_digits

from exptrain import cli
from exptrain.data import files, hdf5, image_folder
from exptrain.models.mlp import MLP
from tests.data.tabular.samples import refused, samples, splitter
from tests.harness import train

DIGITS = load_digits()


def write_hdf5(x, y):
    with h5py.File("set.h5", "w") as file:
        file["x"], file["y"] = x, y
    return hdf5.read, "set.h5"


def write_npz(x, y):
    np.savez("set.npz", x=x, y=y)
    return files.read, "set.npz"


@pytest.mark.parametrize("write", [write_hdf5, write_npz])
@pytest.mark.parametrize("dtype", ["u1", "u2", "f4"])
@pytest.mark.parametrize("channels", [1, 3], ids=["first", "last"])
def test_pixels_are_standardised_by_channel_for_built_in_models_alone(write, dtype, channels):
    images = (np.random.default_rng(0).integers(0, 80, (40, 3, 6, 6)) * [[[1]], [[2]], [[3]]]).astype(dtype)
    read, path = write(stored := np.moveaxis(images, 1, channels), np.arange(40) % 2)
    data = read(splitter(), path, built_in_model=True)
    training = images[data.train.rows]
    expected = (images - training.mean((0, 2, 3), keepdims=True)) / training.std((0, 2, 3), keepdims=True)
    np.testing.assert_allclose(samples(data)[2][0], expected[data.test.rows], atol=1e-5)
    np.testing.assert_array_equal(samples(read(splitter(), path))[2][0], stored[data.test.rows])


@pytest.mark.parametrize(
    "words", [[], ["model.input_shape=[12,8,8]"], ["loader.collate_fn=torch.utils.data.default_collate"]]
)
def test_planes_keep_their_place_and_a_config_that_handles_pixels_gets_them_untouched(words):
    write_npz(np.random.default_rng(0).integers(0, 2, (20, 12, 8, 8), "u1"), np.arange(20) % 2)
    run = train("data=files", "data.path=set.npz", "trainer.epochs=1", "strategy.workers=1", *words)
    scaling = json.loads((run.dir / "preprocessing.json").read_text())["data"].get("pixels")
    assert scaling is None if words else (len(scaling["mean"]), scaling["channels_last"]) == (12, False)


def test_the_columns_of_a_table_in_an_array_are_scaled_one_by_one():
    write_npz(np.random.default_rng(0).integers(0, [2, 90, 90_000], (100, 3)), np.arange(100) % 2)
    inputs = samples(files.read(splitter(), "set.npz", built_in_model=True))[0][0]
    np.testing.assert_allclose(inputs.std(0, correction=0), 1, atol=1e-5)


def test_bytes_train_and_predict_with_the_same_scaling():
    write_hdf5(images := (DIGITS.images * 15).astype("u1"), DIGITS.target)
    run = train("data=hdf5", "data.path=set.h5", "strategy.workers=1")
    assert run.summary["test"]["accuracy"] > 0.9
    assert cli.main(["predict", str(run.dir), "set.h5", "--output", "said.npy"]) == 0
    (model := MLP([8, 8], [10], [256, 128])).load_state_dict(run.weights("best.pt"))
    expected = model(torch.tensor((images - images.mean()) / images.std())).argmax(1)
    assert (np.load("said.npy") == expected.numpy()).mean() > 0.995


@pytest.mark.parametrize("transforms", [None, ["Grayscale"]])
def test_dim_images_of_16_bits_keep_their_differences(transforms):
    for name, level in (("bright", 100), ("dim", 20)):
        Path("cells", name).mkdir(parents=True)
        for number in range(10):
            Image.fromarray(np.full((4, 4), level + number, "u2")).save(f"cells/{name}/{number}.tif")
    data = image_folder.read(splitter(), "cells", transforms=transforms)
    counts = np.r_[100:110, 20:30][data.train.rows]
    ours = [data.train.dataset[row][0][0, 0, 0] for row in data.train.rows.tolist()]
    np.testing.assert_allclose(ours, (counts - counts.mean()) / counts.std(), atol=1e-2)


def test_a_virtual_data_set_needs_all_its_files():
    layout = h5py.VirtualLayout((20, 4), "f4")
    for part, name in enumerate(("first.h5", "second.h5")):
        with h5py.File(name, "w") as file:
            file["x"] = np.full((10, 4), part + 1, "f4")
        layout[10 * part : 10 * part + 10] = h5py.VirtualSource(name, "x", (10, 4))
    with h5py.File("all.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
        file["y"] = np.linspace(0, 1, 20)
    assert hdf5.read(splitter(), "all.h5").train.dataset.batch(torch.tensor([0, 19]))[0][:, 0].tolist() == [1, 2]
    Path("second.h5").unlink()
    assert "second.h5, which is missing" in refused(hdf5.read, splitter(), "all.h5")

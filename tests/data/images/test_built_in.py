import gzip
import hashlib
import pickle
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from exptrain.config.settings import Split
from exptrain.data import cifar10, mnist
from exptrain.data.base import Fitted
from exptrain.data.loading.batches import BatchReader
from exptrain.data.split import Splitter
from exptrain.errors import ConfigError
from tests.harness import needs_fashion_mnist, train

IMAGES = np.random.default_rng(0).integers(0, 256, (30, 28, 28), np.uint8)


def splitter():
    return Splitter(Split(kind="chronological", train=None, val=10, test=None, seed=0))


def write_idx(folder, suffix="", pack=bytes):
    folder.mkdir(parents=True)
    for part in ("train", "t10k"):
        for name, array in (("images-idx3", IMAGES), ("labels-idx1", np.arange(30, dtype=np.uint8) % 10)):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            (folder / f"{part}-{name}-ubyte{suffix}").write_bytes(pack(header + array.tobytes()))


@pytest.mark.parametrize(("inside", "suffix", "pack"), [("", ".gz", gzip.compress), ("MNIST/raw", "", bytes)])
def test_idx_files_are_scaled_by_the_training_part_alone(inside, suffix, pack):
    write_idx(Path("copy", inside), suffix, pack)
    data = mnist.read(splitter(), "MNIST", "copy")
    images, labels = data.val.dataset.batch(data.val.rows)
    expected = (IMAGES[20:] - IMAGES[:20].mean()) / IMAGES[:20].std()
    np.testing.assert_allclose(images[:, 0], expected, atol=1e-5)
    assert labels.tolist() == list(range(10))
    assert len(data.test) == 30


def test_training_and_evaluation_have_their_own_transforms():
    write_idx(Path("copy"))
    data = mnist.read(
        splitter(),
        "MNIST",
        "copy",
        transforms=[{"CenterCrop": 20}],
        train_transforms=[{"CenterCrop": 20}, {"RandomHorizontalFlip": 1.0}],
    )
    cropped = IMAGES[:, 4:24, 4:24]
    expected = (cropped - cropped[:20].mean()) / cropped[:20].std()
    np.testing.assert_allclose(data.train.dataset[0][0][0], expected[0, :, ::-1], atol=1e-5)
    np.testing.assert_allclose(data.val.dataset[20][0][0], expected[20], atol=1e-5)
    Image.fromarray(IMAGES[20]).save("new.png")
    fitted = Fitted(data.task, data.classes, data.preprocessing)
    [batch] = mnist.read_queries("new.png", Path("out.csv"), fitted, [{"CenterCrop": 20}]).inputs
    np.testing.assert_allclose(batch[0, 0], expected[20], atol=1e-5)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_truncated_file_is_named(pack):
    write_idx(Path("copy"), pack=lambda content: pack(content)[:-3])
    with pytest.raises(ConfigError, match="train-images-idx3-ubyte is damaged"):
        mnist.read(splitter(), "MNIST", "copy")


@pytest.fixture
def server():
    with HTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as files:
        (thread := threading.Thread(target=files.serve_forever)).start()
        yield f"http://127.0.0.1:{files.server_port}"
        files.shutdown()
        thread.join()


def test_a_download_goes_through_torchvision_and_a_failed_one_names_the_key(tmp_path, monkeypatch, server):
    from torchvision.datasets import MNIST

    write_idx(tmp_path / "mirror", ".gz", gzip.compress)
    sums = [(path.name, hashlib.md5(path.read_bytes()).hexdigest()) for path in (tmp_path / "mirror").iterdir()]
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(MNIST, "resources", sums)
    monkeypatch.setattr(MNIST, "mirrors", [f"{server}/absent/"])
    with pytest.raises(ConfigError, match=r"Set data\.path"):
        mnist.read(splitter(), "MNIST")
    monkeypatch.setattr(MNIST, "mirrors", [f"{server}/mirror/"])
    assert len(mnist.read(splitter(), "MNIST").train) == 20


def test_cifar10_in_its_published_layout(monkeypatch):
    from torchvision.datasets import CIFAR10

    def write(name, content):
        path = Path("cifar-10-batches-py", name)
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(pickle.dumps(content))
        return hashlib.md5(path.read_bytes()).hexdigest()

    pixels = np.random.default_rng(0).integers(0, 256, (30, 3072), np.uint8)
    for attribute, name in (("train_list", "data_batch_1"), ("test_list", "test_batch")):
        monkeypatch.setattr(CIFAR10, attribute, [[name, write(name, {"data": pixels, "labels": [0, 1] * 15})]])
    monkeypatch.setitem(CIFAR10.meta, "md5", write("batches.meta", {"label_names": ["cat", "ship"]}))
    data = cifar10.read(splitter(), "cifar-10-batches-py")
    assert data.classes == ["cat", "ship"]
    assert torch.equal(data.train.dataset.images, torch.from_numpy(pixels).view(30, 3, 32, 32))


@needs_fashion_mnist
@pytest.mark.parametrize("recipe", ["fashion_mlp", "fashion_cnn"])
def test_the_recipes_learn_from_debians_fashion_mnist(recipe):
    summary = train(f"+experiment={recipe}", "trainer.epochs=2", "split.train=4000", "split.val=500").summary
    assert summary["samples"] == {"train": 4000, "val": 500, "test": 10000}
    assert summary["test"]["accuracy"] > 0.75


@pytest.mark.parametrize(
    ("steps", "is_batched"),
    [
        ([{"RandomCrop": {"size": 28, "padding": [1, 2, 3, 0]}}, "RandomHorizontalFlip"], True),
        ([{"RandomVerticalFlip": 0.3}, {"RandomCrop": {"size": 28, "padding": [0, 2]}}], True),
        ([{"RandomCrop": {"size": 28, "padding": 2, "padding_mode": "reflect"}}], False),
        ([{"RandomRotation": 10}], False),
    ],
)
def test_augmenting_a_batch_gives_what_torchvision_gives_image_by_image(steps, is_batched):
    write_idx(Path("copy"))
    data = mnist.read(splitter(), "MNIST", "copy", augment=steps)
    assert data.train.dataset.makes_batches == is_batched
    reader, rows = BatchReader(data.train.dataset, "train", 3, torch.float32, collate=True), data.train.rows.flip(0)
    images, labels = reader.read(rows, epoch=1)
    assert torch.equal(images, torch.stack([image for image, _ in reader.samples(rows.tolist(), epoch=1)]))
    assert torch.equal(labels, rows % 10)
    assert not torch.equal(images, reader.read(rows, epoch=2)[0])
    assert torch.equal(data.val.dataset[25][0], mnist.read(splitter(), "MNIST", "copy").val.dataset[25][0])


def test_pixels_from_0_to_1_stay_so_in_a_saved_run():
    write_idx(Path("copy"))
    data = mnist.read(splitter(), "MNIST", "copy", standardise=False)
    again = mnist.read(splitter(), "MNIST", "copy", Fitted(data.task, data.classes, data.preprocessing))
    for part in (data.test, again.test):
        torch.testing.assert_close(part.dataset.batch(part.rows)[0][:, 0], torch.tensor(IMAGES) / 255)

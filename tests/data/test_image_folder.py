import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torchvision
from PIL import Image
from sklearn.datasets import load_digits

import exptrain
from exptrain import cli
from exptrain.config.settings import Split
from exptrain.data import cifar10, image_folder, mnist
from exptrain.data.base import Fitted
from exptrain.data.images.files import load, peek
from exptrain.data.split import Splitter
from exptrain.errors import ConfigError
from exptrain.models.torchvision import classifier
from tests.harness import assert_close, refusal, train, under

OURS = ["data=image_folder", "data.path=pets", "model.hidden=[8]", "trainer.batch_size=8", "trainer.epochs=2"]
COLOURS = ["blue", "green", "red"]
NOISE = np.random.default_rng(0).integers(0, 256, (6, 10), np.uint8)


def write_pets(root="pets", count=12, classes=COLOURS, sizes=((8, 10),)):
    chance = np.random.default_rng(count)
    for name in classes:
        Path(root, name).mkdir(parents=True)
        for index in range(count):
            pixels = chance.integers(0, 150, (*sizes[index % len(sizes)], 3), np.uint8)
            pixels[..., 2 - COLOURS.index(name)] += 100
            Image.fromarray(pixels).save(Path(root, name, f"{index:02}.PNG"))


def read(**keys):
    return image_folder.read(Splitter(Split(kind="auto", train=None, val=None, test=None, seed=0)), "pets", **keys)


def samples(part):
    return torch.stack([part.dataset[row][0] for row in part.rows.tolist()])


@pytest.mark.parametrize("cache_mb", [None, 0.002, 0])
def test_images_are_those_of_torchvision_scaled_by_the_training_part(cache_mb):
    write_pets()
    Path("pets/red/._00.PNG").write_bytes(b"resource fork")
    theirs = torchvision.datasets.ImageFolder("pets", np.array, is_valid_file=lambda name: "._" not in name)
    pixels = np.stack([image for image, _ in theirs])
    data = read(cache_mb=cache_mb)
    fit = pixels[data.train.rows]
    expected = (pixels[data.test.rows] - fit.mean((0, 1, 2))) / fit.std((0, 1, 2))
    np.testing.assert_allclose(samples(data.test).permute(0, 2, 3, 1), expected, atol=1e-5)
    assert data.classes == theirs.classes
    assert [int(data.train.dataset[row][1]) for row in range(36)] == theirs.targets


def test_only_the_training_part_is_augmented():
    write_pets()
    plain, flipped = read(), read(augment=[{"RandomHorizontalFlip": {"p": 1.0}}])
    torch.testing.assert_close(samples(flipped.train), samples(plain.train).flip(-1))
    torch.testing.assert_close(samples(flipped.val), samples(plain.val))
    torch.testing.assert_close(samples(flipped.test), samples(plain.test))


def test_transforms_get_the_original_and_may_choose_their_own_scale():
    write_pets(sizes=[(8, 10), (90, 70)])
    v1 = torchvision.transforms
    steps = [v1.Resize(6), v1.CenterCrop(6), v1.ToTensor(), v1.Normalize([0.5] * 3, [0.2] * 3)]
    data, theirs = read(transforms=steps), torchvision.datasets.ImageFolder("pets", v1.Compose(steps))
    torch.testing.assert_close(samples(data.val), torch.stack([theirs[row][0] for row in data.val.rows]))
    assert samples(read().val).shape[1:] == (3, 64, 64)
    assert samples(read(size=(4, 6), color="gray").val).shape[1:] == (1, 4, 6)


def test_training_has_its_own_transforms():
    write_pets(sizes=[(8, 10), (90, 70)])
    v1 = torchvision.transforms
    for_evaluation = [v1.Resize(8), v1.CenterCrop(6), v1.ToTensor()]
    for_training = [v1.RandomResizedCrop(6), v1.ToTensor(), v1.RandomErasing(1.0)]
    data = read(transforms=for_evaluation, train_transforms=for_training)
    for part, steps in ((data.train, for_training), (data.val, for_evaluation), (data.test, for_evaluation)):
        theirs = torchvision.datasets.ImageFolder("pets", v1.Compose(steps))
        torch.manual_seed(0)
        expected = torch.stack([theirs[row][0] for row in part.rows])
        torch.manual_seed(0)
        torch.testing.assert_close(samples(part), expected)
    with pytest.raises(ConfigError, match="End both in ToTensor"):
        read(transforms=for_evaluation, train_transforms=for_training[:1])
    with pytest.raises(ConfigError, match=r"With data\.train_transforms, .* gets the shape"):
        read(transforms=for_evaluation, train_transforms=[v1.RandomCrop(4), v1.ToTensor()])


def test_files_are_read_as_a_viewer_shows_them():
    Image.fromarray(NOISE.astype(np.uint16) * 257).save("deep.png")
    Image.fromarray(NOISE).convert("P").save("palette.gif")
    Image.fromarray(np.stack([0 * NOISE, 255 - NOISE], 2)).save("transparent.png")
    (exif := Image.Exif())[0x0112] = 6
    for name in ("turned.png", "turned.tif"):
        Image.fromarray(np.rot90(NOISE)).save(name, exif=exif)
    for file in Path().iterdir():
        np.testing.assert_array_equal(load(file, 1), NOISE, err_msg=file.name)
        assert peek(file)[1] == NOISE.shape, file


def test_own_parts_share_one_mapping():
    write_pets("pets/Train")
    write_pets("pets/test", 2, ["red"])
    data = read()
    assert (len(data.train), len(data.val)) == (32, 4)
    assert data.test.dataset.batch(data.test.rows)[1].tolist() == [2, 2]
    Path("pets/test/red").rename("pets/test/Red")
    with pytest.raises(ConfigError, match="Did you mean red"):
        read()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.transforms=[{RandomCrop:4}]", "Move random steps to data.augment"),
        ("data.transforms=[{Resize:4}]", "01.PNG gets the shape"),
        ("data.augment=[{RandomCrop:4}]", "With data.augment"),
        ("data.augment=[RandomHorizontalFlop]", "Did you mean RandomHorizontalFlip"),
        ("data.path=pets/red", "a folder of images for each class"),
        ("task=binary", "does not fit 3 folders"),
    ],
)
def test_mistakes_are_named(override, message):
    write_pets(sizes=[(8, 10), (10, 8)])
    assert message in refusal(*OURS, override)


def test_a_damaged_image_is_named_before_training():
    write_pets()
    Path("pets/red/03.PNG").write_bytes(Path("pets/red/03.PNG").read_bytes()[:150])
    assert "pets/red/03.PNG" in refusal(*OURS, "data.cache_mb=0")


@under(but=["gloo", "loaders"])
def test_it_learns_under_every_strategy(strategy):
    write_pets()
    run = train(*OURS, "data.augment=[RandomHorizontalFlip]", "trainer.batch_size=4", "trainer.epochs=4", *strategy)
    assert run.summary["test"]["loss"] < 0.3


def test_augmentation_is_the_same_at_any_number_of_workers():
    write_pets()
    same = [*OURS, "data.augment=[{_target_:torchvision.transforms.RandomCrop,size:[8,10],padding:2}]"]
    same += ["trainer.precision=fp64"]
    assert_close(train(*same, "strategy=ddp_cpu", "loader.workers=1").weights(), train(*same).weights())


@pytest.mark.parametrize(
    "more",
    [
        [],
        ["task=binary", "strategy=pool"],
        ["data.transforms=[{CenterCrop:6}]"],
        ["data.transforms=[{CenterCrop:6}]", "data.train_transforms=[{RandomCrop:6}]"],
    ],
)
def test_predict_and_evaluate_repeat_the_summary(more, capsys):
    write_pets("pets/train", classes=COLOURS[:2])
    write_pets("pets/test", 20, COLOURS[:2])
    run = train(*OURS, "optimizer.lr=0.001", *more)
    assert cli.main(["evaluate", str(run.dir), "data.path=pets/test", "split.test=1.0"]) == 0
    assert json.loads(capsys.readouterr().out) == pytest.approx(run.summary["test"], rel=1e-4)
    assert cli.main(["predict", str(run.dir), "pets/test", "data.size=5", "-o", "out.csv"]) == 2
    assert cli.main(["predict", str(run.dir), "pets/test", "-o", "out.csv"]) == 0
    table = pd.read_csv("out.csv")
    truth = table["file"].str.split("/").str[0]
    assert (table["label"] == truth).mean() == pytest.approx(run.summary["test"]["accuracy"])
    of_truth = table["p(green)"].where(truth == "green", 1 - table["p(green)"])
    assert -np.log(of_truth).mean() == pytest.approx(run.summary["test"]["loss"], rel=1e-4)


def test_predict_takes_pictures_of_digits():
    run = train("trainer.epochs=1", "split=chronological", "split.test=40")
    Path("new").mkdir()
    digits = load_digits()
    for index, pixels in enumerate(digits.images[-40:]):
        Image.fromarray((pixels * 255 / 16).round().astype(np.uint8)).save(f"new/{index:02}.png")
    assert cli.main(["predict", str(run.dir), "new", "-o", "out.csv"]) == 0
    of_truth = pd.read_csv("out.csv").to_numpy()[np.arange(40), 2 + digits.target[-40:]].astype(float)
    assert -np.log(of_truth).mean() == pytest.approx(run.summary["test"]["loss"], rel=1e-4)


@pytest.mark.parametrize(("reader", "shape"), [(mnist, (1, 28, 28)), (cifar10, (3, 32, 32))])
def test_any_picture_is_brought_to_a_built_in_sets_shape_and_scale(reader, shape):
    Image.new("RGB", (90, 50), (70, 70, 70)).save("one.bmp")
    fitted = Fitted("classification", None, {"mean": [30.0] * shape[0], "deviation": [20.0] * shape[0]})
    [batch] = reader.read_queries("one.bmp", Path("out.csv"), fitted).inputs
    assert torch.equal(batch, torch.full((1, *shape), 2.0))


def test_a_torchvision_model_trains_on_gray_images_and_loads_without_us():
    run = train("model=torchvision", "model.name=shufflenet_v2_x0_5", "trainer.epochs=1", "split.train=16")
    plain = torchvision.models.shufflenet_v2_x0_5(num_classes=10).eval()
    plain.load_state_dict(run.weights("best.pt"))
    image = torch.randn(1, 8, 8)
    torch.testing.assert_close(exptrain.load(run.dir)(image), plain(image.expand(1, 3, 8, 8)))
    assert "Did you mean resnet18" in refusal("model=torchvision", "model.name=resnet_18")


def test_pretrained_weights_fill_all_but_the_last_layer(monkeypatch):
    published = torchvision.models.shufflenet_v2_x0_5().state_dict()
    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: published)
    model = classifier("shufflenet_v2_x0_5", [3, 32, 32], [4], weights="DEFAULT")
    assert torch.equal(model.conv5[0].weight, published["conv5.0.weight"])
    assert model(torch.randn(2, 3, 32, 32)).shape == (2, 4)


def test_eval_is_a_part_and_the_classes_are_listed():
    write_pets("pets/train")
    write_pets("pets/eval", count=2)
    data = read()
    assert (data.classes, len(data.val)) == (COLOURS, 6)
    assert "The classes are the folders blue, green, red." in data.notes


def test_the_cache_keeps_to_a_quarter_of_slurms_limit(monkeypatch):
    for number in range(40):
        Path(f"many/{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (128, 64), (number, 0, 0)).save(f"many/{number % 2}/{number}.png")
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "3")
    monkeypatch.setattr(image_folder, "memory_limit", image_folder.memory_limit.__wrapped__)
    data = image_folder.read(Splitter(Split(kind="auto", train=None, val=None, test=None, seed=0)), "many")
    # A quarter of 3 MB holds 32 images of 24 kB.
    assert "8 images do not fit data.cache_mb" in data.notes[-1]

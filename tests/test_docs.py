"""Runs the commands that the manual shows, page by page, for one epoch on small files under the names that it uses."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from PIL import Image

from examples import make_sequences, make_signals
from exptrain import cli
from exptrain.config.settings import known_keys
from exptrain.data import mnist
from tests.harness import ROOT, SHARED, Command

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")), *sorted(ROOT.glob("examples/**/README.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
# These need a cluster, a GPU or a browser, or would not end, and have tests of their own. Their keys are checked.
ONLY_COMPOSED = re.compile(r"^(torchrun|srun)|launcher=slurm|device=cuda|ddp_gpu")
NOT_RUN = re.compile(r"^(make|pip|mlflow|exptrain ui|python examples/make_)")
SMALLER = {"search.trials=12": "search.trials=2", "split.train=3000": "split.train=20", "seed=0,1,2": "seed=0"}
TREES = "".join(f"({n % 3} (0 a{n % 5}) (1 (2 b) (1 c)))\n" for n in range(40))


def commands(page):
    text = "".join(code for kind, code in BLOCK.findall(page.read_text()) if kind == "sh").replace("\\\n", "")
    return [shlex.split(line, comments=True) for line in text.splitlines() if line.strip()]


def head(source, target, rows):
    Path(target).parent.mkdir(parents=True, exist_ok=True)
    Path(target).write_bytes(b"".join((SHARED / "data" / source).read_bytes().splitlines(keepends=True)[:rows]))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    if not SHARED.is_dir():
        pytest.skip("../shared is absent")
    os.chdir(tmp_path_factory.mktemp("manual"))
    random = np.random.default_rng(0)
    head("wine-quality/winequality-red.csv", "winequality-red.csv", 300)
    head("air-quality-uci/AirQualityUCI.csv", "AirQualityUCI.csv", 300)
    head("air-quality-uci/AirQualityUCI.csv", "new.csv", 200)
    head("daily-min-temperatures/daily-min-temperatures.csv", "daily-min-temperatures.csv", 500)
    head("weather-two-cities/weather.csv", "weather.csv", 500)
    head("ett/ETTh1.csv", "path/to/ETTh1.csv", 15_000)
    for station in sorted(SHARED.glob("data/beijing-multisite/*.csv")):
        head(station, f"path/to/folder/{station.name}", 700)
    for name in ("path/to/sst", "path/to/trees", "new.txt"):
        Path(name).write_text(TREES)
    for folder in ("pets/cat", "pets/dog", "new-photos", "photos", "path/to/Train", "path/to/Set5"):
        Path(folder).mkdir(parents=True)
        for number in range(10):
            Image.fromarray(random.integers(0, 256, (80, 80, 3), np.uint8)).save(f"{folder}/{number}.png")
    shutil.copy("photos/0.png", "small.png")
    for folder in ("data/signals", "path/to/your/samples"):
        make_signals.write(Path(folder), 20, 0)
    for name in ("data/sequences.h5", "big.h5", "path/to/big.h5"):
        make_sequences.write(Path(name), 40, 0)
    digits = random.random((40, 256), np.float32)
    with h5py.File("path/to/usps.h5", "w") as file:
        for part in ("train", "test"):
            file[f"{part}/data"], file[f"{part}/target"] = digits, np.arange(40) % 10
    for folder in ("path/to/samples", "path/to/new_samples"):
        Path(folder).mkdir()
        for number, digit in enumerate(digits):
            torch.save((torch.tensor(digit), number % 2), f"{folder}/{number}.pt")
    Path("fashion").mkdir()
    for part in ("train", "t10k"):
        for name, shape in (("images-idx3", (200, 28, 28)), ("labels-idx1", (200,))):
            header = bytes([0, 0, 8, len(shape)]) + np.array(shape, ">u4").tobytes()
            Path(f"fashion/{part}-{name}-ubyte").write_bytes(header + random.integers(0, 10, shape, np.uint8).tobytes())
    return Path.cwd()


def write_shown_files(page):
    for _, code in BLOCK.findall(page.read_text()):
        if named := re.match(r"# ([\w/]+\.(py|yaml))\n", code):
            Path(named[1]).parent.mkdir(parents=True, exist_ok=True)
            Path(named[1]).write_text(code[named.end() :])


def finish(*words):
    command = Command(*words)
    assert command.wait() == 0, f"{shlex.join(map(str, words))}\n{command.output}"


@pytest.mark.parametrize(
    "page", [page for page in PAGES if commands(page)], ids=lambda page: str(page.relative_to(ROOT))
)
def test_the_commands_of_a_page_run(page, files, monkeypatch):
    shutil.copytree(files, ".", dirs_exist_ok=True)
    shutil.copytree(ROOT / "examples", "examples")
    monkeypatch.setattr(mnist, "DEBIAN_FASHION_MNIST", Path("fashion").absolute())
    monkeypatch.setattr("exptrain.run.runner.draw_curves", lambda *_: None)
    monkeypatch.setattr("exptrain.run.runner.draw_predictions", lambda *_: None)
    monkeypatch.setattr("exptrain.launch.auto._ENOUGH_SECONDS", 0)
    for source in (ROOT / "docs/own-code.md", page):
        write_shown_files(source)

    def latest_run():
        if not list(Path().rglob("summary.json")):
            finish("data=table", "data.path=new.csv", "data.targets=T", "trainer.epochs=1", "tracking.enabled=false")
        return max(Path().rglob("best.pt"), key=os.path.getmtime).parent

    for words in commands(page):
        line = " ".join(words)
        if NOT_RUN.search(line):
            continue
        if words[0] == "cd":
            os.chdir(words[1])
        elif "exptrain" not in words:
            subprocess.run([sys.executable, *words[1:]], check=True, env=os.environ | {"PYTHONPATH": str(ROOT)})
        elif (rest := [SMALLER.get(word, word) for word in words[words.index("exptrain") + 1 :]]) and rest[
            0
        ] in cli.COMMANDS:
            finish(*(latest_run() if word == "RUN" else word for word in rest))
        elif ONLY_COMPOSED.search(line):
            finish("--cfg", "job", *(word.partition(",")[0] for word in rest if word != "-m"))
        else:
            finish(*rest, "trainer.epochs=1", "tracking.enabled=false")


def test_every_general_key_is_in_the_reference():
    reference, of_hydra = ((ROOT / f"docs/{page}.md").read_text() for page in ("configuration", "hydra"))
    keys = [key for key in known_keys() if "." in key and not key.endswith(".kind")]
    assert [
        key for key in keys if f"`{key}`" not in reference and not (key.startswith("hydra.") and key in of_hydra)
    ] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
        target = page.parent / file if file else page
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]

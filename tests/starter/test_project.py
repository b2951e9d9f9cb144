"""What a newcomer meets first: help, completion, `init`, and files in ./conf."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import exptrain
from exptrain import cli
from exptrain.config.completion import completions
from exptrain.config.compose import Composer
from tests.harness import ROOT, assert_close, own, train


def test_help_fits_a_screen_and_names_every_command(capsys):
    assert cli.main(["--help"]) == 0
    lines = (text := capsys.readouterr().out).splitlines()
    assert len(lines) <= 30
    assert max(map(len, lines)) <= 80
    assert all(f" {command} " in text for command in cli.COMMANDS)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("exptrain ex", ["experiment=", "export"]),
        ("exptrain +strategy=ddp", ["+strategy=ddp_cpu", "+strategy=ddp_gpu"]),
        ("exptrain -m strategy=single,ho", ["strategy=single,hogwild"]),
        ("exptrain +strategy=fedavg strategy.cli", ["strategy.clients="]),
        ("exptrain trai", ["trainer."]),
        ("exptrain resume out", []),
        ("exptrain strategy=unknown tr", []),
    ],
)
def test_completion(line, expected):
    assert completions(line, cli.COMMANDS) == expected


def test_bash_completes_with_the_installed_script():
    script = """
        eval "$(exptrain -sc install=bash)"
        COMP_LINE='exptrain model=cn' COMP_POINT=17 COMP_CWORD=1
        $(complete -p exptrain | awk '{print $(NF-1)}')
        echo "${COMPREPLY[@]}"
    """
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    assert subprocess.check_output(["bash", "-c", script], env=environment, text=True).split() == ["model=cnn"]


def test_files_in_conf_win_over_the_packaged_and_config_dir_over_both():
    for folder, rate in (("conf", 0.1), ("other", 0.2)):
        Path(folder, "optimizer").mkdir(parents=True)
        Path(folder, "optimizer/sgd.yaml").write_text(f"_target_: torch.optim.SGD\nlr: {rate}\n")
    assert [Composer(given).compose([]).config.settings.optimizer["lr"] for given in (None, "other")] == [0.1, 0.2]


@pytest.mark.parametrize("strategy", ["single", "ddp_cpu", "hogwild", "fedavg"])
def test_the_project_of_init_learns(strategy, monkeypatch):
    assert cli.main(["init", "my demo"]) == 0
    monkeypatch.chdir("my demo")
    assert train("+experiment=demo", f"+strategy={strategy}", "trainer.epochs=4").summary["test"]["accuracy"] > 0.9


def test_init_overwrites_nothing(capsys):
    Path("model.py").write_text("mine")
    assert cli.main(["init", "."]) == 2
    assert "model.py exists already" in capsys.readouterr().err
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("model.py", "mine")]


def test_a_strategy_from_outside_the_package_trains_and_resumes():
    shutil.copytree(ROOT / "examples/gossip", ".", dirs_exist_ok=True)
    code = Path("gossip.py").read_text()
    assert len(code.splitlines()) < 80
    assert code in (ROOT / "docs/extending.md").read_text()
    # With two workers the neighbour is everybody, and with batches of one size this is local_sgd.
    pair = *own(), "split.train=96", "strategy.workers=2", "strategy.local_steps=2"
    assert_close(train(*pair, "strategy=gossip").weights(), train(*pair, "strategy=local_sgd").weights())

    words = *own(), "strategy=gossip", "strategy.workers=3", "strategy.local_steps=1", "model.norm=true"
    run = train(*words, "trainer.epochs=1")
    exptrain.resume(run.dir, "trainer.epochs=2", quiet=True)
    assert_close(run.weights(), train(*words).weights(), 0)
    assert sum(rank["samples"] for rank in run.summary["ranks"]) == 202

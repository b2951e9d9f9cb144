import json
import shutil

import pytest

from exptrain import cli
from tests.harness import own, train


def evaluated(capsys, *words):
    assert cli.main(["evaluate", *map(str, words)]) == 0
    return json.loads(capsys.readouterr().out)


def test_evaluate_repeats_the_summary_even_in_a_folder_that_was_moved(capsys):
    run = train("trainer.epochs=2", "strategy=ddp_cpu")
    expected = run.summary["test"]
    assert evaluated(capsys, shutil.move(run.dir, "moved")) == pytest.approx(expected)


def test_evaluate_on_other_data(capsys):
    run = train(*own())
    assert cli.main(["evaluate", str(run.dir)]) == 2
    assert "no test part" in capsys.readouterr().err
    same_as_validation = ["data.train.count=23", "data.train.seed=1", "split.test=1.0"]
    assert evaluated(capsys, run.dir, *same_as_validation) == pytest.approx(run.summary["val"])

import json
import shutil
from pathlib import Path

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


def test_a_new_path_is_scored_whole_and_a_changed_file_is_refused(capsys):
    rows = [f"{row},{row % 7 / 3}\n" for row in range(50)]
    Path("rows.csv").write_text("x,y\n" + "".join(rows))
    run = train("data=table", "data.path=rows.csv", "data.targets=y", "trainer.epochs=1")
    assert evaluated(capsys, run.dir) == pytest.approx(run.summary["test"])
    assert cli.main(["evaluate", str(run.dir), "data.path=rows.csv"]) == 0
    assert "Evaluated on 50 samples" in capsys.readouterr().err
    Path("rows.csv").write_text("x,y\n" + "".join(reversed(rows)))
    assert cli.main(["evaluate", str(run.dir)]) == 2
    assert cli.main(["predict", str(run.dir), "*.csv", "--output", "rows.csv"]) == 2
    assert "has changed" in capsys.readouterr().err

"""The pictures of a comparison, on folders whose results are known."""

import itertools
import json
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import yaml
from matplotlib.figure import Figure

from exptrain import cli
from exptrain.errors import ConfigError
from exptrain.run.drawing import as_png
from exptrain.storage.folder import RunFolder
from exptrain.storage.sections import by_sections
from exptrain.sweep.comparison import Comparison, find_runs
from exptrain.sweep.pictures import PICTURES
from exptrain.sweep.pictures.results import Results
from exptrain.sweep.pictures.scales import KeyAxis

RATES = (0.001, 0.01, 0.1)


def add_run(values, status="finished", mode="min", **varied):
    """It is validated every 10 steps, and takes a second longer with each seed."""
    folder = RunFolder(f"runs/{len(list(Path().glob('runs/*')))}")
    folder.path.mkdir(parents=True)
    for number, value in enumerate(values, 1):
        folder.append_metrics({"step": 10 * number, "time": number + varied.get("seed", 0), "val/loss": value})
    best = {"metric": "val/loss", "mode": mode} if values else None
    sweep = {"id": "one", "run_name": "run", "varied": {key: str(value) for key, value in varied.items()}}
    summary = {"format": 1, "status": status, "best": best, "val": {"loss": values[-1]} if values else {}, "test": {}}
    folder.write("summary.json", summary | {"seconds": 1, "samples_per_s": 1, "sweep": sweep})


def add_grid():
    """`size` matters most, and `flag` not at all."""
    for (place, lr), size, flag, seed in itertools.product(enumerate(RATES), ("big", "small"), "ab", (0, 1)):
        loss = 1 + place + 4 * (size == "small") + seed
        add_run([2 * loss, loss], flag=flag, lr=lr, size=size, seed=seed)


def figure_of(name):
    figure = PICTURES[name](Results(Comparison(find_runs(["runs"]))))
    assert as_png(figure).startswith(b"\x89PNG")
    return figure


def lines_of(axes):
    return {line.get_label(): line.get_xydata().tolist() for line in axes.lines}


def test_a_row_is_its_mean_in_a_band_against_steps_and_time():
    add_run([4, 2], lr=1, seed=0)
    add_run([8, 3, 1], lr=1, seed=2)
    steps, time = figure_of("comparison.png").axes
    assert lines_of(steps)[" lr=1"] == [[10, 6], [20, 2.5]]
    assert lines_of(time)[" lr=1"] == [[2, 6], [3, 2.5]]
    assert set(map(tuple, steps.collections[0].get_paths()[0].vertices)) == {(10, 4), (10, 8), (20, 2), (20, 3)}
    assert [30, 1] in steps.lines[1].get_xydata().tolist()


def test_a_mean_counts_the_runs_that_are_off_the_scale_and_a_long_curve_keeps_its_end():
    add_run(np.linspace(2, 1, 1000).tolist(), lr=1, seed=0)
    add_run([1], lr=2, seed=0)
    add_run([1000], lr=3, seed=0)
    add_run([11000], lr=3, seed=1)
    curves = lines_of(figure_of("comparison.png").axes[0])
    assert (curves[" lr=1"][-1], curves[" lr=3"]) == ([10000, 1], [[10, 6000]])


def test_a_key_gets_a_line_where_it_failed_or_is_a_text_of_many_values(capsys):
    for number in range(10):
        add_run([1 + number], name="abcdef"[number % 6], lr=number % 2)
    add_run([], "failed", name="a", lr=99)
    assert cli.main(["compare", "runs"]) == 0
    shown = " ".join(capsys.readouterr().out.split())
    assert "mean val/loss from 4.000 (a) to 7.000 (d)" in shown
    assert "from 5.000 (0) to 6.000 (1); failed at 99" in shown


def test_a_grid_shows_each_keys_means_and_the_two_keys_that_matter_most():
    add_grid()
    size, lr, flag = figure_of("comparison_keys.png").axes
    assert [(axes.get_xlabel(), axes.get_xscale()) for axes in (size, lr, flag)] == [
        ("size", "linear"),
        ("lr", "log"),
        ("flag", "linear"),
    ]
    assert lines_of(lr)["mean"] == [[0.001, 3.5], [0.01, 4.5], [0.1, 5.5]]
    assert (len(lines_of(lr)["finished run"]), lines_of(lr)["best row"]) == (24, [[0.001, 1.5]])
    axes = figure_of("comparison_heat_map.png").axes[0]
    assert [label.get_text() for label in axes.get_xticklabels()] == ["big", "small"]
    assert [label.get_text() for label in axes.get_yticklabels()] == ["0.001", "0.01", "0.1"]
    assert axes.collections[0].get_array().tolist() == [[1.5, 5.5], [2.5, 6.5], [3.5, 7.5]]


def test_in_a_search_each_place_has_the_colour_of_the_nearest_run():
    for lr, dropout in np.random.default_rng(0).uniform((-5, 0), (-1, 0.5), (20, 2)):
        add_run([dropout - lr], "pruned" if lr < -4 else "finished", lr=10**lr, dropout=dropout)
    axes = figure_of("comparison_heat_map.png").axes[0]
    assert (axes.get_xlabel(), axes.get_xscale(), axes.get_yscale()) == ("lr", "log", "linear")
    corners, shades = axes.collections[0].get_coordinates(), axes.collections[0].get_array()
    finished, pruned, _ = (line.get_xydata() for line in axes.lines)
    assert (len(finished), len(pruned)) == (17, 3)
    for lr, dropout in (*finished, *pruned):
        cell = corners[:, 0, 1].searchsorted(dropout) - 1, corners[0, :, 0].searchsorted(lr) - 1
        assert shades[cell] == pytest.approx(dropout - np.log10(lr), abs=0.1)


@pytest.mark.parametrize(("mode", "edge"), [("min", 1), ("max", 0)])
def test_runs_that_failed_or_diverged_are_marked_and_flatten_nothing(mode, edge):
    for name, lr in itertools.product("ab", (1, 2)):
        add_run([3, lr], mode=mode, name=name, lr=lr)
    add_run([3, 1e30 if mode == "min" else -1e30], mode=mode, name="a", lr=3)
    add_run([], "failed", name="b", lr=3)
    by_key = {axes.get_xlabel(): axes for axes in figure_of("comparison_keys.png").axes}
    assert lines_of(by_key["lr"])["no result, or off the scale"] == [[3, edge]] * 2
    assert max(map(abs, by_key["lr"].get_ylim() + figure_of("comparison.png").axes[0].get_ylim())) < 4
    heat_map = figure_of("comparison_heat_map.png").axes[0]
    assert heat_map.collections[0].get_clim() == (1, 2)
    assert "1 left out" in [text.get_text() for text in heat_map.texts]


@pytest.mark.parametrize(
    ("values", "places", "is_log"),
    [
        (["1e-3", "0.1", "1e-2"], [0.001, 0.01, 0.1], True),
        ([16, 32, 64, 128], [16, 32, 64, 128], True),
        ([1, 2, 3, 4, 5], [1, 2, 3, 4, 5], False),
        ([0, 1e-5, 1e-4, 1e-3], [0, 1, 2, 3], False),
        ([None, 5, "inf", True], [0, 1, 2, 3], False),
    ],
)
def test_an_axis_suits_its_values(values, places, is_log):
    axis = KeyAxis("key", values)
    assert (axis.places.tolist(), axis.is_log) == (places, is_log)


def test_a_users_text_stays_text():
    for number, (first, second) in enumerate(
        itertools.product((r"$\oops$", "模型"), ("x" * 300 + "1", "x" * 300 + "2"))
    ):
        add_run([number], **{"_$a^$": first, "b": second})
    legend = [text.get_text() for text in figure_of("comparison.png").legends[0].texts]
    assert len(set(legend)) == 4
    assert legend[0].startswith(r" _\$a^\$=\$\oops\$")
    for name in ("comparison_keys.png", "comparison_heat_map.png"):
        assert figure_of(name).axes[0].get_position().width > 0.25


def test_a_picture_that_does_not_apply_or_fails_is_not_left_from_an_earlier_comparison(capsys):
    for lr, size in itertools.product((1, 2), "ab"):
        add_run([lr], lr=lr, size=size)

    def pictures_of(*runs):
        assert cli.main(["compare", *runs, "--output", "out", "--json"]) == 0
        return {path.name for path in Path("out").glob("*.png")}

    assert pictures_of("runs") == set(PICTURES)
    assert pictures_of("runs/0", "runs/1") == {"comparison.png", "comparison_keys.png"}
    with mock.patch.object(Figure, "savefig", side_effect=RuntimeError):
        capsys.readouterr()
        assert pictures_of("runs") == set()
    assert len(json.loads(capsys.readouterr().out)) == 4


@pytest.mark.parametrize("text", ["a:\n  b: [1, 2]\nc:\n- x\nd: 1\n", "a: &x {b: 1}\nc: *x\n", 'a: "one\ntwo: 2"\n'])
def test_a_config_reads_the_same_by_sections(text):
    Path("config.yaml").write_text(text)
    assert RunFolder(".").config_to_compare() == yaml.safe_load(text)
    assert (by_sections(text.encode()) is not None) == text.endswith("d: 1\n")


def test_reading_by_sections_keeps_the_limit_on_depth():
    Path("config.yaml").write_text("a: " + "[" * 51 + "]" * 51)
    with pytest.raises(ConfigError, match="nested"):
        RunFolder(".").config_to_compare()

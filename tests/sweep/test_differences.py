"""What `compare` says of noise, and of each key."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from exptrain import cli
from exptrain.sweep.differences import differences_from_first
from exptrain.sweep.effects import effect_of
from tests.harness import own, train


def by_seed(rows):
    return [dict(enumerate(row)) for row in rows]


def test_unlike_seeds_give_scipys_intervals():
    rows = [np.random.default_rng(count).normal(count, 1, count) for count in (3, 4, 6)]
    ours, theirs = differences_from_first(by_seed(rows)), stats.tukey_hsd(*rows).confidence_interval()
    assert [one.value - one.margin for one in ours[1:]] == pytest.approx(theirs.low[1:, 0])
    assert [one.value + one.margin for one in ours[1:]] == pytest.approx(theirs.high[1:, 0])


def test_two_rows_with_the_same_seeds_give_the_paired_t_interval():
    best, other = np.random.default_rng(0).normal(size=(2, 5)) + np.arange(5) * 100
    ours = differences_from_first(by_seed([best, other]))[1]
    expected = stats.ttest_rel(other, best).confidence_interval()
    assert (ours.value - ours.margin, ours.value + ours.margin) == pytest.approx(tuple(expected), rel=1e-6)


@pytest.mark.parametrize(("worse_by", "least", "most"), [(0, 0.02, 0.06), (3, 0.8, 1)])
def test_how_often_a_loser_is_declared(worse_by, least, most):
    random, declared = np.random.default_rng(0), 0
    for _ in range(1000):
        results = random.normal(size=(6, 5))
        results[0] += worse_by
        order = results.mean(1).argsort()
        losers = [
            row
            for row, one in zip(order, differences_from_first(by_seed(results[order])), strict=True)
            if not one.may_be_noise
        ]
        declared += 0 in losers if worse_by else bool(losers)
    assert least <= declared / 1000 <= most


def test_rows_that_diverge_and_copies_leave_the_other_intervals_as_they_were():
    steady = [np.random.default_rng(count).normal(count, 0.1, count) for count in (3, 4, 6)]
    wild = [np.array([900, 7000, 300]), np.array([1e9, 4e9, 2e5])]
    ours = differences_from_first(by_seed([*steady, *steady[1:], *wild]))
    assert [one.is_erratic for one in ours] == [False] * 5 + [True] * 2
    of_five_rows = stats.studentized_range.ppf(0.95, 5, 10) / stats.studentized_range.ppf(0.95, 3, 10)
    theirs = stats.tukey_hsd(*steady).confidence_interval()
    assert [one.margin for one in ours[1:3]] == pytest.approx((theirs.high - theirs.low)[1:, 0] / 2 * of_five_rows)
    assert ours[5].margin == pytest.approx(stats.studentized_range.ppf(0.95, 5, 2) * stats.sem(wild[0]) / 2**0.5)


def test_a_row_that_is_only_noisy_is_no_winner_and_no_loser():
    random, declared = np.random.default_rng(0), 0
    for _ in range(300):
        results = random.normal(size=(9, 3)) * np.array([20] + [1] * 8)[:, None]
        declared += not all(one.may_be_noise for one in differences_from_first(by_seed(sorted(results, key=sum))))
    assert declared / 300 < 0.08


@pytest.mark.parametrize(
    ("rows", "marks"),
    [
        ([[0.1, 0.11, 0.12], [5, 500, 9000]], ["?"]),
        ([[0.1, 0.5, 0.3], [0.35, 0.351, 0.352], [9.0, 9.001, 8.999]], ["?", ""]),
    ],
)
def test_an_interval_that_is_wide_for_one_erratic_row_has_its_own_mark(rows, marks):
    assert [one.mark for one in differences_from_first(by_seed(rows))[1:]] == marks


def test_a_row_that_diverged_does_not_decide_the_other_keys():
    results = [0.4, 0.5, 2.0, 2.5, 8000, 1600]
    assert effect_of("ababab", results).means == pytest.approx(
        {"a": stats.gmean(results[::2]), "b": stats.gmean(results[1::2])}
    )
    assert effect_of("ababab", results).share < 0.01 < 0.98 < effect_of("aabbcc", results).share
    assert effect_of("abcdef", results).share is None
    assert effect_of("aabb", [0.9, 0.2, 0.95, 0.005], is_loss=False).means == pytest.approx({"a": 0.55, "b": 0.4775})


def test_equal_steps_are_no_certainty_and_rounding_spoils_no_tie():
    assert differences_from_first(by_seed(np.array([[170, 176], [169, 175]]) / 180))[1].may_be_noise
    assert differences_from_first(by_seed(np.array([[177, 171], [176, 172]]) / 180))[1].value == 0
    assert differences_from_first(by_seed([[0.1] * 3, [0.7] * 3]))[1].margin is None
    assert effect_of("aabb", [155 / 180] * 4) is None


def test_a_keys_share_of_the_variance_and_the_ranges_of_a_search():
    results = [1, 2, 11, 12]
    assert effect_of("aabb", results).share == pytest.approx(stats.pearsonr([0, 0, 1, 1], results).statistic ** 2)
    assert effect_of("abab", results).means == {"a": 6, "b": 7}
    assert effect_of([0.1, 0.2, 0.3, 0.4, 0.5, 0.6], range(6)).means == {
        "0.1 to 0.2": 0.5,
        "0.3 to 0.4": 2.5,
        "0.5 to 0.6": 4.5,
    }


def test_the_table_marks_ties_and_rows_within_the_noise(capsys):
    run = train(*own(), "trainer.epochs=1")
    config, summary = (run.dir / "config.yaml").read_text(), run.summary
    losses = {1: [1.0, 1.2, 1.1], 2: [1.2, 1.1, 1.0], 3: [1.1, 1.3, 1.15], 4: [3.0, 3.1, 3.2], 5: [4.0, None, 1e200]}
    losses[6] = [20, 900, 4000]
    for epochs, of_seeds in losses.items():
        for seed, loss in enumerate(of_seeds):
            (folder := Path("runs", f"{epochs}-{seed}")).mkdir(parents=True)
            edited = config.replace("  epochs: 1\n", f"  epochs: {epochs}\n").replace("\nseed: 0", f"\nseed: {seed}")
            (folder / "config.yaml").write_text(edited)
            (folder / "summary.json").write_text(json.dumps(summary | {"val": {"loss": loss}}))
    assert cli.main(["compare", "runs"]) == 0
    shown = " ".join(capsys.readouterr().out.split())
    for said in (
        " tie ",
        "~ +0.083 ±",
        "0.10 +2.0 ±",
        "may look too good: 5.",
        "2 rows (tie, ~) cannot be told",
        "? +1.6e+03 ±",
        "The runs of row 6 differ",
        "epochs: geometric mean val/loss from 1.100",
    ):
        assert said in shown
    with Path("outputs/comparison.csv").open() as file:
        assert [row["rank"] for row in csv.DictReader(file)] == ["1", "1", "3", "4", "5", "6"]

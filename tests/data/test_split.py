import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from exptrain.config.settings import Split
from exptrain.data.base import Groups
from exptrain.data.split import Splitter


def cut(count, labels=None, groups=None, **keys):
    settings = Split(**{"kind": "random", "train": None, "val": None, "test": None, "seed": 0} | keys)
    return Splitter(settings).cut(count, labels=lambda: labels, groups=groups)


@given(
    st.integers(10, 500),
    st.sampled_from(["random", "stratified", "chronological"]),
    st.floats(0, 0.4),
    st.integers(0, 4),
)
def test_every_row_is_in_one_part(count, kind, val, test):
    parts = cut(count, torch.arange(count) % 7, kind=kind, val=val, test=test)
    assert sorted(torch.cat(parts).tolist()) == list(range(count))
    assert len(parts.test) == test
    assert abs(len(parts.val) - val * count) <= 1


def test_stratified_parts_keep_the_proportions_even_with_a_class_of_one():
    labels = torch.tensor([0] * 700 + [1] * 200 + [2] * 99 + [3])
    for rows, share in zip(cut(1000, labels, kind="stratified", val=0.2), (0.7, 0.2, 0.1), strict=True):
        assert labels[rows].bincount(minlength=4).tolist() == pytest.approx((labels.bincount() * share).tolist(), abs=1)


def test_chronological_follows_the_datas_order_and_may_leave_rows_out():
    parts = cut(20, kind="chronological", train=10, val=3, test=4)
    assert [rows.tolist() for rows in parts] == [list(range(10)), [10, 11, 12], [13, 14, 15, 16]]


def test_the_test_part_depends_on_the_splits_seed_alone():
    assert cut(100).test.equal(cut(100, train=20, val=0.3).test)
    assert not cut(100).test.equal(cut(100, seed=1).test)


@given(st.integers(10, 200), st.integers(2, 7))
def test_the_folds_validate_each_row_once(count, folds):
    cuts = [cut(count, kind="kfold", folds=folds, fold=fold) for fold in range(folds)]
    assert sorted(torch.cat([parts.val for parts in cuts]).tolist()) == list(range(count))
    assert all(sorted(torch.cat(parts).tolist()) == list(range(count)) for parts in cuts)


@given(st.lists(st.integers(1, 40), min_size=3, max_size=12), st.integers(0, 9))
def test_no_group_lies_in_two_parts(sizes, seed):
    of_row = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    parts = cut(len(of_row), groups=Groups(list(map(str, range(len(sizes)))), of_row), kind="group", seed=seed)
    members = [set(of_row[rows].tolist()) for rows in parts]
    assert all(members)
    assert sum(map(len, members)) == len(sizes)
    assert sum(map(len, parts)) == len(of_row)


def grouped(of_row, labels=None, **keys):
    splitter = Splitter(Split(**{"train": None, "val": None, "test": None, "seed": 0} | keys))
    groups = Groups([str(group) for group in range(int(of_row.max()) + 1)], of_row)
    known = {"labels": pytest.fail} if labels is None else {"labels": lambda: labels, "suggested": "stratified"}
    return splitter.cut(len(of_row), groups=groups, **known), splitter.notes


@given(st.lists(st.integers(1, 40), min_size=5, max_size=12), st.sampled_from([0, 0.2, 0.8]))
def test_folds_keep_groups_whole(sizes, test):
    of_row = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    cuts = [grouped(of_row, kind="kfold", folds=4, fold=fold, test=test) for fold in range(4)]
    for parts, notes in cuts:
        assert sum(len(of_row[rows].unique()) for rows in parts) == len(sizes)
        assert (len(parts.val) > 0, len(parts.test) > 0) == (True, test > 0)
        assert parts.test.equal(cuts[0][0].test)
        assert "by whole groups" in notes[0]
    held_out = [cuts[0][0].test, *(parts.val for parts, _ in cuts)]
    assert sorted(torch.cat(held_out).tolist()) == list(range(len(of_row)))


@pytest.mark.parametrize(("count", "labels"), [(3, None), (6, torch.arange(60) % 6)], ids=["few", "the classes"])
def test_some_groups_are_folded_by_rows(count, labels):
    parts, notes = grouped(torch.arange(60) % count, labels, kind="kfold", folds=5, fold=0)
    assert len(parts.val) == 12
    assert "by rows" in notes[0]


def test_a_random_split_says_when_groups_span_the_parts():
    assert "split=group keeps them apart" in grouped(torch.arange(60) % 3, kind="random")[1][0]
    assert not grouped(torch.arange(60), kind="random")[1]

"""How samples are dealt to clients, and clients to ranks."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from exptrain.data.base import Data, Part, Tensors
from exptrain.errors import ConfigError
from exptrain.strategies.balance import spread
from exptrain.strategies.partition import make_clients

PARTS = torch.arange(1500).split([1000, 200, 300])


def labelled(classes):
    labels = torch.arange(1500) % classes
    dataset = Tensors(torch.zeros(1500, 1), labels)
    return Data(*(Part(dataset, rows) for rows in PARTS), task="classification"), labels


def rows_by_part(clients):
    return zip(*((client.train.rows, client.val, client.test) for client in clients), strict=True)


@pytest.mark.parametrize("partition", ["iid", "contiguous", "dirichlet", "dirichlet_capped", "classes"])
def test_each_row_of_each_part_goes_to_one_client(partition):
    clients = make_clients(labelled(10)[0], partition, 7, 0.5, 0)
    for dealt, rows in zip(rows_by_part(clients), PARTS, strict=True):
        assert torch.equal(torch.cat(dealt).sort().values, rows)


@given(st.integers(2, 10), st.integers(1, 12), st.data())
def test_each_client_has_so_many_classes_and_shares_them_evenly(classes, count, draws):
    each, (data, labels) = draws.draw(st.integers(-(-classes // count), classes)), labelled(classes)
    clients = make_clients(data, "classes", count, 0.5, draws.draw(st.integers(0, 9)), each)
    held = torch.stack([labels[client.train.rows].bincount(minlength=classes) for client in clients])
    assert (held > 0).sum(1).tolist() == [each] * count
    assert held.sum() == 1000
    assert all(column.max() - column[column > 0].min() <= 1 for column in held.T)
    for client in clients:
        assert labels[client.test].unique().tolist() == labels[client.train.rows].unique().tolist()


@pytest.mark.parametrize("seed", range(5))
def test_under_the_cap_a_client_with_an_even_share_gets_no_further_class(seed):
    data, labels = labelled(10)
    clients = make_clients(data, "dirichlet_capped", 10, 0.5, seed)
    held = torch.stack([labels[client.train.rows].bincount(minlength=10) for client in clients])
    is_full = held.cumsum(1) - held >= 100
    assert is_full.any() and not held[is_full].any()
    assert held.sum(1).min() >= 10


def test_targets_that_are_no_classes_are_refused():
    dataset = Tensors(torch.zeros(1500, 1), torch.rand(1500, 2))
    with pytest.raises(ConfigError, match="needs one class for each sample"):
        make_clients(Data(*(Part(dataset, rows) for rows in PARTS), task="regression"), "classes", 3, 0.5, 0)


@given(st.lists(st.integers(1, 1000), min_size=1, max_size=30), st.integers(1, 8))
def test_each_client_has_one_rank_and_the_largest_is_the_first_of_rank_0(sizes, ranks):
    turns = spread(dict(enumerate(sizes)), ranks)
    assert (len(turns), sorted(itertools.chain(*turns))) == (ranks, list(range(len(sizes))))
    assert turns[0][0] == sizes.index(max(sizes))
    assert max(sum(sizes[client] for client in turn) for turn in turns) <= sum(sizes) / ranks + max(sizes)


def test_a_swap_evens_out_what_largest_first_leaves():
    assert spread(dict(enumerate([3, 3, 2, 2, 2])), 2) == [[0, 1], [2, 3, 4]]

"""A list of data sets in `data.train`."""

import pytest

from exptrain.config.settings import Split
from exptrain.data import custom
from exptrain.data.split import Splitter
from exptrain.errors import ConfigError
from tests import mine


def read(sizes=(20, 10), own=None, **split):
    settings = {"kind": "chronological", "train": None, "val": None, "test": None, "seed": 0, "per_site": True} | split
    return custom.read(Splitter(Split(**settings)), [mine.Points(size) for size in sizes], **own or {})


@pytest.mark.parametrize(
    ("split", "val", "test"),
    [
        ({}, [16, 17, 28], [18, 19, 29]),
        ({"val": 1, "test": 2}, [17, 27], [18, 19, 28, 29]),
        ({"val": 0.2, "test": 0}, [16, 17, 18, 19, 28, 29], []),
        ({"per_site": False}, [24, 25, 26], [27, 28, 29]),
    ],
)
def test_a_chronological_split_cuts_the_end_of_each_site(split, val, test):
    train = [row for row in range(30) if row not in val + test]
    assert [part.rows.tolist() for _, part in read(**split).parts()] == [train, val, test]


def test_a_site_that_is_too_short_is_named():
    with pytest.raises(ConfigError, match=r"data\.train\.1 is split by itself\. The data has 10 rows"):
        read(val=5, test=5)


def test_sites_may_bring_their_own_parts():
    data = read(own={"val": [mine.Points(3), mine.Points(2)]})
    assert data.group_of_row("val").tolist() == [0, 0, 0, 1, 1]
    assert data.test.rows.tolist() == [18, 19, 29]
    with pytest.raises(ConfigError, match=r"data\.train lists 2 data sets, but data\.test lists 3"):
        read(own={"test": [mine.Points(3)] * 3})

"""Overrides that the tests of the check share."""

import pytest

TWO_WORKERS = ("strategy=ddp_cpu", "strategy.workers=2")


def own(model, data="rows"):
    return [
        *("model=custom", f"model._target_=tests.check.awkward.{model}"),
        *("data=custom", f"data.train._target_=tests.check.awkward.{data}"),
        *("split.val=11", "split.test=5", "trainer.batch_size=8", "optimizer.lr=0.1"),
    ]


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)

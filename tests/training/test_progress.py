import random
from types import SimpleNamespace
from unittest import mock

import pytest

from exptrain.training.progress import Progress


class Counted(dict):
    reads = 0

    def __getitem__(self, name):
        Counted.reads += 1
        return super().__getitem__(name)


@pytest.mark.parametrize("keep", [None, 3, "all"])
def test_a_validation_reads_few_of_the_earlier_ones_and_finds_the_best_of_all(keep):
    trainer = SimpleNamespace(keep=keep, patience=5, monitor="val/loss", best="monitor")
    with mock.patch("exptrain.training.progress.RunLength"):
        progress = Progress(trainer, "min", 1)
    chance, losses = random.Random(0), []
    for progress.step in range(1000):
        losses.append(chance.randrange(300))
        Counted.reads = 0
        progress.add_validation(Counted(loss=losses[-1]))
        is_out, is_kept, _ = progress.out_of_patience, progress.keeps_last_validation, progress.as_summary()
        assert Counted.reads < 20
        ranked = sorted(range(len(losses)), key=losses.__getitem__)
        kept = ranked[: {None: 0, "all": None}.get(keep, keep)]
        assert (is_out, is_kept) == (progress.step - ranked[0] >= 5, progress.step in kept)
        assert progress.kept_steps() == kept

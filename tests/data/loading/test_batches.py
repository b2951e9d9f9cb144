from collections import OrderedDict, namedtuple

import numpy as np
import pytest
import torch

from exptrain.data.loading.batches import BatchReader

Pair = namedtuple("Pair", "x y")


@pytest.mark.parametrize("collate", [True, False])
def test_nested_samples_are_cast_and_keep_their_types(collate):
    samples = [OrderedDict(pair=Pair(torch.ones(2), 1), more=[np.ones(3, np.float32)]) for _ in range(4)]
    batch = BatchReader(samples, "train", 0, torch.float64, collate=collate).read(torch.arange(4), epoch=0)
    batch = batch if collate else batch[0]
    assert type(batch) is OrderedDict
    assert batch["pair"].x.dtype == batch["more"][0].dtype == torch.float64
    assert torch.as_tensor(batch["pair"].y).dtype == torch.int64
    assert samples[0]["pair"].x.dtype == torch.float32

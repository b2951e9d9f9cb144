import pytest
import torch
from torch.nn import functional

from exptrain.models.conv1d import Conv1d


@pytest.mark.parametrize(
    ("inputs", "outputs", "keys", "gives_signal"),
    [
        ([16], [64], {}, True),
        ([2, 16], [3, 16], {}, True),
        ([16, 2], [32, 2], {}, True),
        ([16], [40], {"head": "signal"}, True),
        ([24, 3], [24, 3], {}, False),
        ([10], [10], {}, False),
        ([3, 7], [], {"layout": "steps_first"}, False),
    ],
)
def test_shapes_with_and_without_a_batch(inputs, outputs, keys, gives_signal):
    model, batch = Conv1d(inputs, outputs, [4], **keys), torch.randn(5, *inputs)
    assert model.gives_signal == gives_signal
    assert list(model(batch).shape) == [5, *outputs]
    torch.testing.assert_close(model(batch[2]), model(batch)[2:3])


def test_a_signal_is_a_local_correction_to_linear_interpolation():
    model, batch = Conv1d([32, 2], [128, 2], [4], kernel_size=3), torch.randn(1, 32, 2)
    changed = batch.clone()
    changed[0, 10] += 1
    moved = (model(changed) - model(batch)).abs().sum(2)[0].nonzero()
    assert 8 * 4 <= moved.min() < moved.max() < 13 * 4
    for tensor in model.output.parameters():
        torch.nn.init.zeros_(tensor)
    torch.testing.assert_close(model(batch), functional.interpolate(batch.mT, scale_factor=4, mode="linear").mT)

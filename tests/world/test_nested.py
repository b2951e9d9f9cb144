from pathlib import Path

import pytest
import torch

from exptrain.system.flags import Pulse
from exptrain.system.process import Child
from exptrain.world.gloo import GlooWorld
from exptrain.world.nested import broadcast_nested, gather_nested
from exptrain.world.shm import SharedMemoryWorld


def value_of(rank):
    """The ranks hold different numbers of large tensors, of which one takes several pieces."""
    torch.manual_seed(rank)
    large = [torch.randn(1200, 1000).T, -torch.zeros(50_000, dtype=torch.bfloat16), torch.rand(70_000) > 0.5]
    return {"large": large[rank:], "small": (torch.tensor(rank), rank), "none": None}


@pytest.mark.parametrize("transport", ["shm", "gloo"])
def test_large_tensors_arrive_in_their_places(transport):
    world = SharedMemoryWorld(3, poll=False) if transport == "shm" else GlooWorld(3, Path("meet").absolute())

    def work(rank, channel):
        world.join(rank, Pulse())
        spread, gathered = broadcast_nested(world, value_of(rank)), gather_nested(world, value_of(rank))
        torch.testing.assert_close(spread, value_of(0), rtol=0, atol=0)
        torch.testing.assert_close(gathered, [] if rank else [value_of(r) for r in range(3)], rtol=0, atol=0)
        channel.send(bool(spread["large"][1].signbit().all()))

    children = [Child(f"rank {r}", lambda channel, r=r: work(r, channel)) for r in range(3)]
    try:
        assert [child.expect() for child in children] == [True] * 3
    finally:
        for child in children:
            child.kill()

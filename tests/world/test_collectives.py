from pathlib import Path

import pytest
import torch

from exptrain.system.flags import Pulse
from exptrain.system.process import Child
from exptrain.world.gloo import GlooWorld
from exptrain.world.shm import SharedMemoryWorld


@pytest.mark.parametrize(("transport", "size"), [("shm", 2), ("shm", 5), ("gloo", 3)])
def test_collectives_on_values_larger_than_the_shared_rows(transport, size):
    world = SharedMemoryWorld(size, poll=False) if transport == "shm" else GlooWorld(size, Path("meet").absolute())

    def work(rank, channel):
        world.join(rank, Pulse())
        tensor = torch.arange(300_001, dtype=torch.float64) * (rank + 1)
        world.sum(tensor)
        votes = [world.any(1 << rank if turn % size == rank else 0) for turn in range(200)]
        blobs = world.gather(bytes([rank]) * (1_500_000 * rank))
        channel.send((tensor, votes, blobs, world.all_gather(rank), world.broadcast(f"from {rank}")))

    children = [Child(f"rank {r}", lambda channel, r=r: work(r, channel)) for r in range(size)]
    try:
        results = [child.expect() for child in children]
    finally:
        for child in children:
            child.kill()
    for rank, (tensor, votes, blobs, ranks, word) in enumerate(results):
        assert torch.equal(tensor, torch.arange(300_001, dtype=torch.float64) * sum(range(size + 1)))
        assert votes == [1 << turn % size for turn in range(200)]
        assert blobs == ([bytes([r]) * (1_500_000 * r) for r in range(size)] if rank == 0 else [])
        assert (ranks, word) == (list(range(size)), "from 0")

"""Two hosts, made of network namespaces on this machine. It needs root and iproute2.

python -m benchmarks.cluster race        the time to 0.87 on Fashion-MNIST over 100 Mbit/s
python -m benchmarks.cluster constants   the latency of a collective, and the time to sum 1 MB
"""

import argparse
import datetime
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path

import torch
from torch import distributed as dist

from exptrain.storage.folder import RunFolder
from exptrain.system.flags import Pulse
from exptrain.system.process import Channel, Child
from exptrain.world.base import World
from exptrain.world.network import NetworkWorld
from exptrain.world.shm import SharedMemoryWorld
from tests.cluster.network import Host, network

ROOT = Path(__file__).parents[1]
TARGET, RATE = 0.87, "100mbit"
STRATEGIES = {
    "ddp_cpu": ["strategy=ddp_cpu"],
    "local_sgd": ["strategy=local_sgd", "strategy.local_steps=100"],
    "diloco": ["strategy=diloco"],
}


def race() -> None:
    """Whole commands under torchrun, each stopped at the first validation that reaches the target."""
    seconds = {}
    for name, words in STRATEGIES.items():
        with tempfile.TemporaryDirectory() as scratch, network(2) as hosts:
            for host in hosts:
                host.limit(RATE)
            began, folder = time.monotonic(), RunFolder(Path(scratch, "run"))
            job = [_torchrun(hosts, rank, scratch, "+experiment=fashion_mlp", *words) for rank in range(2)]
            while not (row := next((r for r, _ in folder.metrics() if r.get("val/accuracy", 0) >= TARGET), None)):
                if all(agent.poll() is not None for agent in job):
                    sys.exit(f"{name} did not reach {TARGET}:\n{job[0].communicate()[0]}")
                time.sleep(0.1)
            seconds[name], sent = time.monotonic() - began, hosts[1].bytes_sent()
        print(
            f"{name}: val/accuracy {row['val/accuracy']:.4f} in epoch {row['epoch']}, after {seconds[name]:.1f} s and "
            f"{sent / 1e6:,.0f} MB from each host; {seconds['ddp_cpu'] / seconds[name]:.1f} times as soon as ddp_cpu"
        )


def _torchrun(hosts: list[Host], rank: int, scratch: str, *words: str) -> subprocess.Popen[str]:
    flags = "--nnodes=2", f"--node-rank={rank}", f"--master-addr={hosts[0].address}"
    command = [sys.executable, "-m", "torch.distributed.run", *flags, "-m", "exptrain", "hydra.run.dir=run", *words]
    return subprocess.Popen(
        [*hosts[rank].prefix, *command, "strategy.workers=1"],
        cwd=scratch,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def constants() -> None:
    shared = SharedMemoryWorld(2, poll=True)
    print("shared memory", _costs(lambda rank: _joined(shared, rank)))
    for rate in (None, RATE):
        with network(2) as hosts:
            for host in hosts if rate else ():
                host.limit(rate)

            def across(rank: int, hosts: list[Host] = hosts) -> World:
                hosts[rank].enter()
                store = dist.TCPStore(hosts[0].address, 29500, 2, rank == 0, datetime.timedelta(seconds=30))
                return _joined(NetworkWorld([1, 1], rank, lambda: store, "eth0"), 0)

            print(f"gloo, {rate or 'no limit'}", _costs(across))


def _joined(world: World, rank: int) -> World:
    world.join(rank, Pulse())
    return world


def _costs(make: Callable[[int], World]) -> str:
    def work(rank: int, channel: Channel) -> None:
        os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[rank]])
        torch.set_num_threads(1)
        world, megabyte = make(rank), torch.zeros(250_000)
        channel.send(
            {"wait_us": _median(lambda: world.any(0), 999), "sum_1MB_us": _median(lambda: world.sum(megabyte), 31)}
        )

    ranks = [Child(f"rank {rank}", lambda channel, rank=rank: work(rank, channel)) for rank in range(2)]
    costs = [rank.expect() for rank in ranks]
    for rank in ranks:
        rank.kill()
    return json.dumps(costs[0])


def _median(action: Callable[[], object], repeats: int) -> float:
    return round(1e6 * statistics.median(timeit.repeat(action, number=1, repeat=repeats)), 1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["race", "constants"])
    {"race": race, "constants": constants}[parser.parse_args().what]()

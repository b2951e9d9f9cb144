"""Cores, memory and file descriptors."""

import math
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import Dataset

from exptrain.system import cores
from tests import mine
from tests.harness import ROOT, STRATEGIES, Command, Run, own, train, under, wait_until

needs_two_cores = pytest.mark.skipif(cores.granted_cores() < 2, reason="needs two cores")


class Large(Dataset):
    """400 MB, half of it a tensor and half an array."""

    def __init__(self):
        self.tensor, self.array = torch.ones(2500, 20_000), np.ones((2500, 20_000), np.float32)

    def __len__(self):
        return 2500

    def __getitem__(self, row):
        return (self.tensor[row] + self.array[row].mean()).view(-1, 1000).mean() * torch.ones(6), row % 3


def memory_mb(strategy, workers):
    words = ["data=custom", f"data.train._target_={__name__}.Large", "model=custom", "model._target_=tests.mine.Net"]
    words += ["trainer.batch_size=100", "trainer.epochs=1000", "tracking.enabled=false"]
    command = Command(*words, *strategy, f"strategy.workers={workers}", f"hydra.run.dir=run{workers}")
    wait_until(lambda: Run(f"run{workers}").summary["epochs"], 120)
    os.killpg(command.pid, signal.SIGSTOP)  # Or twenty busy workers would leave this process no time to look.
    # Private memory, and what is shared: this process, from which they are forked, holds its own share of that.
    total = sum(process.memory_full_info().pss for process in command.living()) / 2**20
    os.kill(command.pid, signal.SIGTERM)
    os.killpg(command.pid, signal.SIGCONT)
    assert command.wait() == 143
    return total, command.output


@under(but=set(STRATEGIES) - {"ddp_cpu", "hogwild", "pool", "local_sgd"})
def test_twenty_workers_hold_the_data_once(strategy):
    (few, _), (many, output) = memory_mb(strategy, 2), memory_mb(strategy, 20)
    assert few > 400
    assert (many - few) / 18 < 100
    assert ("would be faster" in output) == (cores.granted_cores() < 20)


@pytest.mark.parametrize("strategy", ["single", "ddp_cpu", "hogwild", "pool", "fedavg", "diloco", "prefetch"])
def test_workers_and_threads_follow_the_grant(strategy):
    core = cores.allowed_cores()[-1]
    words = [*own(), f"strategy={strategy}", "model.journal=seen", "hydra.run.dir=run"]
    assert Command(*words, before=lambda: os.sched_setaffinity(0, {core})).wait() == 0
    assert Run("run").summary["workers"] == 1
    assert {(note["threads"], *note["cores"]) for note in mine.notes("seen")} == {(1, core)}


@needs_two_cores
def test_the_default_is_the_granted_cores_but_no_more_than_a_batch_keeps_busy(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "2")
    layouts = [["strategy=ddp_cpu"], ["strategy=ddp_cpu", "trainer.batch_size=2"], ["strategy=single"]]
    summaries = [train(*own(), *words).summary for words in layouts]
    assert [(summary["workers"], summary["threads"]) for summary in summaries] == [(2, 1), (1, 2), (1, 2)]
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    assert train(*own(), "strategy=ddp_cpu").summary["workers"] == 1


@needs_two_cores
def test_two_runs_are_not_pinned_to_the_same_core(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))  # Claims of our own, apart from other tests'.
    words = [*own(), "strategy.workers=1", "trainer.epochs=100000"]
    commands = [Command(*words, f"model.journal=seen{n}", f"hydra.run.dir=run{n}") for n in range(2)]
    wait_until(lambda: all(Run(f"run{n}").summary["epochs"] for n in range(2)))
    for command in commands:
        os.kill(command.pid, signal.SIGTERM)
        command.wait()
    first, second = (mine.notes(f"seen{n}")[-1]["cores"] for n in range(2))
    assert len(first) == len(second) == 1
    assert first != second


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/a/b", {"a/cpu.max": "150000 100000", "a/b/cpu.max": "max 100000"}, 1.5),
        (
            "3:cpu,cpuacct:/job",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            4,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, math.inf),
    ],
)
def test_a_containers_quota(tmp_path, membership, files, expected):
    for name, content in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    assert cores.cpu_quota(tmp_path, tmp_path / "membership") == expected


def test_physical_cores_come_socket_by_socket_before_their_siblings(tmp_path):
    for cpu in range(48):  # Two sockets of 12 cores, numbered alternately, as many Xeons are.
        folder = tmp_path / f"cpu{cpu}" / "topology"
        folder.mkdir(parents=True)
        (folder / "physical_package_id").write_text(f"{cpu % 2}\n")
        (folder / "core_id").write_text(f"{cpu % 24 // 2}\n")
    assert cores.in_best_order(set(range(48)), tmp_path)[:25] == [*range(0, 24, 2), *range(1, 24, 2), 24]


@under("ddp_cpu")
def test_few_file_descriptors_are_enough_or_named(strategy):
    def with_spare(count):
        def limit():
            most = len(list(Path("/proc/self/fd").iterdir())) + count
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

        return Command(*own(), *strategy, "strategy.workers=20", "trainer.epochs=1", before=limit)

    assert with_spare(40).wait() == 0
    command = with_spare(14)
    assert command.wait() in (1, 2)
    assert "ulimit -n" in command.output.splitlines()[-1]


def test_data_larger_than_dev_shm():
    small = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=1m tmpfs /dev/shm && exec "$@"', "-"]
    if not shutil.which("unshare") or subprocess.run([*small, "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make a mount namespace")
    words = [*own(), "strategy=ddp_cpu", "strategy.workers=2", "model.width=100000", "hydra.run.dir=run"]
    subprocess.run(
        [*small, sys.executable, "-m", "exptrain", *words], env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True
    )
    assert Run("run").summary["transport"] == "shm"

"""Jobs on test hosts, each of which has a directory of its own."""

import os
import sys
from pathlib import Path

from tests.harness import ROOT, Command, Run


def on(host, *words, variables=(), main=None):
    def move_in():
        host.enter()
        home(host).mkdir(exist_ok=True)
        os.chdir(home(host))
        os.environ.update(variables, PYTHONPATH=str(ROOT))
        if main:
            sys.exit(main())

    return Command(*words, before=move_in)


def home(host):
    return Path(host.address)


def runs_of(host):
    return [Run(path.parent.absolute()) for path in home(host).rglob("summary.json") if "artifacts" not in path.parts]


def torchrun(host, flags, *words):
    from torch.distributed import run

    return on(host, main=lambda: run.main([*flags, f"--local-addr={host.address}", "-m", "exptrain", *words]))


def tasks(hosts, *words, of_last=(), each=1):
    """The processes of a Slurm step, without Slurm: they are forked, which saves the imports."""
    step = {"SLURM_JOB_ID": 7, "SLURM_STEP_NUM_NODES": len(hosts), "SLURM_STEP_NUM_TASKS": each * len(hosts)}
    commands = []
    for rank in range(each * len(hosts)):
        node = rank % len(hosts)
        variables = step | {"SLURM_PROCID": rank, "SLURM_NODEID": node, "MASTER_ADDR": hosts[0].address}
        more = of_last if rank == each * len(hosts) - 1 else ()
        commands.append(on(hosts[node], *words, *more, variables={k: str(v) for k, v in variables.items()}))
    return commands


def statuses(commands, seconds=120):
    return [command.wait(seconds) for command in commands]


def outputs(commands):
    return "\n".join(command.output for command in commands)

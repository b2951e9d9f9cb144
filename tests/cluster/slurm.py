"""A real Slurm from Debian's packages, with a login host and two nodes, each in a network namespace."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.cluster.network import network
from tests.harness import ROOT, Command, wait_until

NODES = ("node0", "node1")
CORES = 2
_PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged")

needs_slurm = pytest.mark.skipif(
    not all(map(shutil.which, _PROGRAMS)), reason="Debian's slurmctld, slurmd, slurm-client and munge are not installed"
)

# cred_expire is also how long a requeued job waits before it may start again.
_CONFIG = """\
ClusterName=test
SlurmctldHost=login({login})
SlurmUser=root
AuthInfo=socket={home}/munge.socket,cred_expire=5
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/%n
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
GresTypes=gpu
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
{nodes}
PartitionName=main Nodes=ALL Default=YES PriorityTier=1
PartitionName=gentle Nodes=ALL PriorityTier=1 GraceTime=60
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""


class Slurm:
    def __init__(self, home, login):
        self._login = login
        self.environment = {"SLURM_CONF": str(home / "slurm.conf"), "PYTHONPATH": str(ROOT)}

    def start(self, *words, **options):
        return subprocess.Popen([*self._login.prefix, *words], env=os.environ | self.environment, **options)

    def run(self, *words):
        process = self.start(*words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        output = process.communicate(timeout=150)[0]
        assert process.returncode == 0, output
        return output

    def queue(self):
        return dict(line.split() for line in self.run("squeue", "-hr", "-o", "%i %T").splitlines())

    def exptrain(self, *words):
        return Command(*words, before=self._log_in)

    def output(self, status, *words):
        command = self.exptrain(*words)
        assert command.wait() == status, command.output
        return command.output

    def _log_in(self):
        self._login.enter()
        os.environ.update(self.environment)


@contextlib.contextmanager
def running_slurm():
    daemons = []
    with tempfile.TemporaryDirectory(prefix="slurm-") as scratch, contextlib.ExitStack() as cleanup:
        cleanup.callback(lambda: [daemon.wait() for daemon in daemons])
        hosts = dict(zip(("login", *NODES), cleanup.enter_context(network(1 + len(NODES))), strict=True))
        home = Path(scratch)
        slurm = Slurm(home, hosts["login"])
        nodes = "\n".join(f"NodeName={name} NodeAddr={hosts[name].address} CPUs={CORES} Gres=gpu:2" for name in NODES)
        (home / "slurm.conf").write_text(_CONFIG.format(home=home, login=hosts["login"].address, nodes=nodes))
        # No cgroup is used, but slurmd would look for a mounted one to tell the version.
        (home / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        for name in NODES:
            (home / name).mkdir()
        (home / "gpu0").symlink_to("/dev/null")  # Slurm knows a GPU by its device file, and any device will do.
        (home / "gpu1").symlink_to("/dev/zero")
        (home / "gres.conf").write_text(f"Name=gpu File={home}/gpu[0-1]\n")
        names = "".join(f"{host.address} {name}\n" for name, host in hosts.items())
        (home / "hosts").write_text(f"127.0.0.1 localhost\n{names}")
        (home / "munge.key").write_bytes(os.urandom(128))
        (home / "munge.key").chmod(0o600)

        def serve(name, *words):
            """With a host name and an /etc/hosts of its own."""
            script = 'hostname "$1" && mount --bind "$2" /etc/hosts && shift 2 && exec "$@"'
            own = ["unshare", "--uts", "--mount", "sh", "-c", script, "sh", name, home / "hosts"]
            with (home / f"{name}.log").open("a") as log:
                options = {"env": os.environ | slurm.environment, "stdout": log, "stderr": log, "cwd": home}
                daemons.append(subprocess.Popen([*hosts[name].prefix, *own, *words], **options))

        files = (f"--{kind}-file={home}/munge.{kind}" for kind in ("key", "pid", "seed"))
        serve("login", "munged", "--foreground", "--force", f"--socket={home}/munge.socket", *files)
        wait_until((home / "munge.socket").exists)
        serve("login", "slurmctld", "-D")
        for name in NODES:
            serve(name, "slurmd", "-D", "-N", name)
        wait_until(lambda: slurm.run("sinfo", "-hN", "-p", "main", "-o", "%T").split() == ["idle"] * len(NODES))
        yield slurm

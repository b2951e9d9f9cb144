"""Hosts made of network namespaces, on a bridge that is in a namespace too. Nothing outside can reach them."""

import contextlib
import ctypes
import functools
import os
import signal
import subprocess
import uuid
from dataclasses import dataclass
from pathlib import Path

import pytest


def ip(*words):
    return subprocess.run(["ip", *words], check=True, capture_output=True, text=True).stdout


@functools.cache
def has_namespaces():
    name = f"exptrain-{uuid.uuid4().hex[:8]}"
    try:
        ip("netns", "add", name)
        ip("netns", "delete", name)
    except (OSError, subprocess.CalledProcessError):
        return False
    return True


needs_namespaces = pytest.mark.skipif(not has_namespaces(), reason="network namespaces need root and iproute2")


@dataclass(frozen=True)
class Host:
    name: str
    address: str

    @property
    def prefix(self):
        return ["ip", "netns", "exec", self.name]

    def enter(self):
        """Moves the calling process here."""
        with Path("/run/netns", self.name).open() as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0

    def limit(self, rate):
        """Limits what this host sends, as in `100mbit`."""
        words = ["tc", "qdisc", "add", "dev", "eth0", "root", "tbf", "rate", rate, "burst", "32kb", "latency", "50ms"]
        subprocess.run([*self.prefix, *words], check=True)

    def bytes_sent(self):
        return int(ip("netns", "exec", self.name, "cat", "/sys/class/net/eth0/statistics/tx_bytes"))

    def unplug(self):
        ip("-n", self.name, "link", "set", "eth0", "down")

    def processes(self):
        return [int(pid) for pid in ip("netns", "pids", self.name).split()]

    def kill(self):
        """Ends all that was started on this host."""
        while pids := self.processes():
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)


@contextlib.contextmanager
def network(count):
    switch = f"exptrain-{uuid.uuid4().hex[:8]}"
    hosts = [Host(f"{switch}-{number}", f"10.77.0.{number + 1}") for number in range(count)]
    with contextlib.ExitStack() as cleanup:
        for name in (switch, *(host.name for host in hosts)):
            ip("netns", "add", name)
            cleanup.callback(ip, "netns", "delete", name)
        ip("-n", switch, "link", "add", "bridge0", "up", "type", "bridge")
        for number, host in enumerate(hosts):
            cleanup.callback(host.kill)
            port = f"port{number}"
            ip("-n", switch, "link", "add", port, "type", "veth", "peer", "name", "eth0", "netns", host.name)
            ip("-n", switch, "link", "set", port, "master", "bridge0", "up")
            ip("-n", host.name, "address", "add", f"{host.address}/24", "dev", "eth0")
            for device in ("lo", "eth0"):
                ip("-n", host.name, "link", "set", device, "up")
        yield hosts

"""All that differs between Linux and other systems, such as macOS. Each of Linux's own calls has a fallback here."""

import contextlib
import ctypes
import fcntl
import os
import signal
import socket
import sys
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

_IS_LINUX = sys.platform == "linux"

LOOPBACK_INTERFACE = "lo" if _IS_LINUX else "lo0"
CAN_PIN = hasattr(os, "sched_setaffinity")
CAN_COMPILE_STEP = _IS_LINUX
"""The programs are built and loaded as Linux's shared libraries, and kept by the features in `processor_facts`."""

# Other systems lack these files, which means no limit and no hyperthreads.
CGROUPS, CGROUP_MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
CORE_TOPOLOGY = Path("/sys/devices/system/cpu")

_PR_SET_PDEATHSIG = 1
_OMP_PAUSE_HARD = 2
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def c_function(name: str) -> Any:
    """A function of the C libraries that are loaded, or None on a system without it."""
    return getattr(ctypes.CDLL(None), name, None)


def affinity() -> set[int]:
    """The logical cores that this process may run on."""
    return os.sched_getaffinity(0) if CAN_PIN else set(range(os.cpu_count() or 1))


def pin_to(cores: Iterable[int]) -> None:
    if CAN_PIN:
        os.sched_setaffinity(0, cores)


def processor_facts() -> str:
    """Lines of `name : value`, or none."""
    with contextlib.suppress(OSError):
        return Path("/proc/cpuinfo").read_text()
    return ""


def keep_freed_memory() -> None:
    """glibc would give large tensors back to the system after each step, and fault them in again."""
    if mallopt := c_function("mallopt"):
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, (1 << 31) - 1)


def release_openmp_threads() -> None:
    """GNU OpenMP would wait, in a child, for pool threads that were not forked. The pool regrows on demand."""
    if _IS_LINUX and (release := c_function("omp_pause_resource_all")):
        release(_OMP_PAUSE_HARD)


def path_that_outlives_name(file: Path) -> str | None:
    """A path under which this process can still open `file` when that has been deleted. It makes the file."""
    return f"/proc/self/fd/{os.open(file, os.O_RDWR | os.O_CREAT, 0o600)}" if _IS_LINUX else None


def open_memory_file() -> int:
    """Raises OSError on a system without such files."""
    if not hasattr(os, "memfd_create"):
        raise OSError("This system has no files in memory")
    return os.memfd_create("exptrain")


def open_page_map() -> int:
    """Eight bytes of flags for each page of this process. Raises OSError on a system that does not list them."""
    return os.open("/proc/self/pagemap", os.O_RDONLY)


class Lifeline:
    """Ends a child when its parent has ended, even a child that is stuck in C code. Make it before the fork.

    Linux does that on request. Elsewhere the parent holds one end of a socket, whose closing sends the child SIGIO.
    A thread that watched the parent would not do: macOS may abort the child of a process that has had threads.
    """

    def __init__(self) -> None:
        self._parent, self._prctl = os.getpid(), c_function("prctl")
        if not self._prctl:
            self._parents_end, self._childs_end = socket.socketpair()
            _parents_ends.add(self._parents_end)

    def hold_in_parent(self) -> None:
        if not self._prctl:
            self._childs_end.close()

    def hold_in_child(self) -> None:
        if self._prctl:
            self._prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
        else:
            c_function("signal")(int(signal.SIGIO), c_function("_exit"))  # A handler in Python would wait for C code.
            fcntl.fcntl(self._childs_end, fcntl.F_SETOWN, os.getpid())
            fcntl.fcntl(self._childs_end, fcntl.F_SETFL, os.O_ASYNC)
        if os.getppid() != self._parent:
            os._exit(1)

    def let_go(self) -> None:
        if not self._prctl:
            self._parents_end.close()


def _close_parents_ends() -> None:
    """A sibling that held one would keep it open after the parent's end."""
    for end in _parents_ends:
        end.close()


_parents_ends: weakref.WeakSet[socket.socket] = weakref.WeakSet()
os.register_at_fork(after_in_child=_close_parents_ends)

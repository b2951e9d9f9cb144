"""Takes Linux's own calls and files away from exptrain. Import it first, in a fresh interpreter.

macOS may abort the child of a process that has threads. Here it always does.
"""

import ctypes
import os
import sys
from unittest import mock

import psutil

_find_function = ctypes.CDLL.__getattr__
_threads_at_fork = []


def _function_unless_linuxs(library, name):
    if name in ("prctl", "mallopt", "omp_pause_resource_all"):
        raise AttributeError(name)
    return _find_function(library, name)


def _refuse_linuxs_files(event, arguments):
    """To exptrain only. psutil and torch have other ways on other systems."""
    if event == "open" and str(arguments[0]).startswith(("/proc/", "/sys/")):
        frame = sys._getframe(1)
        while frame.f_globals["__name__"].partition(".")[0] in sys.stdlib_module_names:
            frame = frame.f_back
        if frame.f_globals["__name__"].startswith("exptrain."):
            raise FileNotFoundError(arguments[0])


os.environ["JE_ARROW_MALLOC_CONF"] = "background_thread:false"  # pyarrow has that thread on Linux only.
del os.sched_getaffinity, os.sched_setaffinity, os.memfd_create
ctypes.CDLL.__getattr__ = _function_unless_linuxs
sys.addaudithook(_refuse_linuxs_files)
os.register_at_fork(
    before=lambda: _threads_at_fork.append(psutil.Process().num_threads()),
    after_in_child=lambda: _threads_at_fork[-1] > 1 and os.abort(),
)
with mock.patch.object(sys, "platform", "darwin"):
    from exptrain.system import operating_system

operating_system.LOOPBACK_INTERFACE = "lo"

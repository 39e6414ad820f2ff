"""Lets the host's monitor read this rank's stacks, where Yama would allow only its ancestors.

A process may name one other, whose descendants may then trace it. A later choice replaces an
earlier one. MPI makes its own as it starts, to copy between ranks, so ours never comes after that.
"""

import ctypes
import os
from pathlib import Path

from ddp_watchdog.model.log import probe
from ddp_watchdog.system.processes import Process

TRACER = "DDP_TRACER"  # HOST:PID, for the `sitecustomize` of a process that is not a rank yet
_SCOPE = Path("/proc/sys/kernel/yama/ptrace_scope")
_PR_SET_PTRACER = 0x59616D61
_prctl = ctypes.CDLL(None).prctl


def is_up_to_the_process() -> bool:
    """At 0 its owner may trace it anyway, and above 1 its choice does not count."""
    return probe(_SCOPE.read_text, "").strip() == "1"


def permit(tracer: int) -> None:
    _prctl(_PR_SET_PTRACER, ctypes.c_ulong(tracer), 0, 0, 0)


def tracer_variable(tracer: int) -> dict[str, str]:
    return {TRACER: f"{os.uname().nodename}:{tracer}"}


def has_mpi_started() -> bool:
    """It asks the library, since an extension may have started it without mpi4py."""

    def ask(path: str) -> bool:
        ctypes.CDLL(path, os.RTLD_NOLOAD).MPI_Initialized(ctypes.byref(flag := ctypes.c_int()))
        return bool(flag.value)

    paths = Process.of(os.getpid()).mpi_libraries()
    return probe(lambda: any(map(ask, paths)), True)

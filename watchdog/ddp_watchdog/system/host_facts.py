"""What a report says about the host. It reads only the listed variables: others hold secrets."""

import functools
import os
import platform
from pathlib import Path

import psutil

from ddp_watchdog.model.host_evidence import HostFacts
from ddp_watchdog.model.log import ignoring

_PACKAGES = ("mpi-ddp", "torch", "mpi4py")
_VARIABLES = (
    *("DDP_HANG_TIMEOUT", "DDP_TRANSPORT", "DDP_IFACE", "DDP_NO_SHM", "OMP_NUM_THREADS"),
    *("OMPI_MCA_pml", "OMPI_MCA_btl", "OMPI_MCA_btl_tcp_if_include", "UCX_TLS", "UCX_NET_DEVICES"),
    *("FI_PROVIDER", "FI_TCP_IFACE", "I_MPI_FABRICS", "SLURM_JOB_ID", "SLURM_STEP_ID"),
)


def listed_variables() -> dict[str, str]:
    return {name: os.environ[name] for name in _VARIABLES if name in os.environ}


def out_of_memory_kills() -> int:
    with ignoring(OSError, ValueError):
        words = Path("/proc/vmstat").read_text().split()
        return int(words[words.index("oom_kill") + 1])
    return 0


@functools.cache
def versions() -> dict[str, str]:
    from importlib import metadata  # costs megabytes, which only a failing job need pay

    found = {"python": platform.python_version()}
    for package in _PACKAGES:
        with ignoring(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def host_facts(name: str, mpi: str, variables: dict[str, str]) -> HostFacts:
    memory, load = psutil.virtual_memory(), round(os.getloadavg()[0], 2)
    return HostFacts(
        name, os.cpu_count(), load, memory.total, memory.available, mpi, versions(), variables
    )

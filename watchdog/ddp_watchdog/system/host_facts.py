"""What a report says about the host. It reads only the listed variables: others hold secrets."""

import functools
import os
import platform
from collections.abc import Mapping

import psutil

from ddp_watchdog.model.host_evidence import HostFacts
from ddp_watchdog.model.log import ignoring, probe

_PACKAGES = ("mpi-ddp", "torch", "mpi4py")
_VARIABLES = (
    *("DDP_HANG_TIMEOUT", "DDP_START_TIMEOUT", "DDP_TRANSPORT", "DDP_IFACE", "DDP_NO_SHM"),
    "OMP_NUM_THREADS",
    *("OMPI_MCA_pml", "OMPI_MCA_btl", "OMPI_MCA_btl_tcp_if_include", "UCX_TLS", "UCX_NET_DEVICES"),
    *("FI_PROVIDER", "FI_TCP_IFACE", "I_MPI_FABRICS", "SLURM_JOB_ID", "SLURM_STEP_ID"),
    *("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "NCCL_IB_HCA"),
    *("TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"),
)


def listed_variables(variables: Mapping[str, str] = os.environ) -> dict[str, str]:
    return {name: variables[name] for name in _VARIABLES if name in variables}


@functools.cache
def versions() -> dict[str, str]:
    from importlib import metadata  # which a rank need not load

    found = {"python": platform.python_version()}
    for package in _PACKAGES:
        with ignoring(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def host_facts(name: str, mpi: str, variables: dict[str, str]) -> HostFacts:
    memory, load = psutil.virtual_memory(), probe(lambda: round(os.getloadavg()[0], 2), 0.0)
    return HostFacts(
        name, os.cpu_count(), load, memory.total, memory.available, mpi, versions(), variables
    )

"""What a report says about the host. It reads only the listed variables: others hold secrets."""

import functools
import os
from collections.abc import Mapping

from ddp_watchdog import __version__
from ddp_watchdog.model.host_evidence import HostFacts
from ddp_watchdog.model.log import probe
from ddp_watchdog.system.memory import host_memory_bytes

_PACKAGES = ("torch", "mpi4py")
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


def mpi_name(vendor: str, version: tuple[int, ...]) -> str:
    return f"{vendor} {'.'.join(map(str, version))}"


@functools.cache
def versions(python: str, import_path: tuple[str, ...]) -> dict[str, str]:
    """Find the versions of a job's software, from its Python's version and its `sys.path`."""
    from importlib import metadata  # a rank imports this module, and need not load that one

    found = {"python": python} if python else {}
    found["mpi-ddp"] = __version__
    for package in _PACKAGES:
        for installed in metadata.distributions(name=package, path=list(import_path)):
            found.setdefault(package, installed.version)
    return found


def host_facts(
    name: str, *, mpi: str, versions: dict[str, str], variables: dict[str, str]
) -> HostFacts:
    total, available = host_memory_bytes()
    return HostFacts(
        name=name,
        cores=os.cpu_count(),
        load=probe(lambda: round(os.getloadavg()[0], 2), 0.0),
        memory_bytes=total,
        memory_available_bytes=available,
        mpi=mpi,
        versions=versions,
        variables=variables,
    )

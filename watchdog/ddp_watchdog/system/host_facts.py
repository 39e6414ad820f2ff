"""What a report says about the host. It reads only the listed variables: others hold secrets."""

import functools
import os
import re
from collections.abc import Mapping, Sequence

from ddp_watchdog import __version__
from ddp_watchdog.model.host_evidence import HostFacts
from ddp_watchdog.model.log import probe
from ddp_watchdog.system.memory import host_memory_bytes
from ddp_watchdog.system.processes import Process

_PACKAGES = ("torch", "mpi4py")
_PYTHON = re.compile(r"(python|pypy)[\d.]*t?")
_WRAPPING_MODULES = ("ddp.watch", "mpi4py", "mpi4py.run")  # each runs the program that follows it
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


def program_of(process: Process) -> str:
    """Return the name of the script, module or executable that a rank runs."""
    words = process.command()
    if "--multiprocessing-fork" in words and (parent := process.parent()):
        words = parent.command()
    return program_name(words)


def program_name(command: Sequence[str]) -> str:
    """Find that name in a command line. It never returns an argument, which may hold a secret."""
    # A program that renames its process may put its whole command line into the first word.
    first = command[0] if len([*filter(None, command)]) > 1 else "".join(command).partition(" ")[0]
    name = os.path.basename(first)
    words = iter(command[1:] if _PYTHON.fullmatch(name) else ())
    for word in words:
        if word in ("-W", "-X", "-rc", "--check-hash-based-pycs"):
            next(words, None)
        elif word == "-" or re.match(r"-[a-zA-VYZ]*?c", word):
            break
        elif option := re.match(r"-[a-zA-VYZ]*?m", word):
            module = word[option.end() :] or next(words, name)
            if module not in _WRAPPING_MODULES:
                return module
        elif not word.startswith("-"):
            return os.path.basename(word) or name
    return name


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
    name: str, *, mpi: str, versions: dict[str, str], variables: dict[str, str], program: str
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
        program=program,
    )

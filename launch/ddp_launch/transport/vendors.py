"""The variables through which each MPI library is told what transport to use."""

import ctypes
import ipaddress
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ddp_watchdog.model.log import ignoring
from ddp_watchdog.model.network import Interface
from ddp_watchdog.model.route import Route

Variables = Mapping[str, str]
INCLUDE = "OMPI_MCA_btl_tcp_if_include"
EXCLUDE = "OMPI_MCA_btl_tcp_if_exclude"


@dataclass(frozen=True)
class Vendor:
    """The variables by which one MPI library is given a transport.

    In their values, {network} is a subnet or an interface, and {sm} and {vader} are shared memory.
    """

    name: str
    sign: str  # in the library's version text
    launcher: str  # the family of its mpirun
    tcp: Variables
    tcp_interface: Variables
    rdma: Variables
    rdma_ports: Variables
    rdma_if_it_works: Variables  # replaces parts of `rdma`, so that MPI may fall back
    no_shm: Variables
    # Other variables by which a user has chosen a transport, or an interface.
    other_transport: tuple[str, ...] = ()
    other_interface: tuple[str, ...] = ()
    tcp_on_loopback: Variables = field(default_factory=dict)


VENDORS = (
    Vendor(
        "Open MPI",
        sign="Open MPI",
        launcher="openmpi",
        # UCX ignores `btl`, so `pml` is what forces TCP.
        tcp={"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "tcp,{vader}self"},
        tcp_interface={INCLUDE: "{network}"},
        rdma={
            "OMPI_MCA_pml": "ucx",
            # Otherwise Open MPI takes UCX only for Mellanox adapters.
            "OMPI_MCA_opal_common_ucx_tls": "any",
            "OMPI_MCA_opal_common_ucx_devices": "any",
            "UCX_TLS": "{verbs},{sm}self,cuda",
        },
        rdma_ports={"UCX_NET_DEVICES": "{ports}"},
        rdma_if_it_works={"OMPI_MCA_pml": ""},
        no_shm={},
        other_transport=("OMPI_MCA_mtl",),
        other_interface=(EXCLUDE,),
    ),
    Vendor(
        "Intel MPI",
        sign="Intel(R) MPI",
        launcher="hydra",
        tcp={"FI_PROVIDER": "tcp"},
        tcp_interface={"FI_TCP_IFACE": "{interface}"},
        rdma={"FI_PROVIDER": "{provider}", "UCX_TLS": "{verbs},{sm}self,cuda"},
        rdma_ports={"UCX_NET_DEVICES": "{ports}"},
        rdma_if_it_works={"FI_PROVIDER": ""},
        no_shm={"I_MPI_FABRICS": "ofi"},
        other_transport=("I_MPI_OFI_PROVIDER",),
        other_interface=("FI_VERBS_IFACE",),
    ),
    # One build may hold several of MPICH's devices. Each ignores the others' variables.
    Vendor(
        "MPICH",
        sign="MPICH Version",
        launcher="hydra",
        tcp={"UCX_TLS": "tcp,{sm}self,cuda", "FI_PROVIDER": "tcp"},
        tcp_interface={
            "UCX_NET_DEVICES": "{interface}",
            "FI_TCP_IFACE": "{interface}",
            "MPIR_CVAR_NEMESIS_TCP_NETWORK_IFACE": "{interface}",
        },
        rdma={"UCX_TLS": "{verbs},{sm}self,cuda", "FI_PROVIDER": "verbs"},
        rdma_ports={"UCX_NET_DEVICES": "{ports}"},
        rdma_if_it_works={"FI_PROVIDER": "", "UCX_TLS": ""},
        no_shm={"MPIR_CVAR_NOLOCAL": "1"},
        other_interface=("FI_VERBS_IFACE",),
    ),
)


@dataclass(frozen=True)
class Wiring:
    """The route that one host is to use, and how strictly."""

    route: Route
    insisted: bool = False  # the user named the transport
    no_shm: bool = False
    fallback: Route | None = None  # the TCP network for whatever RDMA does not carry


def library_version(extension: str) -> str:
    """Return the version text of the MPI behind mpi4py's extension, even before MPI_Init."""
    text = ctypes.create_string_buffer(1 << 15)
    length = ctypes.c_int()
    try:
        ctypes.CDLL(extension).MPI_Get_library_version(text, ctypes.byref(length))
    except (OSError, AttributeError):
        return ""
    return text.value.decode(errors="replace")


def vendor_of(version_text: str) -> Vendor | None:
    vendor = next((v for v in VENDORS if version_text.lstrip().startswith(v.sign)), None)
    if vendor and re.search(r"Device:\s*ch4:ucx\W+ofi", version_text):
        # Some versions of UCX find no route over loopback, and this build has another way.
        return replace(vendor, tcp_on_loopback={"MPIR_CVAR_CH4_NETMOD": "ofi"})
    return vendor


def users_settings(environment: Variables) -> dict[str, str]:
    """Merge the environment over Open MPI's file of personal settings."""
    return _read_settings(Path(os.path.expanduser("~/.openmpi/mca-params.conf"))) | dict(
        environment
    )


def sites_exclusion(environment: Variables) -> list[str]:
    """The interfaces and subnets that the loaded Open MPI's site-wide file keeps TCP from."""
    return _sites_settings(environment).get(EXCLUDE, "").replace(",", " ").split()


def without_libfabric(environment: Variables) -> dict[str, str]:
    """Return variables that turn libfabric off in Open MPI, unless a transport was chosen.

    They are for a job on one host, which would otherwise spend up to a second probing networks.
    """
    theirs = _sites_settings(environment) | users_settings(environment)
    names = "OMPI_MCA_btl", "OMPI_MCA_mtl"
    chosen = any(theirs.get(name) for name in (*names, "OMPI_MCA_pml"))
    return {} if chosen else dict.fromkeys(names, "^ofi")


def _sites_settings(environment: Variables) -> dict[str, str]:
    maps = Path("/proc/self/maps").read_text(errors="replace")
    prefixes = [Path(path) for path in re.findall(r" (/.*)/lib[^/]*/(?:.*-gnu/)?libmpi\.so", maps)]
    folders = [Path("/etc/openmpi") if p == Path("/usr") else p / "etc" for p in prefixes[:1]]
    if named := environment.get("OPAL_SYSCONFDIR"):
        folders = [Path(named)]
    files = [folder / "openmpi-mca-params.conf" for folder in folders]
    if listed := environment.get("OMPI_MCA_mca_base_param_files"):
        files = list(map(Path, re.split("[,:]", listed)))
    return {k: v for file in reversed(files) for k, v in _read_settings(file).items() if v}


def _read_settings(path: Path) -> dict[str, str]:
    settings = {}
    with ignoring(OSError):
        for line in path.read_text(errors="replace").splitlines():
            name, equals, value = line.partition("#")[0].partition("=")
            if equals:
                settings[f"OMPI_MCA_{name.strip()}"] = value.strip().strip('"')
    return settings


def beside_exclusion(
    variables: Variables, excluded: Sequence[str], chosen: str, interfaces: Sequence[Interface]
) -> tuple[dict[str, str], list[str]]:
    """Open MPI drops TCP if it gets both lists, so exclude all but the chosen interface instead.

    Returns the variables, and the site's setting if that rules the chosen one out.
    """
    rest = {name: value for name, value in variables.items() if name != INCLUDE}
    subnets = [ipaddress.ip_network(text, strict=False) for text in excluded if "/" in text]
    addresses = [found.ip.ip for found in interfaces if found.name == chosen]
    if chosen in excluded or any(address in net for address in addresses for net in subnets):
        return rest, [f"{EXCLUDE}={','.join(excluded)}"]
    others = [found.name for found in interfaces if found.name != chosen]
    return rest | {EXCLUDE: ",".join(dict.fromkeys([*excluded, *others]))}, []


def variables_for(
    vendor: Vendor, wiring: Wiring, theirs: Variables
) -> tuple[dict[str, str], list[str]]:
    """Return the variables to set, and those of the user's own that overrule ours."""
    route = wiring.route
    rdma = wiring.route.transport == "ib"
    transport = dict(vendor.rdma if rdma else vendor.tcp)
    if rdma and not wiring.insisted:
        transport |= vendor.rdma_if_it_works
    if route.devices == ("lo",):
        transport |= vendor.tcp_on_loopback
    if wiring.no_shm:
        transport |= vendor.no_shm
    tcp = wiring.fallback if rdma else route
    interface = dict(vendor.tcp_interface if tcp and tcp.devices else {})
    if rdma:
        interface |= vendor.rdma_ports
    mellanox = all(device.startswith("mlx") for device in route.devices)
    fields = {
        "sm": "" if wiring.no_shm else "sm,",
        "vader": "" if wiring.no_shm else "vader,",
        "verbs": "ib" if mellanox else "rc",
        "provider": "mlx" if mellanox else "verbs",
        "ports": ",".join(route.devices),
        "interface": tcp.devices[0] if tcp and tcp.devices else "",
        "network": tcp.iface if tcp else "",
    }

    def own(*names: str) -> list[str]:
        return [name for name in dict.fromkeys(names) if theirs.get(name)]

    if wiring.insisted:
        overruling = own(*transport, *vendor.other_transport)
    # Sites often just exclude a component, as in btl=^openib, which chooses nothing.
    elif overruling := [
        name
        for name in own(*vendor.tcp, *vendor.rdma, *vendor.other_transport)
        if not theirs[name].startswith("^")
    ]:
        transport = {}
    if others := own(*vendor.other_interface):  # Open MPI refuses an exclusion beside ours
        interface = {}
    overruling += [*others, *own(*interface)]
    wanted = {name: value.format(**fields) for name, value in (transport | interface).items()}
    # UCX crashes on GPU memory unless `cuda` is listed, and warns of that where it has no GPU.
    if wanted.get("UCX_TLS") and not theirs.get("UCX_TLS"):
        wanted["UCX_WARN_INVALID_CONFIG"] = "n"
    return (
        {name: value for name, value in wanted.items() if value and not theirs.get(name)},
        [
            f"{name}={theirs[name]}"
            for name in dict.fromkeys(overruling)
            if theirs[name] != wanted.get(name)
        ],
    )

"""A host's network interfaces and RDMA ports, as sysfs shows them."""

import ipaddress
import socket
from dataclasses import dataclass, field
from pathlib import Path

import psutil

SYSFS = Path("/sys")
# Fabrics that MPI drives by other means than verbs, and that we leave to it.
_OTHER_FABRICS = ("efa", "rdmap", "hfi1", "qib", "usnic")
_ERROR_COUNTERS = (
    "counters/symbol_error",
    "counters/link_downed",
    "counters/port_rcv_errors",
    "counters/port_xmit_discards",
    "hw_counters/local_ack_timeout_err",
    "hw_counters/retry_exceeded_err",
)


@dataclass(frozen=True)
class Interface:
    name: str
    address: str  # IPv4, with its prefix length
    up: bool = True
    megabits: int = 0  # 0 if unknown

    @property
    def ip(self) -> ipaddress.IPv4Interface:
        return ipaddress.IPv4Interface(self.address)

    def __str__(self) -> str:
        return f"{self.name} ({self.address}{'' if self.up else ', down'})"


@dataclass(frozen=True)
class Port:
    name: str  # as UCX has it: mlx5_0:1
    state: str
    link_layer: str
    gigabits: float = 0.0
    firmware: str = ""
    driver: str = ""
    interfaces: tuple[str, ...] = ()  # for RoCE or IP over InfiniBand
    received: int | None = None  # in bytes, or in packets if not `counts_bytes`
    counts_bytes: bool = True
    errors: dict[str, int] = field(default_factory=dict)

    @property
    def active(self) -> bool:
        return self.state == "ACTIVE"

    @property
    def speaks_verbs(self) -> bool:
        return self.link_layer in ("InfiniBand", "Ethernet") and not any(
            name.startswith(_OTHER_FABRICS) for name in (self.name, self.driver)
        )

    def __str__(self) -> str:
        kind = "RoCE" if self.link_layer == "Ethernet" else self.link_layer
        return f"{self.name} ({', '.join(filter(None, [kind, self.state, *self.interfaces]))})"


def read_interfaces() -> list[Interface]:
    states = psutil.net_if_stats()
    return [
        Interface(
            name,
            str(ipaddress.IPv4Interface(f"{entry.address}/{entry.netmask or 32}")),
            up=name in states and states[name].isup,
            megabits=states[name].speed if name in states else 0,
        )
        for name, entries in sorted(psutil.net_if_addrs().items())
        for entry in entries
        if entry.family == socket.AF_INET
    ]


def received_by_interface() -> dict[str, int]:
    counters = psutil.net_io_counters(pernic=True, nowrap=False)
    return {name: counter.bytes_recv for name, counter in counters.items()}


def read_ports(sysfs: Path = SYSFS) -> list[Port]:
    return [_port(folder) for folder in sorted(sysfs.glob("class/infiniband/*/ports/*"))]


def has_slingshot(sysfs: Path = SYSFS) -> bool:
    return any(sysfs.glob("class/cxi/*"))


def _port(folder: Path) -> Port:
    device = folder.parent.parent
    by_gid = map(_text, folder.glob("gid_attrs/ndevs/[0-7]"))
    own = (
        interface.name
        for interface in device.glob("device/net/*")
        if (_number(interface / "dev_port") or 0) + 1 == int(folder.name)
    )
    words, packets = (
        _number(folder / name) for name in ("counters/port_rcv_data", "hw_counters/rcvd_pkts")
    )
    # Old adapters have 32-bit counters, which stay at their maximum once they reach it.
    words = None if words == 2**32 - 1 else words
    errors = {Path(name).name: _number(folder / name) for name in _ERROR_COUNTERS}
    rate = _text(folder / "rate").partition(" ")[0]
    driver = device / "device/driver"
    return Port(
        name=f"{device.name}:{folder.name}",
        state=_text(folder / "state").rpartition(" ")[2],
        link_layer=_text(folder / "link_layer"),
        gigabits=float(rate) if rate.replace(".", "", 1).isdecimal() else 0.0,
        firmware=_text(device / "fw_ver"),
        driver=f"{driver.resolve().name} {_text(driver / 'module/version')}".strip()
        if driver.exists()
        else "",
        interfaces=tuple(sorted({*filter(None, by_gid), *own})),
        received=packets if words is None else 4 * words,
        counts_bytes=words is not None,
        errors={name: count for name, count in errors.items() if count},
    )


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:  # many of these files exist and yet cannot be read
        return ""


def _number(path: Path) -> int | None:
    text = _text(path)
    return int(text) if text.isdecimal() else None
